"""A model from `build_model`, modified by its caller or in the source, through training, saving and resuming."""

import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from support import assert_same_weights, load_checkpoint_dict, make_random_image, make_tiny_config, read_metrics
from torch import nn

from frcnn import Detector, EvalConfig, InputError, StageLoss, Writer, build_dataset, build_model, evaluate, fit
from frcnn.model.backbones.vgg16 import VGG16Backbone
from frcnn.model.structures import FeatureMap


@pytest.fixture
def config(dataset_directory, disable_curves):
    return make_tiny_config(dataset_directory, "run", max_steps=5, test_num=0, kernels="fast")


class InterruptingWriter(Writer):
    def write_steps(self, records):
        if records[-1].step == 2:
            signal.raise_signal(signal.SIGINT)


def add_layers(model):
    model.backbone.conv5_3 = nn.Sequential(model.backbone.conv5_3, nn.BatchNorm2d(8), nn.Dropout(0.2))
    return model


def add_noise(sample, rng):
    return sample.replace(pixels=sample.pixels + torch.from_numpy(rng.normal(0, 20, sample.pixels.shape)).float())


@pytest.mark.parametrize("recipe", ["paper", "modern"])
def test_fit_with_the_unmodified_model_equals_fit_without_one(config, recipe):
    config = replace(config, recipe=recipe)
    fit(config)
    fit(replace(config, out="built"), model=build_model(config))
    assert_same_weights("run", "built")
    assert "modified_modules" not in load_checkpoint_dict("built/model.pt")


def test_a_recipe_that_asdict_has_overridden_entirely_raises(config):
    with pytest.raises(InputError, match="--recipe=modern has no effect"):
        build_model(
            type(config)(
                **asdict(replace(config, recipe="modern")) | {"anchor_scales": (8, 16, 32), "min_proposal_size": 16}
            )
        )


def test_a_modified_model_with_an_augmentation_resumes_exactly(config):
    fit(replace(config, out="uninterrupted"), add_layers(build_model(config)), [add_noise])
    config = replace(config, resume=True)
    with pytest.raises(SystemExit, match="130"):
        fit(config, add_layers(build_model(config)), [add_noise], [InterruptingWriter()])
    assert load_checkpoint_dict("run/last.pt")["training"]["step"] == 3
    with pytest.raises(InputError, match=r"last\.pt: .*modified modules backbone\.conv5_3.*model="):
        fit(config, augmentations=[add_noise])
    with pytest.raises(InputError, match=r"augmentations \['add_noise'\], but now has \[\]"):
        fit(config, add_layers(build_model(config)))
    fit(config, add_layers(build_model(config)), [add_noise])
    assert_same_weights("uninterrupted", "run")


def test_a_run_with_a_custom_loss_does_not_resume_without_it(config):
    model = build_model(config)
    model.roi_loss = StageLoss(sigma=2)
    fit(config, model)
    with pytest.raises(InputError, match="modified modules roi_loss"):
        fit(replace(config, resume=True, max_steps=6))


def test_a_checkpoint_loads_only_into_the_same_modifications(config, dataset_directory):
    def dilate_conv(model):
        model.rpn.conv.padding = model.rpn.conv.dilation = (2, 2)
        return model

    model = dilate_conv(build_model(config))
    fit(config, model)
    expected = Detector.from_model(model).predict(make_random_image(96, 64))
    actual = Detector.load("run", dilate_conv(build_model("run")), device="cpu").predict(make_random_image(96, 64))
    assert len(expected.boxes) > 0
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-3)

    eval_config = EvalConfig(load_path="run", voc_data_dir=dataset_directory, device="cpu")
    assert evaluate(eval_config, dilate_conv(build_model("run"))).ap.keys() == {"blue", "red"}
    for other_model in (None, build_model("run"), add_layers(build_model("run"))):
        with pytest.raises(
            InputError, match=r"^run: .*modified modules rpn\.conv \(dilation=\(2, 2\), padding=\(2, 2\)\), but"
        ):
            evaluate(eval_config, other_model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"recipe": "modern"}, "has no effect on model="), ({"min_size": 80}, "=80"), ({"classes": "red"}, "classes")],
)
def test_a_config_that_conflicts_with_the_model_raises(config, changes, message):
    with pytest.raises(InputError, match=message):
        fit(replace(config, **changes), build_model(config))


def test_frozen_parameters_and_submodule_modes_are_kept(config):
    model = add_layers(build_model(config))
    batch_norm = model.backbone.conv5_3[1].eval()
    initial_weight = model.head.fc7.weight.requires_grad_(False).clone()
    fit(replace(config, test_num=1), model)
    assert model.training and not batch_norm.training and batch_norm.num_batches_tracked == 0
    assert torch.equal(model.head.fc7.weight, initial_weight)


