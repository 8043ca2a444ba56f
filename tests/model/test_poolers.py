import math

import pytest
import torch
import torch.nn.functional as F
from torchvision.ops.poolers import LevelMapper

from frcnn.model.poolers import RoIAlign, RoIPool, assign_rois_to_levels
from frcnn.model.structures import FeatureMap


@pytest.mark.parametrize("strides", [(4, 8, 16, 32), (4, 8, 16, 32, 64), (8, 16), (32, 64), (16,)])
def test_level_assignment_matches_torchvision(strides):
    random_sizes = 2 ** (11 * torch.rand(500, 2))
    boundary_sides = torch.tensor([0, 55.9, 56, 111.9, 112, 223.9, 224, 447.9, 448, 895.9, 896])
    sizes = torch.cat([random_sizes, boundary_sides[:, None].expand(-1, 2)])
    corners = torch.randint(100, (2, len(sizes), 2)).float()
    rois = torch.cat([corners, corners + sizes], 2)

    level_mapper = LevelMapper(k_min=int(math.log2(strides[0])), k_max=int(math.log2(strides[-1])))
    expected = level_mapper(list(rois)).view(2, -1)
    assert expected.unique().tolist() == list(range(len(strides)))
    torch.testing.assert_close(assign_rois_to_levels(rois, strides), expected)


@pytest.mark.parametrize("pooler_type", [RoIPool, RoIAlign])
@pytest.mark.parametrize("feature_offset", [0, -1], ids=["positive features", "negative features"])
def test_pooled_features_do_not_depend_on_padding(pooler_type, feature_offset):
    """VGG16's output follows a ReLU, but that of a feature pyramid can be negative."""
    features = torch.rand(1, 2, 8, 10) + feature_offset
    unpadded = FeatureMap(features, valid_sizes=torch.tensor([[10.0, 8]]), stride=16)
    padded = unpadded._replace(tensor=F.pad(features, (0, 2, 0, 2)))
    rois = torch.tensor([[[0.0, 0, 160, 128], [130, 100, 160, 128], [10, 10, 70, 70]]])
    pooler = pooler_type()
    torch.testing.assert_close(pooler([padded], rois), pooler([unpadded], rois))
