import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import assert_same_weights, make_tiny_config, read_metrics, write_files

from frcnn import Detector, build_dataset, collate_samples, compute_losses, fit
from frcnn.data.sampler import SampleSpec


@pytest.fixture
def config(dataset_directory, disable_curves):
    shutil.copytree(dataset_directory, "data")
    write_files("data/ImageSets/Main", {"train.txt": "000\n002\n003\n", "val.txt": "001\n004\n005\n"})
    return make_tiny_config("data", "run", epoch=2, train_split="train", val_split="val", use_drop=True)


def test_validation_losses_are_the_means_over_unaugmented_images(config):
    fit(replace(config, metric="coco"))
    *_, val_record, test_record = read_metrics("run")

    dataset = build_dataset(replace(config, train_split="val", val_split=None))
    model = Detector.load("run/model.pt", device="cpu", kernels="plain").model
    with torch.no_grad():
        samples = [dataset[SampleSpec(index, False, index, 1)] for index in range(3)]
        losses = [compute_losses(model, *collate_samples([sample])) for sample in samples]
    expected = {name: sum(float(image_losses[name]) for image_losses in losses) / 3 for name in losses[0]}
    assert val_record["losses"] == pytest.approx(expected | {"total_loss": sum(expected.values())}, rel=1e-4)
    assert "losses" not in test_record
    assert val_record["coco"].keys() == test_record["coco"].keys() >= {"AP50", "AP50:95"}


def test_validation_does_not_change_the_weights(config):
    fit(config)
    fit(replace(config, val_split=None, out="other"))
    assert_same_weights(Path("run"), Path("other"))
