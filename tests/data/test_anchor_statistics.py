import re
from pathlib import Path

import pytest
import torch
from dataset_support import make_xml_files, read_dataset
from hypothesis import given
from hypothesis import strategies as st
from support import TINY_OPTIONS, get_cli_error

from frcnn import InputError, TrainConfig
from frcnn.config import AnchorConfig
from frcnn.data.anchor_statistics import check_anchors, compute_best_anchor_ious
from frcnn.model.anchors import generate_cell_anchors, generate_grid_anchors
from frcnn.model.boxes import is_inside_image, pairwise_iou


@given(st.integers(0, 400), st.integers(0, 200), st.integers(4, 400), st.integers(4, 400), st.booleans())
def test_best_anchor_iou_equals_an_exhaustive_search(x, y, width, height, edge_anchors):
    box = torch.tensor([[x, y, x + width, y + height]]).float()
    image_size = torch.tensor([[800.0, 600]])
    anchors = generate_grid_anchors(generate_cell_anchors(AnchorConfig(), 16), 37, 50, 16)
    if not edge_anchors:
        anchors = anchors[is_inside_image(anchors, image_size)]
    actual = compute_best_anchor_ious(box, image_size, AnchorConfig(), edge_anchors)
    torch.testing.assert_close(actual, pairwise_iou(box, anchors).amax(1))


def test_training_stops_if_no_anchor_is_inside_the_image_and_its_suggestion_is_accepted(caplog):
    annotations = read_dataset(make_xml_files("a"))
    sizes = {"min_size": 128, "max_size": 192}
    with pytest.raises(InputError, match=r"--min_size=128 --max_size=192, 100% of the boxes overlap no anchor") as info:
        check_anchors(annotations, TrainConfig(**sizes))
    suggested_options = dict(re.findall(r"--(anchor_\w+)=([\d.,]+)", str(info.value)))
    assert suggested_options.keys() == {"anchor_scales", "anchor_ratios"}
    check_anchors(annotations, TrainConfig(**sizes, **suggested_options))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_training_warns_if_the_anchors_match_poorly(caplog):
    check_anchors(read_dataset(make_xml_files("a")), TrainConfig(anchor_scales=2))
    assert "The anchors match 0.0% of the boxes" in caplog.text


def test_train_command_checks_the_anchors(dataset_directory):
    options = TINY_OPTIONS | {"anchor_scales": (8, 16, 32), "voc_data_dir": dataset_directory}
    assert "overlap no anchor" in get_cli_error("train", **options)
    assert not Path("runs").exists()
