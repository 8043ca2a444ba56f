"""These tests open tests/onnx_format_1, which commit 7a4dc42 wrote. Do not regenerate it with later code.

svd.onnx is the output of `export --load_path=tests/format_1/last.pt --svd --svd_ranks=4,3`, and detections.json is
that commit's prediction with it for `IMAGE_PATH`.
"""

import json
import re

import numpy as np
import onnx
import pytest
from support import ROOT, get_cli_error, write_files

from frcnn import Detector, InputError
from frcnn.data.images import read_image

MODEL_PATH = ROOT / "tests/onnx_format_1/svd.onnx"
DATASET_DIRECTORY = ROOT / "tests/format_1/data"
IMAGE_PATH = DATASET_DIRECTORY / "JPEGImages/000.png"


def test_released_svd_model_gives_the_released_detections():
    expected = json.loads(MODEL_PATH.with_name("detections.json").read_text())
    actual = Detector.load(MODEL_PATH).predict(IMAGE_PATH)
    assert actual.labels == expected["labels"] != []
    np.testing.assert_allclose(actual.boxes, expected["boxes"], atol=1e-3)
    np.testing.assert_allclose(actual.scores, expected["scores"], atol=1e-5)


def test_format_1_model_divides_16_bit_values_by_257():
    pixels = read_image(IMAGE_PATH) // 2 + 64  # Stretching would change these.
    actual, expected = Detector.load(MODEL_PATH).predict([pixels.astype(np.uint16) * 257, pixels])
    assert actual.scores.tolist() == expected.scores.tolist() != []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_size": 99}, "--min_size=99 has no effect"),
        ({"contrast": "stretch"}, "--contrast=stretch has no effect"),
        ({"device": "cuda"}, "--device=cuda has no effect"),
        ({"classes": "cat"}, "--classes has no effect"),
        ({"score_thresh": 0.01}, "only scores above 0.05"),
    ],
)
def test_option_that_conflicts_with_the_exported_model_raises(options, message):
    assert message in get_cli_error("eval", load_path=MODEL_PATH, voc_data_dir=DATASET_DIRECTORY, **options)


def test_options_that_match_the_exported_model_are_accepted():
    detector = Detector.load(MODEL_PATH, min_size=64, device="cpu", precision="fp32", score_thresh=0.1)
    assert detector.classes == ("blue",)


@pytest.mark.parametrize(
    "arguments", [("train", f"--voc_data_dir={DATASET_DIRECTORY}"), ("export",), ("explain", IMAGE_PATH)]
)
def test_command_that_needs_a_checkpoint_rejects_an_exported_model(arguments):
    assert "pass the checkpoint" in get_cli_error(*arguments, load_path=MODEL_PATH)


def test_save_does_not_convert_between_checkpoints_and_onnx():
    with pytest.raises(InputError, match="cannot be converted to a checkpoint"):
        Detector.load(MODEL_PATH).save("converted.pt")
    with pytest.raises(InputError, match="`export` writes ONNX"):
        Detector.load(ROOT / "tests/format_1/last.pt").save("converted.onnx")


def serialize_with_metadata(**metadata):
    onnx_model = onnx.load(MODEL_PATH)
    onnx.helper.set_model_props(onnx_model, metadata)
    return onnx_model.SerializeToString()


def test_invalid_file_error_names_the_path_and_the_cause():
    files = {
        "truncated.onnx": (MODEL_PATH.read_bytes()[:5000], "corrupt"),
        "empty.onnx": (b"", "corrupt"),
        "no_metadata.onnx": (serialize_with_metadata(), "not written by"),
        "newer.onnx": (serialize_with_metadata(frcnn_format="3"), "upgrade frcnn"),
        "no_classes.onnx": (serialize_with_metadata(frcnn_format="1"), "metadata is invalid"),
    }
    for name, (content, cause) in files.items():
        write_files(".", {name: content})
        assert re.search(f"{name}: .*{cause}", get_cli_error("predict", IMAGE_PATH, load_path=name))
    assert re.search("missing.onnx: .*no such", get_cli_error("predict", IMAGE_PATH, load_path="missing.onnx"))
