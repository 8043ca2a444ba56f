"""Greedy NMS without host synchronization, which stops once it has kept enough boxes.

A set of boxes is a bit mask, 64 boxes to a word. One kernel computes, for every box, the mask of the higher-scoring
boxes that overlap it. The other scans the boxes one word at a time, and keeps those whose mask has no kept box.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BITS_PER_WORD = 64
WORDS_PER_PROGRAM = 4
WORDS_PER_CHUNK = 256


@triton.jit
def _load_boxes(boxes: tl.tensor, index: tl.tensor, box_count: tl.tensor) -> Any:
    """Return x1, y1, x2 and y2 of `boxes` (`box_count`, 4) at `index`, or zeros from `box_count` on."""
    pointer = boxes + 4 * index
    in_bounds = index < box_count
    return (
        tl.load(pointer, in_bounds, 0),
        tl.load(pointer + 1, in_bounds, 0),
        tl.load(pointer + 2, in_bounds, 0),
        tl.load(pointer + 3, in_bounds, 0),
    )


@triton.jit(do_not_specialize=["box_count", "word_count"])
def _compute_overlap_mask(
    boxes: tl.tensor, overlap_mask: tl.tensor, box_count: tl.tensor, word_count: tl.tensor, iou_threshold: tl.tensor,
    BITS: tl.constexpr, BLOCK_WORDS: tl.constexpr,
) -> None:  # fmt: skip
    """Write `BLOCK_WORDS` words of `overlap_mask` (B, `word_count`, N) for `BITS` of `boxes` (B, `box_count`, 4).

    A box's bit for a higher-scoring box is set if their IoU exceeds `iou_threshold`.
    """
    block = tl.program_id(0)
    first_word = tl.program_id(1) * BLOCK_WORDS
    image = tl.program_id(2).to(tl.int64)
    if first_word <= block:  # Only higher-scoring boxes can suppress.
        boxes += image * box_count * 4
        index = block * BITS + tl.arange(0, BITS)[None, :]
        word = first_word + tl.arange(0, BLOCK_WORDS)[:, None]
        left1, top1, right1, bottom1 = _load_boxes(boxes, index, box_count)
        overlap_bits = tl.zeros((BLOCK_WORDS, BITS), tl.int64)
        for bit in range(BITS):
            other_index = word * BITS + bit
            left2, top2, right2, bottom2 = _load_boxes(boxes, other_index, box_count)
            width = tl.maximum(tl.minimum(right1, right2) - tl.maximum(left1, left2), 0)
            height = tl.maximum(tl.minimum(bottom1, bottom2) - tl.maximum(top1, top2), 0)
            intersection = width * height
            union = (right1 - left1) * (bottom1 - top1) + (right2 - left2) * (bottom2 - top2) - intersection
            overlaps = (intersection > iou_threshold * union) & (other_index < index)
            overlap_bits |= overlaps.to(tl.int64) << bit
        tl.store(overlap_mask + (image * word_count + word) * word_count * BITS + index, overlap_bits, word <= block)


@triton.jit(do_not_specialize=["box_count", "word_count", "max_keep"])
def _compute_keep_mask(
    overlap_mask: tl.tensor, keep_bits: tl.tensor, keep_mask: tl.tensor,
    box_count: tl.tensor, word_count: tl.tensor, max_keep: tl.tensor,
    BITS: tl.constexpr, BLOCK_WORDS: tl.constexpr,
) -> None:  # fmt: skip
    """Write one image's `keep_mask` (B, `box_count`) and `keep_bits` (B, `word_count`), up to `max_keep`.

    `overlap_mask` is the output of `_compute_overlap_mask`. It is read `BLOCK_WORDS` words of `BITS` bits at a time.
    """
    image = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, BITS)
    overlap_mask += image * word_count * word_count * BITS
    keep_bits += image * word_count
    word_stride = word_count.to(tl.int64) * BITS
    block = 0
    kept_count = 0
    while (block < word_count) & (kept_count < max_keep):
        index = block * BITS + lane
        overlaps_in_block = tl.load(overlap_mask + block * word_stride + index)
        suppressed = tl.zeros((BITS,), tl.int32)
        for first_word in range(0, block, BLOCK_WORDS):
            word = first_word + tl.arange(0, BLOCK_WORDS)[:, None]
            overlap_bits = tl.load(overlap_mask + word * word_stride + index[None, :], word < block, 0)
            kept_overlaps = overlap_bits & tl.load(keep_bits + word, word < block, 0)
            suppressed |= tl.max((kept_overlaps != 0).to(tl.int32), 0)

        # Within the block, iterate to a fixed point: a candidate is kept unless a kept one overlaps it.
        is_candidate = (suppressed == 0) & (index < box_count)
        is_kept = is_candidate
        previous_bits = tl.zeros((), tl.int64)
        block_bits = tl.sum(is_kept.to(tl.int64) << lane)
        while block_bits != previous_bits:
            is_kept = is_candidate & ((overlaps_in_block & block_bits) == 0)
            previous_bits = block_bits
            block_bits = tl.sum(is_kept.to(tl.int64) << lane)
        tl.store(keep_bits + block, block_bits)
        tl.store(keep_mask + image * box_count + index, is_kept, index < box_count)
        tl.debug_barrier()  # Every thread reads this word of `keep_bits` in the next iteration.
        kept_count += tl.sum(is_kept.to(tl.int32))
        block += 1


def nms(boxes: Tensor, iou_threshold: float, max_keep: int) -> Tensor:
    """Return the keep mask (B, N) of `boxes` (B, N, 4). `Backend.nms` documents the arguments."""
    batch_size, box_count, _ = boxes.shape
    word_count = triton.cdiv(box_count, BITS_PER_WORD)
    overlap_mask = boxes.new_empty(batch_size, word_count, word_count * BITS_PER_WORD, dtype=torch.int64)
    keep_bits = boxes.new_empty(batch_size, word_count, dtype=torch.int64)
    keep_mask = boxes.new_zeros(batch_size, box_count, dtype=torch.bool)
    with torch.cuda.device_of(boxes):
        _compute_overlap_mask[word_count, triton.cdiv(word_count, WORDS_PER_PROGRAM), batch_size](
            boxes.contiguous(), overlap_mask, box_count, word_count, float(iou_threshold),
            BITS_PER_WORD, WORDS_PER_PROGRAM, num_warps=2,
        )  # fmt: skip
        _compute_keep_mask[batch_size,](
            overlap_mask, keep_bits, keep_mask, box_count, word_count, max_keep,
            BITS_PER_WORD, WORDS_PER_CHUNK, num_warps=16,
        )  # fmt: skip
    return keep_mask
