"""An export takes seconds, so these tests share five: float32, int8, int4, other options, and a modified model."""

import json
import logging
import re
import subprocess
import sys
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import (
    CPU,
    ROOT,
    get_cli_error,
    make_random_image,
    make_tiny_model,
    make_voc_dataset,
    make_voc_xml,
    run_cli,
    start_cli_process,
    wait_for_process,
    write_files,
)
from torch import nn

from frcnn import Detector, EvalConfig, ExportConfig, InputError, evaluate, export
from frcnn.config import CAFFE_NORMALIZATION, DatasetConfig
from frcnn.data.collate import MIN_PADDED_SIZE, collate_images
from frcnn.data.images import read_image
from frcnn.data.readers.records import ReadOptions
from frcnn.data.samples import prepare_image
from frcnn.data.split_loading import load_calibration_annotations
from frcnn.data.transforms import get_resize_scale, get_resized_size
from frcnn.model.backbones.vgg16 import VGG16Backbone
from frcnn.model.backends.cpu.backend import CPUBackend
from frcnn.model.poolers import assign_rois_to_levels
from frcnn.model.rpn import RegionProposalNetwork
from frcnn.model.structures import FeatureMap, zero_padding
from frcnn.utils.checkpoint.format import Checkpoint
from frcnn.utils.checkpoint.loading import load_checkpoint
from frcnn.utils.export.graph import PREPROCESSING_PREFIX
from frcnn.utils.export.quantization import MAX_INT8_WEIGHT

MAX_RELATIVE_ERROR = 0.06  # Over training seeds, features reach 0.04 and logits 0.03.
FC6_SHAPE = (16 * 49, 64)
FC7_SHAPE = (64, 64)


def get_process_state():
    """Return the configuration of logging, warnings and torch."""
    root_logger = logging.getLogger()
    loggers = [logger for logger in root_logger.manager.loggerDict.values() if isinstance(logger, logging.Logger)]
    return {
        "root_logger": (root_logger.level, list(root_logger.handlers), list(root_logger.filters)),
        "disabled_level": root_logger.manager.disable,
        "logger_levels": {logger.name: logger.level for logger in loggers if logger.level != logging.NOTSET},
        "warnings_filters": list(warnings.filters),
        "torch": (torch.get_default_dtype(), torch.is_inference_mode_enabled(), torch.get_rng_state().tolist()),
    }


@pytest.fixture(scope="module")
def float32_path(trained_run_directory, tmp_path_factory):
    output_path = tmp_path_factory.mktemp("export") / "new directory/模型.onnx"
    return export(ExportConfig(load_path=trained_run_directory, out=output_path))


@pytest.fixture(scope="module")
def torch_detector(trained_run_directory):
    return Detector.load(trained_run_directory, device="cpu")


@pytest.fixture(scope="module")
def onnx_detector(float32_path):
    return Detector.load(float32_path)


@pytest.fixture(scope="module")
def int4_export(trained_run_directory, tmp_path_factory):
    """Export with no root handlers, a default dtype of float64 and inference mode.

    Return the path, and the process state before and after.
    """
    config = ExportConfig(
        load_path=trained_run_directory,
        out=tmp_path_factory.mktemp("int4") / "model.onnx",
        int8=True,
        int4_fc6=True,
        voc_data_dir=trained_run_directory / "data",
    )
    with pytest.MonkeyPatch.context() as monkeypatch, torch.inference_mode():
        monkeypatch.setattr(logging.getLogger(), "handlers", [])
        torch.set_default_dtype(torch.float64)
        try:
            state_before = get_process_state()
            output_path = export(config)
            return output_path, state_before, get_process_state()
        finally:
            torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="module")
def int4_path(int4_export):
    return int4_export[0]


@pytest.fixture(scope="module")
def image_paths(trained_run_directory):
    return sorted((trained_run_directory / "data/JPEGImages").iterdir())


def make_red_square_image(width, height):
    """Return an image like those that `trained_run_directory` was trained on."""
    pixels = make_random_image(width, height) // 4 + 96
    side = min(width, height) // 2
    top, left = side // 3, side // 4
    pixels[top : top + side, left : left + side] = (230, 30, 30)
    return pixels


def assert_same_detections(actual, expected):
    """Assert that the two predictions are equal and not empty."""
    assert actual.labels == expected.labels != []
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    for name in ("boxes", "scores", "class_ids"):
        assert getattr(actual, name).dtype == getattr(expected, name).dtype