@pytest.fixture
def edit_source(monkeypatch):
    """Return a function that adds layers to the backbone's class, as an edit to its file would."""
    original_init, original_forward = VGG16Backbone.__init__, VGG16Backbone.forward

    def init_with_layers(self, *arguments):
        original_init(self, *arguments)
        self.scale = nn.Parameter(torch.ones(1))
        self.extra = nn.Sequential(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.BatchNorm2d(8))

    def forward_with_layers(self, images):
        [level] = original_forward(self, images)
        return [FeatureMap(self.extra(level.tensor) * self.scale, level.valid_sizes, level.stride)]

    def apply_edit():
        monkeypatch.setattr(VGG16Backbone, "__init__", init_with_layers)
        monkeypatch.setattr(VGG16Backbone, "forward", forward_with_layers)

    return apply_edit


def test_layers_added_to_the_source_keep_their_initialization_and_follow_the_seed(config, edit_source):
    edit_source()
    backbone = build_model(config).backbone
    conv, group_norm, batch_norm = backbone.extra
    for ones in (backbone.scale, group_norm.weight, batch_norm.weight, batch_norm.running_var):
        assert (ones == 1).all()
    assert conv.bias.any() and conv.weight.abs().max() <= 8**-0.5  # PyTorch's default
    torch.rand(1)
    assert torch.equal(build_model(config).backbone.extra[0].weight, conv.weight)
    assert not torch.equal(build_model(replace(config, seed=1)).backbone.extra[0].weight, conv.weight)

    fit(config)
    assert all("skipped" not in record for record in read_metrics("run"))
    loaded_backbone = Detector.load("run").model.backbone
    assert loaded_backbone.scale != 1 and loaded_backbone.extra[2].num_batches_tracked == 5


def test_a_checkpoint_from_before_a_source_edit_is_fine_tuned_but_not_run(config, run_directory, edit_source, caplog):
    edit_source()
    with pytest.raises(InputError, match=r"backbone\.extra\.0\.bias is missing"):
        Detector.load(run_directory)
    model = build_model(replace(config, pretrained_path=None, load_path=run_directory))
    assert "Reinitialized: backbone; backbone.extra.0" in caplog.text and model.backbone.scale == 1
    assert torch.equal(
        model.head.fc6.weight, load_checkpoint_dict(run_directory / "model.pt")["weights"]["head.fc6.weight"]
    )


@pytest.mark.parametrize("source", ["augmentation", "writer"])
def test_an_exception_in_the_callers_code_saves_the_run(config, source):
    seen_ids = []

    def fail_on_third_sample(sample, rng):
        seen_ids.append(sample.id)
        return sample if source == "writer" or len(seen_ids) < 3 else 1 / 0

    class FailingWriter(Writer):
        def write_steps(self, records):
            if source == "writer" and records[-1].step == 2:
                raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit(config, augmentations=[fail_on_third_sample], writers=[FailingWriter()])
    assert load_checkpoint_dict("run/last.pt")["training"]["step"] == len(read_metrics("run")) == 2


def test_a_writer_receives_every_record_in_order(config):
    events = []

    class RecordingWriter(Writer):
        def open(self, run):
            events.append(("open", run.total_steps, run.class_names))

        def write_steps(self, records):
            events.extend(("step", record.step) for record in records)

        def write_images(self, record):
            assert max(record.draw_ground_truth(50).size) == max(record.draw_prediction(50).size) == 50
            events.append(("images", record.step))

        def write_evaluation(self, record):
            events.append(("evaluation", record.step, record.role))

        def close(self):
            events.append(("close",))

    fit(replace(config, max_steps=3, plot_every=2, test_num=1), writers=[RecordingWriter()])
    steps = [("step", 1), ("step", 2), ("images", 2), ("step", 3), ("images", 3)]
    assert events == [("open", 3, ("blue", "red")), *steps, ("evaluation", 3, "test"), ("close",)]


