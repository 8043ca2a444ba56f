import html
import re
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from support import (
    ROOT,
    get_cli_error,
    make_random_image,
    make_tiny_config,
    make_tiny_model,
    run_cli,
    write_files,
)

from frcnn import Detector, fit
from frcnn.config import ExplainConfig
from frcnn.data.collate import CPU, collate_images
from frcnn.data.samples import read_input_image
from frcnn.model import faster_rcnn
from frcnn.model.backbones.base import Backbone
from frcnn.model.structures import FeatureMap
from frcnn.utils.reports import explain_stages
from frcnn.utils.reports.explain import write_explanation
from frcnn.utils.reports.explain_drawing import RED, YELLOW


class PyramidBackbone(Backbone):
    """Two levels of average-pooled pixels."""

    out_channels = 3
    strides = (8, 16)
    size_divisibility = 64

    def forward(self, images):
        pixels = self.normalize_images(images)
        return [
            FeatureMap(F.avg_pool2d(pixels, stride), images.image_sizes // stride, stride) for stride in self.strides
        ]


def read_page_text(output_directory="explained"):
    """Return the page's text without tags, with collapsed whitespace."""
    page = Path(output_directory, "index.html").read_text("utf-8")
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def read_stage_numbers(output_directory="explained"):
    page = Path(output_directory, "index.html").read_text("utf-8")
    return [int(number) for number in re.findall(r"<h2>(\d)\.", page)]


def write_random_image(width, height):
    write_files(".", {"image.png": make_random_image(width, height)})
    return "image.png"


@pytest.fixture
def image_path(dataset_directory):
    return dataset_directory / "JPEGImages/000.png"


@pytest.fixture
def annotation_path(dataset_directory):
    return dataset_directory / "Annotations/000.xml"


def test_nine_stages_report_the_model_outputs(run_directory, image_path, annotation_path):
    run_cli("explain", image_path, load_path=run_directory, annotation=annotation_path, out="out")
    text = read_page_text("out")
    assert read_stage_numbers("out") == list(range(1, 10))
    assert "4 rows, 6 columns and 9 anchors per cell give 216 anchors" in text
    detection_count = len(Detector.load(run_directory, device="cpu").predict(image_path).labels)
    assert f" {detection_count} remain after NMS" in text
    assert "is rounded to" in text
    assert "crosses the image boundary" in text
    assert "The head receives all 8 channels" in text
    assert "Training keeps up to 2,000 proposals" in text and "marked difficult" in text
    positive_count, negative_count = re.search(r"Sampled RoIs: (\d+) positive \(green\), (\d+)", text).groups()
    assert int(positive_count) >= 1
    assert int(positive_count) + int(negative_count) == 16

    source_paths = re.findall(r"[\w/]+/\w+\.py", text)
    assert "model/backbones/vgg16.py" in source_paths
    assert [path for path in source_paths if not (ROOT / path).is_file()] == []


@pytest.mark.parametrize(
    ("geometry", "expected_text"), [("reference", "give 216 anchors"), ("caffe", "-84, -40, 99, 55")]
)
def test_first_three_stages_need_no_checkpoint(geometry, expected_text, monkeypatch):
    monkeypatch.setattr("frcnn.utils.reports.explain.find_cached_weights", lambda hub_id: None)
    run_cli("explain", write_random_image(100, 70), geometry=geometry, min_size=70)
    assert read_stage_numbers() == [1, 2, 3]
    assert expected_text in read_page_text()
    assert "The backbone has random weights" in read_page_text()


def test_text_follows_the_model_config(dataset_directory, image_path, annotation_path):
    fit(make_tiny_config(dataset_directory, "run", recipe="modern", max_steps=1, test_num=0))
    run_cli("explain", image_path, load_path="run", annotation=annotation_path)
    text = read_page_text()
    assert "interpolated points" in text
    assert "score-weighted mean" in text
    assert "256 jittered copies" in text
    assert "multiplied by the RoI's objectness" in text
    assert "class-agnostic box deltas (20 × 4)" in text  # noqa: RUF001
    assert "is rounded to" not in text
    assert "crosses the image" not in text


def test_regressed_boxes_are_whole_and_one_sample_passes_through_the_filters(run_directory, image_path, monkeypatch):
    mock_draw = Mock(wraps=explain_stages.draw_figure)
    monkeypatch.setattr(explain_stages, "draw_figure", mock_draw)
    model = Detector.load(run_directory, device="cpu", test_pre_nms=100).model
    images = collate_images([read_input_image(image_path, model.config)], CPU, 1)
    context = explain_stages.ExplainContext(model, images, Image.open(image_path))
    with torch.no_grad():
        output = model(images)

    explain_stages.describe_regression(context, output)
    boxes = np.array([overlay.box for call in mock_draw.call_args_list for overlay in call.args[1]])
    overhang = max(-boxes[:, :2].min(), (boxes[:, 2:] - context.image.size).max())
    assert all(call.kwargs["margin"] > overhang > 0 for call in mock_draw.call_args_list)

    mock_draw.reset_mock()
    explain_stages.describe_proposals(context, output)
    _, *steps, _ = (call.args[1] for call in mock_draw.call_args_list)
    for previous, current in pairwise(steps):
        remaining_boxes = [overlay.box for overlay in previous if overlay.color == YELLOW]
        assert sorted(remaining_boxes) == sorted(overlay.box for overlay in current)
    assert all({overlay.color for overlay in overlays} == {RED, YELLOW} for overlays in steps[2:])


def test_image_without_proposals(run_directory):
    run_cli("explain", write_random_image(2000, 20), load_path=run_directory, min_proposal_size=500)
    assert read_stage_numbers() == list(range(1, 9))
    assert " 0 after NMS" in read_page_text()


def test_backbone_with_two_levels_and_padding(image_path, annotation_path, monkeypatch):
    monkeypatch.setattr(faster_rcnn, "build_backbone", PyramidBackbone)
    config = ExplainConfig(load_path="unused", annotation=str(annotation_path))
    write_explanation(str(image_path), config, make_tiny_model().eval())
    text = read_page_text()
    assert read_stage_numbers() == list(range(1, 10))
    assert "padded to a multiple of 64" in text
    assert "8 rows, 16 columns and 9 anchors per cell give 1,152 anchors. The other levels add 288." in text
    assert "here the one of stride 8" in text


def test_geometry_must_match_the_checkpoint(run_directory, image_path):
    message = get_cli_error("explain", image_path, load_path=run_directory, geometry="caffe")
    assert "--geometry=caffe: the checkpoint was trained with reference" in message
