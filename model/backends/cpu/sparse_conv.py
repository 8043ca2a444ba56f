"""The backward pass of a 3 x 3 convolution whose output gradient is sparse.

It is sparse before max pooling and RoI pooling, which propagate the gradient to one position of a window, and in the
region proposal network, where only the sampled anchors have a gradient. A tap is one of the 9 kernel positions.
"""

import torch
from torch import Tensor

from .memory import allocate_tensor
from .sparse import CSRMatrix

PIXELS_PER_STRIP = 2500


def _accumulate_weight_gradient(grad_taps: Tensor, grad_strip: CSRMatrix, padded_input: Tensor) -> None:
    """Add the weight gradient of one strip to `grad_taps`.

    Args:
        grad_taps: (9, K, C).
        grad_strip: (rows * w, K), the output gradient.
        padded_input: (rows + 2, w + 2, C).
    """
    padded_height, padded_width, in_channels = padded_input.shape
    # Map every output pixel to the index in `padded_input` of the top left corner of its 3 x 3 window.
    padded_indices = torch.arange(padded_height * padded_width, dtype=torch.int32).view(padded_height, padded_width)
    corner_indices = padded_indices[:-2, :-2].flatten()
    grad_transposed = grad_strip.transpose(grad_taps.shape[1])
    grad_transposed = grad_transposed._replace(col_indices=corner_indices.index_select(0, grad_transposed.col_indices))

    channel_vectors = padded_input.view(-1, in_channels)
    for tap in range(9):
        row, column = divmod(tap, 3)
        grad_taps[tap] += grad_transposed @ channel_vectors[row * padded_width + column :]


def _compute_input_gradient(grad_strip: CSRMatrix, taps: Tensor, out: Tensor) -> None:
    """Write the gradient of one strip's padded input to `out`.

    Args:
        grad_strip: (rows * w, K), the output gradient.
        taps: (9, K, C), the weight.
        out: (rows + 2, w + 2, C).
    """
    row_count = out.shape[0] - 2
    width = out.shape[1] - 2
    out.zero_()
    for tap in range(9):
        row, column = divmod(tap, 3)
        shifted_view = out[row : row + row_count, column : column + width]
        shifted_view += (grad_strip @ taps[tap]).view(shifted_view.shape)


def compute_gradients(
    x: Tensor, weight: Tensor, grad_output: Tensor, needs_grad_x: bool
) -> tuple[Tensor | None, Tensor]:
    """Return the gradient of `x`, or None unless `needs_grad_x`, and the gradient of `weight` as (9, K, C).

    Args:
        x: (B, h, w, C).
        weight: (K, C, 3, 3).
        grad_output: (B, h, w, K).
        needs_grad_x: whether to compute the gradient of `x`.
    """
    batch_size, height, width, in_channels = x.shape
    taps = weight.permute(2, 3, 0, 1).reshape(9, -1, in_channels).contiguous()
    grad_x = allocate_tensor(*x.shape).zero_() if needs_grad_x else None
    grad_taps = allocate_tensor(*taps.shape).zero_()
    rows_per_strip = max(1, PIXELS_PER_STRIP // width)

    for image_index in range(batch_size):
        for top in range(0, height, rows_per_strip):
            bottom = min(top + rows_per_strip, height)
            input_rows = slice(max(top - 1, 0), min(bottom + 1, height))
            # The region of the buffer that lies inside the image. The remainder is the zero padding.
            image_region = slice(input_rows.start - top + 1, input_rows.stop - top + 1), slice(1, -1)
            buffer = x.new_zeros(bottom - top + 2, width + 2, in_channels)
            buffer[image_region] = x[image_index, input_rows]

            grad_strip = CSRMatrix.from_dense(grad_output[image_index, top:bottom].flatten(0, 1))
            _accumulate_weight_gradient(grad_taps, grad_strip, buffer)
            if grad_x is not None:
                _compute_input_gradient(grad_strip, taps, out=buffer)
                grad_x[image_index, input_rows] += buffer[image_region]
    return grad_x, grad_taps