def test_an_augmentation_can_crop_and_must_keep_boxes_and_labels_paired(config):
    def crop_sample(sample, rng):
        return sample.replace(pixels=sample.pixels[:40, :50], boxes=sample.boxes.clip(0, [50, 40, 50, 40]))

    assert build_dataset(config, [crop_sample])[0].image.size == (50, 40)
    for augmentation, message in (
        (lambda sample, rng: None, "returned NoneType"),
        (lambda sample, rng: sample.replace(boxes=sample.boxes[:0]), r"expected \(1, 4\)"),
        (lambda sample, rng: sample.replace(pixels=sample.pixels.permute(2, 0, 1)), r"expected \(height, width, 3\)"),
    ):
        with pytest.raises(InputError, match=message):
            build_dataset(config, [augmentation])[0]


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(lambda model: setattr(model.rpn.conv, "dilation", (4, 4)), id="other dilation"),
        pytest.param(lambda model: model.rpn.cell_anchors.mul_(2), id="non-persistent buffer"),
        pytest.param(lambda model: setattr(model.backbone, "normalize_images", print), id="method"),
    ],
)
def test_a_checkpoint_does_not_load_into_a_model_with_another_edit(config, edit):
    model = build_model(config)
    model.rpn.conv.dilation = (2, 2)
    Detector.from_model(model).save("model.pt")
    model.experiment_name = "not a modification"
    assert Detector.load("model.pt", model, device="cpu").model is model
    edit(model)
    with pytest.raises(InputError, match="make the same modifications"):
        Detector.load("model.pt", model, device="cpu")


def test_only_options_that_no_module_stores_can_change_in_a_models_config(config):
    model = build_model(config)
    model.config = replace(model.config, nms_thresh=0.9)
    with pytest.raises(InputError, match="roi_align has no effect on an existing model"):
        model.config = replace(model.config, roi_align=True)


def test_fine_tuning_a_modified_model_loads_its_added_layers(config):
    fit(config, add_layers(build_model(config)))
    fine_tuning_config = replace(config, out="fine-tuned", pretrained_path=None, load_path="run", lr=1e-12)
    with pytest.raises(InputError, match="--load_path=run has no effect on model="):
        fit(fine_tuning_config, build_model(config))
    fit(fine_tuning_config, add_layers(build_model(fine_tuning_config)))
    expected, actual = (load_checkpoint_dict(f"{run}/model.pt")["weights"] for run in ("run", "fine-tuned"))
    torch.testing.assert_close(actual["backbone.conv5_3.0.weight"], expected["backbone.conv5_3.0.weight"])


def test_a_skipped_step_does_not_corrupt_batch_norm(config):
    seen_ids = []

    def corrupt_second_sample(sample, rng):
        seen_ids.append(sample.id)
        return sample.replace(pixels=sample.pixels * torch.nan) if len(seen_ids) == 2 else sample

    model = add_layers(build_model(config))
    fit(config, model, iter([corrupt_second_sample]))
    assert ["skipped" in record for record in read_metrics("run")] == [False, True, False, False, False]
    batch_norm = model.backbone.conv5_3[1]
    assert batch_norm.running_mean.isfinite().all() and batch_norm.num_batches_tracked == 4


def test_fit_ignores_earlier_gradients_and_leaves_the_backend_computing_all_gradients(config):
    fit(config)
    model = build_model(config)
    model.head.fc7.bias.grad = torch.ones_like(model.head.fc7.bias)
    fit(replace(config, out="with gradients"), model)
    assert_same_weights("run", "with gradients")
    assert not model.backend._is_set_up_for_training


def test_prediction_uses_evaluation_mode_for_added_layers_and_in_concurrent_threads(run_directory):
    detector = Detector.load(run_directory, device="cpu")
    add_layers(detector.model)
    with ThreadPoolExecutor(4) as executor:
        predictions = list(executor.map(detector.predict, [make_random_image(96, 64)] * 24))
    assert len({tuple(prediction.scores) for prediction in predictions}) == 1 and len(predictions[0].scores) > 0
    batch_norm = detector.model.backbone.conv5_3[1]
    assert batch_norm.training and batch_norm.num_batches_tracked == 0 and not detector.model.training


def test_unfreezing_during_a_run_saves_it_and_raises(config):
    model = build_model(config)

    class UnfreezingWriter(Writer):
        def write_steps(self, records):
            model.backbone.conv1_1.requires_grad_()

    with pytest.raises(InputError, match=r"conv1_1\.weight became trainable"):
        fit(config, model, writers=[UnfreezingWriter()])
    assert load_checkpoint_dict("run/last.pt")["training"]["step"] == 1


def test_evaluate_restores_the_models_config(run_directory, dataset_directory):
    model = build_model(run_directory)
    evaluate(EvalConfig(load_path=run_directory, voc_data_dir=dataset_directory, nms_thresh=0.9), model)
    assert model.config.nms_thresh == 0.3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "model.pt"}, "model= is a str"),
        ({"writers": Writer()}, "a list of Writer instances"),
        ({"writers": [Writer]}, "a list of Writer instances"),
        ({"augmentations": add_noise}, "a list of functions"),
        ({"augmentations": [lambda sample, rng: sample.replace(labels=sample.labels + 2)]}, "from 0 to 1"),
    ],
)
def test_invalid_arguments_of_fit_raise_input_error(config, arguments, message):
    with pytest.raises(InputError, match=message):
        fit(config, **arguments)