def open_session(onnx_model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(onnx_model.SerializeToString(), options)


@given(st.integers(40, 300), st.floats(1, 2), st.booleans())
def test_detections_match_pytorch_at_any_size(torch_detector, onnx_detector, short_side, aspect_ratio, is_portrait):
    long_side = round(short_side * aspect_ratio)
    width, height = (short_side, long_side) if is_portrait else (long_side, short_side)
    image = make_red_square_image(width, height)
    assert_same_detections(onnx_detector.predict(image), torch_detector.predict(image))


def test_detections_match_pytorch_with_a_threshold_and_float_pixels(torch_detector, onnx_detector):
    images = make_red_square_image(96, 64), make_red_square_image(1500, 1100), make_red_square_image(75, 64) / 256
    for image in images:
        actual = onnx_detector.predict(image, 0.3)
        assert_same_detections(actual, torch_detector.predict(image, 0.3))
        assert "red" in actual.labels


def test_image_without_objects_gives_empty_arrays(torch_detector, onnx_detector):
    for detector in (torch_detector, onnx_detector):
        prediction = detector.predict(np.full((70, 90, 3), 128, np.uint8))
        assert (prediction.boxes.shape, prediction.scores.shape, prediction.labels) == ((0, 4), (0,), [])
        assert (prediction.boxes.dtype, prediction.class_ids.dtype) == (np.float32, np.int64)


@pytest.mark.parametrize(("width", "height"), [(1, 1), (3000, 2), (2, 3000)])
def test_degenerate_image_size_is_accepted(onnx_detector, width, height):
    boxes = onnx_detector.predict(make_random_image(width, height)).boxes
    assert boxes.shape[1:] == (4,)
    assert (boxes <= (width, height, width, height)).all()


def test_graph_rounds_sizes_as_python_does(float32_path, torch_detector):
    onnx_model = onnx.load(float32_path)
    output_names = [PREPROCESSING_PREFIX + name for name in ("image_sizes", "scales")]
    onnx_model.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in output_names
    )
    session = open_session(onnx.utils.Extractor(onnx_model).extract_model(["image"], output_names))

    # Each width scales to 256, so each height scales to an integer plus 0.5, where the last bit decides the rounding.
    tie_sizes = [(512 * factor, height * factor) for factor in (1, 3, 7) for height in range(1, 256, 6)]
    for width, height in [*tie_sizes, (75, 64), (64, 75), (1, 1), (2, 3000)]:
        scale = get_resize_scale((width, height), torch_detector.model.config)
        expected_size = np.maximum(get_resized_size((width, height), scale), MIN_PADDED_SIZE)
        sizes, scales = session.run(None, {"image": np.zeros((height, width, 3), np.float32)})
        assert sizes.tolist() == [expected_size.tolist()]
        assert scales.tolist() == [np.float32(scale)]


@pytest.mark.slow
def test_non_default_options_are_exported():
    model_options = {"geometry": "caffe", "use_drop": True, "shared_boxes": True, "roi_align": True}
    model = make_tiny_model(3, anchor_ratios=(1, 3), roi_delta_std=(1, 1, 2, 2), **model_options)
    Checkpoint(("a", 'b"', "猫"), CAFFE_NORMALIZATION, model.config, model.state_dict()).save(Path("custom.pt"))
    options = {"min_size": 75, "nms_thresh": 0.6, "score_thresh": 0.1, "test_pre_nms": 40}
    options |= {"box_voting": False, "joint_scores": False}  # `trained_run_directory` enables both.

    # A new process has none of the imports of other tests.
    output = wait_for_process(start_cli_process("export", load_path="custom.pt", **options))
    assert re.fullmatch(r"Wrote model\.onnx \(.* MB\)\n", output)

    expected_detector = Detector.load("custom.pt", device="cpu", **options)
    actual_detector = Detector.load("model.onnx")
    for size in ((90, 100), (131, 50), (300, 45)):  # 75 / 90 * 100 and 128 / 300 * 45 are not integers.
        image = make_random_image(*size)
        assert_same_detections(actual_detector.predict(image), expected_detector.predict(image))


class TwoLevelBackbone(VGG16Backbone):
    """Adds the upsampled conv5_3 to conv4_2, as FPN does, which requires sides that are multiples of 16."""

    strides = (8, 16)
    size_divisibility = 32

    def forward(self, images):
        layers = self.forward_intermediates(images)
        fine, coarse = layers["conv4_2"], layers["conv5_3"]
        merged = fine.tensor + F.interpolate(coarse.tensor, scale_factor=2)
        return [FeatureMap(zero_padding(merged, fine.valid_sizes), fine.valid_sizes, fine.stride), coarse]


