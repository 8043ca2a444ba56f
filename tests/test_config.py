"""The config classes, the recipes, and the precedence that `resolve_config` applies."""

import re
from dataclasses import fields, replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    ROOT,
    TINY_OPTIONS,
    get_cli_error,
    run_cli,
)

from frcnn import EvalConfig, ExportConfig, InputError, TrainConfig
from frcnn.config import ModelConfig, resolve_config
from frcnn.options import format_option
from frcnn.train import COMMANDS
from frcnn.utils import cli
from frcnn.utils.training.schedule import LRSchedule


def resolve_modern_config(image_count=300, **options):
    return resolve_config(TrainConfig(recipe="modern", **options), image_count=image_count)


@pytest.mark.parametrize("command_name", COMMANDS)
def test_help_shows_every_option(command_name, capsys):
    run_cli(command_name, "--help")
    help_text = " ".join(capsys.readouterr().out.split())
    for option_field in fields(cli.get_config_type(COMMANDS[command_name])):
        assert f"{cli.format_flag(option_field)} {cli.format_help_text(option_field)}" in help_text


def test_paper_recipe_is_the_default():
    assert resolve_config(TrainConfig(), image_count=300) == TrainConfig()


@pytest.mark.parametrize("image_count", [300, 1000])
def test_recipe_options_are_logged_and_documented(image_count, caplog):
    config = resolve_modern_config(image_count)
    logged_options = re.findall(r"--(\w+)=(\S+)", caplog.text)
    assert TrainConfig(**dict(logged_options)) == config
    assert config.min_size == (480 if image_count < 1000 else 600)
    recipes_page = (ROOT / "docs/recipes.md").read_text("utf-8")
    for name, value in config.get_explicit_options().items():
        assert (
            f"`--{name}`" if name in ("save_epochs", "eval_every") else f"`{format_option(name, value)}`"
        ) in recipes_page


def test_every_recipe_option_can_be_overridden():
    for name in resolve_modern_config().get_explicit_options().keys() - {"recipe"}:
        default = getattr(TrainConfig, name)
        assert getattr(resolve_modern_config(**{name: default}), name) == default


@pytest.mark.parametrize("image_count", [300, 5011])
def test_explicit_run_length_replaces_that_of_the_recipe(image_count):
    assert (
        LRSchedule.from_config(resolve_modern_config(image_count, epoch=50), image_count, 1).total_steps
        == 50 * image_count
    )
    assert (
        LRSchedule.from_config(resolve_modern_config(image_count, max_steps=10**6), image_count, 1).total_steps == 10**6
    )


def test_explicit_iou_threshold_discards_both_of_the_recipe():
    assert resolve_modern_config(rpn_positive_iou=0.35).rpn_negative_iou == 0.3
    assert resolve_modern_config(rpn_negative_iou=0.6).rpn_positive_iou == 0.7


def test_recipe_lengthens_the_save_and_evaluation_intervals_of_short_epochs():
    config = resolve_modern_config(10)
    assert (config.save_epochs, config.eval_every) == (20, 60)
    assert resolve_modern_config(10, val_split="val").eval_every == 20


def test_recipe_lr_depends_on_the_optimizer(caplog):
    assert resolve_modern_config(lr=0.001).use_adam
    assert "--lr=0.001 applies to Adam" in caplog.text
    assert resolve_modern_config(use_adam=False).lr == resolve_modern_config(5011).lr == TrainConfig.lr
    assert resolve_modern_config(5011, use_adam=True).lr == resolve_modern_config().lr < TrainConfig.lr


def test_step_decay_options_are_rejected_with_a_cosine_schedule(dataset_directory):
    options = TINY_OPTIONS | {"voc_data_dir": dataset_directory, "recipe": "modern"}
    assert "--lr_drop_epoch has no effect with --schedule=cosine" in get_cli_error("train", **options, lr_drop_epoch=3)
    assert not Path("runs").exists()
    assert resolve_modern_config(schedule="drop", lr_decay=0.5).lr_decay == 0.5


