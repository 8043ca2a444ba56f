from pathlib import Path

import pytest
import torch
from support import find_free_port, run_cli

from frcnn import EvalConfig, InputError, TrainConfig, build_model, evaluate, fit
from frcnn.config import resolve_config
from frcnn.utils.checkpoint.pretrained import find_cached_weights


def test_fast_recipe_trains_from_the_cache_and_its_checkpoint_runs_without_it(
    dataset_directory, shrink_dinov2, disable_curves
):
    options = {"recipe": "fast", "pretrained_path": "random", "min_size": 64, "max_steps": 12, "fc_size": 16}
    result = fit(
        TrainConfig(voc_data_dir=dataset_directory, feature_cache_dir="cache", port=find_free_port(), **options)
    )
    assert len(list(Path("cache").glob("*/*"))) == 9
    metrics = evaluate(EvalConfig(load_path=result.folder, voc_data_dir=dataset_directory))
    assert sum(class_metrics.detection_count for class_metrics in metrics.classes.values()) > 0
    assert metrics.map == pytest.approx(result.map["test"], abs=0.01)
    run_cli("explain", dataset_directory / "JPEGImages/000.png", load_path=result.folder)
    assert "stride 16" in Path("explained/index.html").read_text("utf-8")


def test_fast_recipe_rejects_another_backbone():
    with pytest.raises(InputError, match="--recipe=fast needs the backbone dinov2_small, not vgg16"):
        resolve_config(TrainConfig(recipe="fast", backbone="vgg16"), image_count=10)


@pytest.mark.real
@torch.no_grad()
def test_pretrained_transformer_matches_timm(dataset_directory):
    import timm

    model = build_model(TrainConfig(recipe="fast", voc_data_dir=dataset_directory))
    pixels = torch.randn(1, 3, 518, 518)  # At this size, neither interpolates the position embeddings.
    timm_name = "vit_small_patch14_dinov2.lvd142m"
    overlay = {"file": str(find_cached_weights(f"timm/{timm_name}"))}
    timm_model = timm.create_model(timm_name, pretrained=True, pretrained_cfg_overlay=overlay).eval()
    expected = timm_model.forward_intermediates(pixels, [5, 11], norm=True, intermediates_only=True)
    torch.testing.assert_close(model.backbone.transformer(pixels), expected, atol=1e-3, rtol=1e-3)
