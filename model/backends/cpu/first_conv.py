"""conv1_1. It has few operations but the largest output of the network, which is written once, into an arena."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .memory import allocate_tensor

PIXELS_PER_STRIP = 10_000


def run_conv_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `relu(conv2d(x, weight, bias, padding=1))`, (B, K, h, w), by im2col. No gradient is recorded.

    Args:
        x: (B, C, h, w).
        weight: (K, C, 3, 3).
        bias: (K,).
    """
    batch_size, _, height, width = x.shape
    padded_images = F.pad(x.detach(), (1, 1, 1, 1)).contiguous()
    weight_and_bias = torch.cat([weight.detach().flatten(1), bias.detach()[:, None]], 1).T  # (9 * C + 1, K)
    output = allocate_tensor(batch_size, height, width, len(bias))
    rows_per_strip = max(1, PIXELS_PER_STRIP // width)
    # The last row is never overwritten: its ones multiply the bias.
    patch_buffer = torch.ones(len(weight_and_bias), rows_per_strip, width, dtype=torch.float32)

    for image, image_output in zip(padded_images, output, strict=True):
        windows = image.unfold(1, height, 1).unfold(2, width, 1)  # (C, 3, 3, h, w)
        input_strips = windows.split(rows_per_strip, 3)
        output_strips = image_output.split(rows_per_strip)
        for input_strip, output_strip in zip(input_strips, output_strips, strict=True):
            patches = patch_buffer[:, : len(output_strip)]
            patches[:-1].view(input_strip.shape).copy_(input_strip)
            torch.mm(patches.flatten(1).T, weight_and_bias, out=output_strip.flatten(0, 1))
            output_strip.relu_()
    return output.permute(0, 3, 1, 2)
