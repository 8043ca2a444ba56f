"""Multi-level RoIAlign with mean pooling, against torchvision's operator."""

import pytest
import torch

from frcnn.model.backends.base import Backend
from frcnn.model.backends.cpu.mean_roi_align import mean_roi_align
from frcnn.model.structures import FeatureMap


@pytest.mark.parametrize("aligned", [False, True])
def test_output_and_gradients_match_plain_backend(aligned):
    image_sizes = torch.tensor([[96.0, 64], [64, 32]])
    features = [
        FeatureMap(torch.randn(2, 5, 64 // stride, 96 // stride, requires_grad=True), image_sizes / stride, stride)
        for stride in (4, 8, 16)
    ]
    rois = (torch.rand(2, 50, 2, 2).sort(2).values * image_sizes[:, None, None]).flatten(2)
    rois[0, :3] = torch.tensor([[0, 0, 96, 64], [95.2, 63.1, 96, 64], [0, 0, 0, 0]])  # whole, in the corner, empty
    level_indices = torch.randint(2, (2, 50))  # The last level has no RoI.

    actual = mean_roi_align(features, rois, level_indices, 7, aligned)
    expected = Backend().mean_roi_align(features, rois, level_indices, 7, aligned)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    maps = [level.tensor for level in features]
    grad_output = torch.randn_like(expected)
    gradients = (
        torch.autograd.grad(output, maps, grad_output, materialize_grads=True) for output in (actual, expected)
    )
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)
