"""The paper recipe's samplers on a BCCD image: uniform, and independent between candidates, stages and steps."""

import pytest
from sampling_statistics import STATISTIC_PREFIX_BY_BIAS, check_sampler, find_outliers, get_training_seeds, inject_bias

from frcnn import TrainConfig
from frcnn.config import ModelConfig
from frcnn.data.dataset import DetectionDataset
from frcnn.data.sampler import SampleSpec
from frcnn.data.split_loading import load_training_splits
from frcnn.model.faster_rcnn import FasterRCNN

pytestmark = pytest.mark.real

IMAGE_ID = "BloodImage_00047"  # 21 boxes, 3 of them platelets. Of its 192 positive anchors, 128 are sampled.


@pytest.fixture(scope="module")
def model():
    """Return a model with the paper's anchors and sample sizes. It is untrained, so a narrow backbone suffices."""
    config = ModelConfig(channels=(4, 4, 8, 8, 8), fc_size=16)
    return FasterRCNN(config, ["Platelets", "RBC", "WBC"]).init_weights(seed=1)


@pytest.fixture(scope="module")
def sample(shared_directory):
    config = TrainConfig(voc_data_dir=shared_directory / "datasets/bccd")
    data = load_training_splits(config)
    annotations = [annotation for annotation in data.train.annotations if annotation.id == IMAGE_ID]
    dataset = DetectionDataset(annotations, data.classes, config)
    return dataset[SampleSpec(image_index=0, flip=False, seed=0, scale_factor=1)]


@pytest.mark.parametrize("consecutive_seeds", [False, True])
def test_samples_are_uniform_and_independent(model, sample, consecutive_seeds):
    check_sampler(model, sample, 10_000, consecutive_seeds)


@pytest.mark.parametrize(("bias", "statistic_prefix"), STATISTIC_PREFIX_BY_BIAS.items())
def test_statistics_detect_biased_sampler(model, sample, monkeypatch, bias, statistic_prefix):
    inject_bias(monkeypatch, bias)
    outliers = find_outliers(model, sample, get_training_seeds(2000))
    assert any(name.startswith(statistic_prefix) for name in outliers)