def make_modified_model():
    model = make_tiny_model(roi_align=True, min_size=300, max_size=500, anchor_scales=(12, 24), test_pre_nms=1000)
    model.backbone = TwoLevelBackbone(model.config, model.normalization)
    model.rpn = RegionProposalNetwork(model.config, model.backbone.out_channels, model.backbone.strides)
    model.backbone.conv5_1.padding = model.backbone.conv5_1.dilation = (2, 2)
    model.backbone.activation = nn.LeakyReLU(0.2)
    model.head.activation = nn.Tanh()
    model.head.pooler.pool = nn.AvgPool2d(2)
    model.rpn.score.register_forward_hook(lambda _module, _inputs, output: -output)
    return model.init_weights(seed=1)


@pytest.mark.slow
def test_modified_model_is_exported_with_its_modifications_and_stays_usable():
    expected_detector = Detector.from_model(make_modified_model(), kernels="plain")
    expected_detector.save("modified.pt")
    config = ExportConfig(load_path="modified.pt")
    with pytest.raises(InputError, match="pass the result as model="):
        export(config)

    model = make_modified_model()
    model.head.fc7.weight.data.zero_()  # The checkpoint supplies the weights.
    model_detector = Detector.from_model(model, kernels="fast")
    backend = model.backend
    actual_detector = Detector.load(export(config, model))

    assert isinstance(backend, CPUBackend)
    assert all(module.backend is backend for module in (model, model.backbone, model.rpn, model.head.pooler))
    level_indices = set()
    for size in ((256, 256), (131, 50), (90, 170), (500, 192), (600, 15)):
        image = make_random_image(*size)
        expected = expected_detector.predict(image)
        assert_same_detections(actual_detector.predict(image), expected)
        assert_same_detections(model_detector.predict(image), expected)
        proposals = expected_detector.predictor.run_model([prepare_image(image, model.config)], None).proposals
        level_indices.update(assign_rois_to_levels(proposals.boxes, model.backbone.strides).flatten().tolist())
    assert level_indices == {0, 1}


def make_thermal_image(width, height):
    """Return 14-bit grayscale values in a narrow range, with one hot pixel."""
    values = 7000 + 2 * make_red_square_image(width, height)[..., 0].astype(np.uint16)
    values[0, 0] = 2**14 - 1
    return values


def test_documented_example_and_onnx_prediction_stretch_16_bit_images(float32_path, torch_detector):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"), re.DOTALL)
    values = make_thermal_image(96, 64)
    write_files(".", {"model.onnx": float32_path.read_bytes(), "thermal.png": values})
    variables = {}
    exec(example.replace("photo.jpg", "thermal.png"), variables)
    np.testing.assert_allclose(variables["pixels"], read_image("thermal.png"), atol=1e-4)

    metadata = variables["model"].get_modelmeta().custom_metadata_map
    assert (metadata["frcnn_format"], json.loads(metadata["settings"])["contrast"]) == ("2", "stretch")
    for prediction in Detector.load(float32_path).predict(["thermal.png", values]):
        np.testing.assert_allclose(prediction.scores, variables["scores"], atol=1e-5)


@pytest.mark.parametrize(("contrast", "expected_maximum"), [("stretch", 255), ("full", (2**14 - 1) / 257)])
def test_calibration_uses_the_contrast_of_the_model(run_directory, monkeypatch, contrast, expected_maximum):
    maxima = []

    def record_maxima(onnx_model, images, int4_fc6):
        maxima.extend(image.max() for image in images)
        return onnx_model

    monkeypatch.setattr("frcnn.exporter.trace_model", lambda model: onnx.ModelProto())
    monkeypatch.setattr("frcnn.exporter.quantize_model", record_maxima)
    write_files("data/train", {"a.png": make_thermal_image(96, 64), "a.xml": make_voc_xml()})
    write_files("data/test", {"b.png": None, "b.xml": make_voc_xml()})
    export(ExportConfig(load_path=run_directory, int8=True, voc_data_dir="data", contrast=contrast))
    assert maxima == pytest.approx([expected_maximum])


