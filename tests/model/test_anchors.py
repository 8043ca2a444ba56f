import pytest
import torch
from support import CPU, make_random_image, make_tiny_model

from frcnn.config import AnchorConfig, SizeConfig
from frcnn.data.collate import collate_images
from frcnn.data.samples import prepare_image
from frcnn.model.anchors import generate_cell_anchors, generate_grid_anchors
from frcnn.model.boxes import get_box_centers, get_box_sizes

CAFFE_ANCHORS = [
    *([-84, -40, 99, 55], [-176, -88, 191, 103], [-360, -184, 375, 199]),
    *([-56, -56, 71, 71], [-120, -120, 135, 135], [-248, -248, 263, 263]),
    *([-36, -80, 51, 95], [-80, -168, 95, 183], [-168, -344, 183, 359]),
]


def test_default_anchors_have_reference_sizes_and_centers():
    cell_anchors = generate_cell_anchors(AnchorConfig(), stride=16)
    expected_sizes = [
        [16 * scale / ratio**0.5, 16 * scale * ratio**0.5] for ratio in (0.5, 1, 2) for scale in (8, 16, 32)
    ]
    torch.testing.assert_close(get_box_sizes(cell_anchors), torch.tensor(expected_sizes))
    torch.testing.assert_close(get_box_centers(cell_anchors), torch.full((9, 2), 8.0))
    assert get_box_sizes(cell_anchors)[0].tolist() == pytest.approx([181.02, 90.51], abs=0.005)


def test_caffe_anchors_match_published_table_in_inclusive_pixels():
    cell_anchors = generate_cell_anchors(AnchorConfig(geometry="caffe"), stride=16)
    assert (cell_anchors - torch.tensor([0, 0, 1, 1])).tolist() == CAFFE_ANCHORS


def test_grid_anchors_are_ordered_by_row_column_and_anchor():
    cell_anchors = generate_cell_anchors(AnchorConfig(), stride=16)
    anchors = generate_grid_anchors(cell_anchors, row_count=3, column_count=5, stride=16)
    row, column, anchor_index = 2, 1, 4
    expected = cell_anchors[anchor_index] + torch.tensor([16, 32, 16, 32])
    torch.testing.assert_close(anchors[(row * 5 + column) * 9 + anchor_index], expected)


@pytest.mark.parametrize(
    ("geometry", "image_size", "feature_shape", "anchor_count"),
    [("reference", (800, 600), (37, 50), 16_650), ("caffe", (1560, 1250), (79, 98), 69_678)],
)
def test_feature_shape_and_anchor_count(geometry, image_size, feature_shape, anchor_count):
    width, height = image_size
    image = prepare_image(make_random_image(width, height), SizeConfig(min_size=height, max_size=width))
    output = make_tiny_model(geometry=geometry)(collate_images([image], CPU), 0.05)
    assert output.features[0].tensor.shape[2:] == feature_shape
    assert output.rpn.anchors.shape == (anchor_count, 4)
    assert output.rpn.valid_mask.all()
