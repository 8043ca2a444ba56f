import shutil
from pathlib import Path

import pytest
import torch
from support import (
    assert_same_weights,
    interrupt_training,
    make_tiny_config,
    make_tiny_model,
    make_tiny_sample,
)

from frcnn import InputError, TrainConfig, fit
from frcnn.config import RuntimeConfig
from frcnn.data.collate import collate_samples
from frcnn.utils.devices import Runtime
from frcnn.utils.feature_cache import FeatureCache, flip_features

CACHE_OPTIONS = {"feature_cache": True, "feature_cache_dir": "cache", "frozen_convs": 13}


def open_cache(model):
    return FeatureCache(model.backbone, Runtime.from_config(RuntimeConfig(device="cpu")), TrainConfig(**CACHE_OPTIONS))


def count_entries():
    return len(list(Path("cache").glob("*/*")))


def test_cached_batch_has_the_features_of_the_pixels_without_running_the_body(monkeypatch):
    model = make_tiny_model(frozen_convs=13)
    samples = [make_tiny_sample(96, 64), make_tiny_sample(64, 90, seed=1)]
    (expected,) = model.compute_features(collate_samples(samples)[0])
    cache = open_cache(model)
    (computed_level,) = model.compute_features(cache.collate_samples(samples, should_flip=True)[0])
    monkeypatch.setattr(cache, "_compute_levels", None)
    (cached_level,) = model.compute_features(cache.collate_samples(samples, should_flip=True)[0])
    assert expected.tensor.any()
    torch.testing.assert_close(computed_level, expected, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(cached_level, computed_level, rtol=0, atol=0)


def test_key_depends_on_the_pixels_the_size_and_the_weights():
    model = make_tiny_model(frozen_convs=13)
    image = make_tiny_sample().image
    images = [image, image._replace(size=(80, 64)), make_tiny_sample(seed=1).image]
    for _ in range(2):
        open_cache(model).collate_images(images)
    assert count_entries() == 3
    model.backbone.conv5_3.bias.data += 1
    open_cache(model).collate_images(images)
    assert count_entries() == 6


def test_flipped_boxes_cover_the_flipped_cells_of_every_level():
    sample = make_tiny_sample(72, 64, boxes=[(0, 0, 32, 32)])
    levels = {8: torch.zeros(8, 9, 1), 32: torch.zeros(2, 3, 1)}
    for stride, tensor in levels.items():
        tensor[: 32 // stride, : 32 // stride] = 1
    flipped_sample, flipped_levels = flip_features(sample, levels)
    assert flipped_sample.boxes.tolist() == [[64, 0, 96, 32]]
    for stride, tensor in flipped_levels.items():
        assert tensor[0, :, 0].nonzero().flatten().tolist() == list(range(64 // stride, 96 // stride))


@pytest.mark.usefixtures("disable_curves")
def test_resume_is_exact_with_a_deleted_or_disabled_store(dataset_directory):
    options = CACHE_OPTIONS | {"max_steps": 9, "batch_size": 2}
    fit(make_tiny_config(dataset_directory, "expected", **options))
    assert count_entries() == 9  # Flipped images need no entries.
    interrupt_training(make_tiny_config(dataset_directory, "actual", **options), 4)
    shutil.rmtree("cache")
    fit(make_tiny_config(dataset_directory, "actual", resume=True, feature_cache_gb=0, **options))
    assert_same_weights("actual", "expected")


def test_trained_or_hooked_body_is_an_error():
    with pytest.raises(InputError, match=r"needs a frozen backbone, but conv5_3\.weight is trained"):
        open_cache(make_tiny_model(frozen_convs=12))
    model = make_tiny_model(frozen_convs=13)
    model.backbone.conv1_1.register_forward_hook(lambda *_: None)
    with pytest.raises(InputError, match="would skip the hook of conv1_1"):
        open_cache(model)
