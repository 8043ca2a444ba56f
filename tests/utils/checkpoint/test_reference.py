"""Checkpoints of the reference implementation."""

import zipfile

import numpy as np
import pytest
import torch
from support import make_reference_state_dict, make_tiny_model

from frcnn import InputError
from frcnn.config import REFERENCE_CAFFE_NORMALIZATION, TORCHVISION_NORMALIZATION
from frcnn.data.classes import VOC_CLASSES
from frcnn.utils.checkpoint.loading import load_checkpoint
from frcnn.utils.checkpoint.reference import TORCHVISION_FIRST_BIASES


def replace_pickle_bytes(path, old_bytes, new_bytes):
    """Edit the pickle in the checkpoint `path`, to simulate a file from another machine."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    [pickle_name] = [name for name in members if name.endswith("data.pkl")]
    assert old_bytes in members[pickle_name]
    members[pickle_name] = members[pickle_name].replace(old_bytes, new_bytes)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("variant", ["numpy 2", "numpy 1", "cuda", "legacy format", "dropout", "caffe"])
def test_reference_checkpoint_loads(variant, caplog):
    model = make_tiny_model(20)
    path = "fasterrcnn_0.7"
    content = {
        "model": make_reference_state_dict(model, variant == "dropout"),
        "config": {"min_size": 64, "max_size": 90, "caffe_pretrain": variant == "caffe", "lr": 1e-3},
        "vis_info": {"log_text": ""},
        "other_info": {"best_map": np.float64(0.7)},
        "optimizer": {"state": {}, "param_groups": []},
    }
    torch.save(content, path, _use_new_zipfile_serialization=variant != "legacy format")
    if variant == "numpy 1":
        replace_pickle_bytes(path, b"numpy._core", b"numpy.core")
    if variant == "cuda":
        replace_pickle_bytes(path, b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0")

    checkpoint = load_checkpoint(path)
    torch.testing.assert_close(checkpoint.state_dict, dict(model.state_dict()), rtol=0, atol=0)
    assert checkpoint.class_names == VOC_CLASSES
    assert checkpoint.model_config.max_size == 90
    assert checkpoint.model_config.use_drop == (variant == "dropout")
    expected_normalization = REFERENCE_CAFFE_NORMALIZATION if variant == "caffe" else TORCHVISION_NORMALIZATION
    assert checkpoint.normalization == expected_normalization
    assert caplog.messages == []


@pytest.mark.parametrize("is_nested", [False, True])
def test_state_dict_without_config_logs_one_warning_that_names_the_fork(is_nested, caplog):
    state_dict = make_reference_state_dict(make_tiny_model(2))
    torch.save({"model": state_dict} if is_nested else state_dict, "best_epoch_weights.pth")
    load_checkpoint("best_epoch_weights.pth", ["gear", "washer"], caffe_pretrain=False)
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert "assumed to be the reference's" in record.message and "bubbliiiing/faster-rcnn-pytorch" in record.message


def test_bare_state_dict_requires_normalization_and_class_names():
    torch.save(make_reference_state_dict(make_tiny_model(2)), "bare")
    with pytest.raises(InputError, match="--caffe_pretrain=true"):
        load_checkpoint("bare")
    with pytest.raises(InputError, match=r"2 classes.*--classes"):
        load_checkpoint("bare", caffe_pretrain=True)
    assert load_checkpoint("bare", ["a", "b"], caffe_pretrain=True).normalization == REFERENCE_CAFFE_NORMALIZATION


def test_torchvision_biases_identify_the_normalization_of_a_bare_state_dict():
    state_dict = make_reference_state_dict(make_tiny_model(2))
    torch.save(state_dict | {"extractor.0.bias": torch.tensor(TORCHVISION_FIRST_BIASES)}, "bare")
    assert load_checkpoint("bare", ["a", "b"]).normalization == TORCHVISION_NORMALIZATION
