import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_tiny_sample

from frcnn import collate_samples
from frcnn.model.structures import IGNORE_INDEX

sample_shapes = st.tuples(st.integers(8, 150), st.integers(8, 150), st.integers(0, 3))


@given(st.lists(sample_shapes, min_size=1, max_size=3), st.sampled_from([1, 32]))
def test_a_batch_contains_each_sample_and_is_otherwise_padding(shapes, size_divisibility):
    samples = [make_tiny_sample(width, height, [(1, 1, 6, 6)] * box_count) for width, height, box_count in shapes]
    images, gt = collate_samples(samples, size_divisibility)
    assert all(side % size_divisibility == 0 for side in images.tensor.shape[2:])
    for index, sample in enumerate(samples):
        width, height = images.image_sizes[index].int().tolist()
        assert torch.equal(images.tensor[index, :, :height, :width], sample.pixels.permute(2, 0, 1))
        assert images.tensor[index].count_nonzero() == sample.pixels.count_nonzero()
        assert images.has_padding or images.tensor.shape[2:] == (height, width)
        assert gt.labels[index].tolist().count(IGNORE_INDEX) == gt.labels.shape[1] - len(sample.labels)
