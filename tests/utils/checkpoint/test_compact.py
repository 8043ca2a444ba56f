from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import load_checkpoint_dict, make_random_image, write_files

from frcnn import Detector, InputError
from frcnn.config import ModelConfig, resolve_config
from frcnn.model.faster_rcnn import FasterRCNN
from frcnn.utils.checkpoint import loading, pretrained

BODY_PREFIX = "backbone.transformer."


@pytest.fixture
def detector(shrink_dinov2, monkeypatch):
    """Return a detector whose transformer is in `hub.safetensors`, which replaces the hub's file."""
    config = resolve_config(ModelConfig(backbone="dinov2_small", min_size=64, fc_size=8))
    model = FasterRCNN(config, ["blue", "red"]).init_weights(seed=1)
    safetensors.torch.save_file(model.backbone.transformer.state_dict(), "hub.safetensors")
    monkeypatch.setattr(pretrained, "find_cached_weights", lambda hub_id: Path("hub.safetensors"))
    return Detector.from_model(model, kernels="plain")


def test_frozen_weights_are_omitted_and_restored_exactly(detector):
    detector.save("compact.pt", compact=True)
    stored_tensors = load_checkpoint_dict("compact.pt")["weights"]
    assert {tensor.dtype for tensor in stored_tensors.values()} == {torch.float16}
    assert not any(name.startswith(BODY_PREFIX) for name in stored_tensors)
    expected = {
        name: tensor if name.startswith(BODY_PREFIX) else tensor.half().float()
        for name, tensor in detector.model.state_dict().items()
    }
    loaded_detector = Detector.load("compact.pt")
    torch.testing.assert_close(loaded_detector.model.state_dict(), expected, rtol=0, atol=0)
    assert len(loaded_detector.predict(make_random_image(96, 64)).scores) > 0


def test_a_changed_backbone_tensor_is_stored(detector):
    detector.model.backbone.transformer.cls_token.data.fill_(0.5)
    detector.save("compact.pt", compact=True)
    assert (Detector.load("compact.pt").model.backbone.transformer.cls_token == 0.5).all()


def test_changed_weights_on_the_hub_need_the_saved_revision(detector, monkeypatch):
    detector.save("compact.pt", compact=True)
    hub_tensors = safetensors.torch.load(Path("hub.safetensors").read_bytes())
    safetensors.torch.save_file(hub_tensors, "original.safetensors")
    safetensors.torch.save_file(hub_tensors | {"cls_token": hub_tensors["cls_token"] + 1}, "hub.safetensors")
    monkeypatch.setattr(pretrained, "hf_hub_download", lambda *_, revision: "original.safetensors")
    assert torch.equal(Detector.load("compact.pt").model.backbone.transformer.cls_token, hub_tensors["cls_token"])
    monkeypatch.setattr(pretrained, "hf_hub_download", lambda *_, revision: "hub.safetensors")
    with pytest.raises(InputError, match=r"compact\.pt: it was trained with other backbone weights \(SHA-256 \w{64}\)"):
        Detector.load("compact.pt")


def test_offline_error_has_advice_and_a_full_copy_opens(detector, monkeypatch):
    def refuse_connection(*_, revision):
        raise ConnectionRefusedError

    detector.save("compact.pt", compact=True)
    Detector.load("compact.pt").save("full.pt")
    monkeypatch.setattr(pretrained, "find_cached_weights", lambda hub_id: None)
    monkeypatch.setattr(pretrained, "hf_hub_download", refuse_connection)
    with pytest.raises(InputError, match=r"compact\.pt: .*connection was refused\.\nTo work offline"):
        Detector.load("compact.pt")
    assert Detector.load("full.pt").classes == ("blue", "red")


def test_a_weight_beyond_float16_raises(detector):
    detector.model.head.score.bias.data[0] = 1e6
    with pytest.raises(InputError, match=r"head\.score\.bias exceeds the range of float16"):
        detector.save("compact.pt", compact=True)
    assert not Path("compact.pt").exists()


def test_voc_is_the_shipped_detector_unless_a_run_has_that_name(detector, run_directory, monkeypatch):
    detector.save("shipped.pt", compact=True)
    monkeypatch.setattr(loading, "VOC_DETECTOR_PATH", "shipped.pt")
    write_files("voc", {"JPEGImages/a.jpg": None})
    assert Detector.load("voc").model.config.backbone == "dinov2_small"
    write_files("voc", {"model.pt": (run_directory / "model.pt").read_bytes()})
    assert Detector.load("voc").model.config.backbone == "vgg16"