def test_documented_example_runs_without_pytorch(float32_path, torch_detector):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"), re.DOTALL)
    assert len(example.splitlines()) <= 15
    write_files(".", {"model.onnx": float32_path.read_bytes()})
    Image.fromarray(make_red_square_image(96, 64)).save("photo.jpg", quality=95)
    script = f"import sys; sys.modules['torch'] = sys.modules['frcnn'] = None\n{example}"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert [line.split()[0] for line in output.splitlines()] == torch_detector.predict("photo.jpg").labels != []


def test_file_is_valid_and_contains_no_local_path(float32_path):
    onnx.checker.check_model(onnx.load(float32_path), full_check=True)
    assert b".py" not in float32_path.read_bytes()
    assert str(ROOT).encode() not in float32_path.read_bytes()


def compute_map(load_path, dataset_directory):
    return evaluate(EvalConfig(load_path=load_path, voc_data_dir=dataset_directory, device="cpu")).map


def test_eval_and_predict_accept_an_exported_model(trained_run_directory, float32_path, torch_detector):
    expected_map = compute_map(trained_run_directory, trained_run_directory / "data")
    assert expected_map > 0.5
    assert compute_map(float32_path, trained_run_directory / "data") == pytest.approx(expected_map)

    write_files("images", {"a.png": make_red_square_image(96, 64), "b.jpg": "text"})
    message = get_cli_error("predict", "images", load_path=float32_path, device="cpu", score_thresh=0.3)
    assert "b.jpg: it is not a JPEG" in message
    actual_labels = json.loads(Path("predictions/detections.json").read_text())[0]["labels"]
    assert actual_labels == torch_detector.predict("images/a.png", 0.3).labels != []


def assert_runs_in_8_bits(path, fc6_type_name):
    """Assert that `path` stores fc6 as `fc6_type_name`, and that onnxruntime selects its 8-bit kernels."""
    onnx_model = onnx.load(path)
    onnx.checker.check_model(onnx_model, full_check=True)
    type_names = {
        tuple(initializer.dims): onnx.TensorProto.DataType.Name(initializer.data_type)
        for initializer in onnx_model.graph.initializer
    }
    expected_type_names = {FC6_SHAPE: fc6_type_name, FC7_SHAPE: "INT8", (8, 3, 3, 3): "FLOAT", (16, 16, 3, 3): "INT8"}
    assert expected_type_names.items() <= type_names.items()

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimized.onnx"
    options.log_severity_level = 3
    onnxruntime.InferenceSession(path, options)
    graph = onnx.load("optimized.onnx").graph
    operator_counts = Counter(node.op_type for node in graph.node)
    assert (operator_counts["QLinearConv"], operator_counts["QGemm"]) == (13, 2)
    weights = [onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer if len(tensor.dims) > 1]
    assert max(abs(weight.astype(int)).max() for weight in weights if weight.dtype == np.int8) == MAX_INT8_WEIGHT


@torch.no_grad()
def compute_relative_errors(model, onnx_path, image_paths):
    """Return the relative L2 errors of the feature map and the class logits in `onnx_path`, against `model`.

    Both heads get the RoIs of the ONNX graph, so the errors do not depend on which proposals NMS keeps.
    """
    onnx_model = onnx.load(onnx_path)
    inputs_by_operator = {node.op_type: node.input for node in onnx_model.graph.node}
    tensor_names = [*inputs_by_operator["MaxRoiPool"], *inputs_by_operator["Softmax"]]
    onnx_model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensor_names)
    session = open_session(onnx_model)

    pairs = {"features": [], "logits": []}
    for image_path in image_paths:
        image = np.array(Image.open(image_path).convert("RGB"))
        features, rois, logits = map(torch.from_numpy, session.run(tensor_names, {"image": image.astype(np.float32)}))
        expected_levels = model.backbone(collate_images([prepare_image(image, model.config)], CPU))
        expected_logits = model.head(expected_levels, rois[None, :, 1:]).class_logits
        pairs["features"].append(torch.stack([features, expected_levels[0].tensor]).flatten(1))
        pairs["logits"].append(torch.stack([logits, expected_logits]).flatten(1))
    errors = {}
    for name, tensors in pairs.items():
        actual, expected = torch.cat(tensors, dim=1)
        errors[name] = ((actual - expected).norm() / expected.norm()).item()
    return errors