def test_replace_keeps_the_recipe():
    config = replace(TrainConfig(recipe="modern"), seed=1)
    assert config.get_explicit_options() == {"recipe": "modern", "seed": 1}
    resolved = resolve_config(config, image_count=300)
    assert resolved == resolve_modern_config(seed=1)
    assert (resolved.roi_align, resolved.schedule, resolved.seed) == (True, "cosine", 1)


def test_replace_with_the_default_value_is_explicit():
    config = replace(TrainConfig(recipe="modern"), roi_align=False)
    assert config.get_explicit_options() == {"recipe": "modern", "roi_align": False}
    resolved = resolve_config(config, image_count=300)
    assert (resolved.roi_align, resolved.shared_boxes) == (False, True)


def test_chained_replace_accumulates_explicit_options():
    original = TrainConfig(recipe="modern")
    config = replace(replace(replace(original, seed=1), roi_align=False), seed=2)
    assert config.get_explicit_options() == {"recipe": "modern", "roi_align": False, "seed": 2}
    assert resolve_config(config, image_count=300) == resolve_modern_config(roi_align=False, seed=2)
    assert original.get_explicit_options() == {"recipe": "modern"}


def test_replace_on_export_config_validates_only_explicit_options():
    config = replace(ExportConfig(load_path="run"), out="other.onnx")
    assert config.get_explicit_options() == {"load_path": "run", "out": "other.onnx"}
    assert resolve_config(config, model_config=ModelConfig(min_size=64)).min_size == 64
    with pytest.raises(InputError, match="--calibration_images has no effect without --int8"):
        replace(config, calibration_images=ExportConfig.calibration_images)


def test_replace_on_eval_config_validates_only_explicit_options():
    config = replace(EvalConfig(detections="results"), metric="coco")
    assert config.get_explicit_options() == {"detections": "results", "metric": "coco"}
    with pytest.raises(InputError, match="--min_size=600 has no effect with --detections"):
        replace(config, min_size=EvalConfig.min_size)


def make_options_strategy(*values):
    """Return a strategy for any subset of four options, whose value is a default or one of `values`."""
    names = ("min_size", "max_size", "roi_samples", "test_post_nms")
    value_strategies = {name: st.sampled_from([getattr(TrainConfig, name), *values]) for name in names}
    return st.fixed_dictionaries({}, optional=value_strategies)


@pytest.mark.parametrize("recipe", ["paper", "modern"])
@pytest.mark.parametrize("load_path", [None, "run"])
@given(make_options_strategy(101), st.none() | make_options_strategy(102), make_options_strategy(103))
def test_precedence_is_explicit_then_run_then_recipe_then_checkpoint_then_default(
    recipe, load_path, explicit_options, stored_options, model_options
):
    recipe_options = {"min_size": 480, "roi_samples": 64, "test_post_nms": 200} if recipe == "modern" else {}
    if load_path:  # A trained checkpoint's weights depend on its `min_size`.
        recipe_options.pop("min_size", None)
    run_options = None if stored_options is None else TrainConfig(**stored_options).to_dict()
    config = TrainConfig(recipe=recipe, load_path=load_path, **explicit_options)

    resolved = resolve_config(
        config, run_options=run_options, image_count=300, model_config=ModelConfig(**model_options)
    )

    sources = [explicit_options, run_options or {}, recipe_options, model_options, TrainConfig().to_dict()]
    for name in ("min_size", "max_size", "roi_samples", "test_post_nms"):
        assert getattr(resolved, name) == next(source[name] for source in sources if name in source), name


@pytest.mark.parametrize(("image_count", "expected"), [(40, 600), (300, 600), (601, 1202), (999, 1998)])
def test_modern_recipe_uses_every_image_of_a_small_dataset(image_count, expected):
    assert resolve_config(TrainConfig(recipe="modern"), image_count=image_count).max_steps == expected