def assert_close_top_detections(actual_detector, expected_detector, image_paths):
    """Assert that each image's top detection has the same label, and that most have close scores and boxes."""
    differences = []
    predictions = zip(actual_detector.predict(image_paths), expected_detector.predict(image_paths), strict=True)
    for actual, expected in predictions:
        if expected.labels:
            assert actual.labels[:1] == expected.labels[:1]
            score_difference = abs(actual.scores[0] - expected.scores[0])
            box_difference = abs(actual.boxes[0] - expected.boxes[0]).max()
            differences.append((score_difference, box_difference))
    assert len(differences) > 0.9 * len(image_paths)
    assert (np.quantile(differences, 0.75, axis=0) < (0.015, 0.5)).all()  # In a few images the top proposal changes.


def test_export_leaves_the_process_state_unchanged(int4_export):
    _, state_before, state_after = int4_export
    assert state_after == state_before


def test_int4_model_runs_in_8_bits(int4_path):
    assert_runs_in_8_bits(int4_path, "INT4")


def test_int4_model_preserves_the_top_detections(int4_path, torch_detector, image_paths):
    assert_close_top_detections(Detector.load(int4_path), torch_detector, image_paths)


def test_int4_model_preserves_map_features_and_logits(trained_run_directory, torch_detector, int4_path, image_paths):
    dataset_directory = trained_run_directory / "data"
    assert (
        compute_map(int4_path, dataset_directory) >= compute_map(trained_run_directory, dataset_directory) - 0.01 > 0.5
    )
    errors = compute_relative_errors(torch_detector.model, int4_path, image_paths)
    assert errors["features"] < MAX_RELATIVE_ERROR
    assert errors["logits"] < MAX_RELATIVE_ERROR


@pytest.mark.slow
def test_int8_model_with_roi_align_preserves_the_top_detections(trained_run_directory, image_paths):
    checkpoint = load_checkpoint(trained_run_directory)
    replace(checkpoint, model_config=replace(checkpoint.model_config, roi_align=True)).save(Path("roi_align.pt"))
    run_cli("export", load_path="roi_align.pt", int8=True, voc_data_dir=trained_run_directory / "data")
    assert_runs_in_8_bits("model.onnx", "INT8")
    assert_close_top_detections(Detector.load("model.onnx"), Detector.load("roi_align.pt", device="cpu"), image_paths)


def test_calibration_excludes_the_evaluation_split():
    dataset_directory = make_voc_dataset(Path("dataset"), 4, 2)
    split_directory = dataset_directory / "ImageSets/Main"
    (split_directory / "test.txt").rename(split_directory / "val.txt")
    train_ids, val_ids = ["000", "001", "002", "003"], ["004", "005"]
    write_files(split_directory, {"train.txt": "\n".join(train_ids), "trainval.txt": "\n".join(train_ids + val_ids)})

    config = DatasetConfig(voc_data_dir=dataset_directory)
    annotations = load_calibration_annotations(config, None, 32, ReadOptions())
    assert sorted(annotation.id for annotation in annotations) == train_ids
    assert len(load_calibration_annotations(config, "trainval", 5, ReadOptions())) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "model.pt"}, "ends in .onnx"),
        ({"out": "directory.onnx"}, "it is a directory"),
        ({"int8": True}, "pass --voc_data_dir"),
        ({"int4_fc6": True}, "without --int8"),
        ({"svd": True}, "--svd"),
    ],
)
def test_invalid_option_raises_and_keeps_the_existing_file(options, message):
    write_files(".", {"model.onnx": "previous export", "directory.onnx/file": ""})
    assert message in get_cli_error("export", load_path=ROOT / "tests/format_1/last.pt", **options)
    assert Path("model.onnx").read_text() == "previous export"


def test_model_above_the_onnx_size_limit_raises(monkeypatch):
    monkeypatch.setattr("frcnn.exporter.MAX_PARAMETER_COUNT", 100)
    assert "the limit of an ONNX file is 100" in get_cli_error("export", load_path=ROOT / "tests/format_1/last.pt")


def test_failed_trace_restores_the_backend(monkeypatch):
    def raise_error(*_, **__):
        raise RuntimeError("unsupported operator")

    model = make_tiny_model(backend=CPUBackend())
    backend = model.backend
    monkeypatch.setattr(torch.onnx, "export", raise_error)
    monkeypatch.setattr("frcnn.utils.export.graph._trace_preprocessor", lambda _: None)
    Checkpoint.from_model(model).save(Path("model.pt"))
    with pytest.raises(RuntimeError, match="unsupported operator"):
        export(ExportConfig(load_path="model.pt"), model)
    assert model.backend is model.head.pooler.backend is backend
    assert not Path("model.onnx").exists()
