import numpy as np
import pytest
import torch
from support import CPU, make_tiny_config

from frcnn import build_dataset
from frcnn.data.collate import collate_images
from frcnn.data.sampler import SampleSpec


def test_a_spec_determines_the_sample_and_an_index_follows_the_global_generator(dataset_directory):
    def add_offset(sample, rng):
        return sample.replace(pixels=sample.pixels + rng.random())

    dataset = build_dataset(make_tiny_config(dataset_directory, None, scale_jitter=0.25), [add_offset])
    spec = SampleSpec(image_index=0, flip=True, seed=7, scale_factor=1.25)
    assert len(dataset) == 6 and dataset[spec].image.size == (120, 80)
    assert torch.equal(dataset[spec].pixels, dataset[spec].pixels)
    assert not torch.equal(dataset[spec].pixels, dataset[spec._replace(seed=8)].pixels)

    torch.manual_seed(0)
    samples = [dataset[0] for _ in range(40)]
    assert {sample.flip for sample in samples} == {False, True}
    assert {sample.image.size[1] for sample in samples} == {48, 56, 64, 72, 80}
    torch.manual_seed(0)
    assert torch.equal(dataset[0].pixels, samples[0].pixels)


def test_flip_false_disables_the_flip(dataset_directory):
    dataset = build_dataset(make_tiny_config(dataset_directory, None, flip=False))
    flagged, unflagged = (dataset[SampleSpec(0, flip, 0, 1)] for flip in (True, False))
    assert torch.equal(flagged.pixels, unflagged.pixels) and (flagged.boxes == unflagged.boxes).all()


@pytest.mark.parametrize("scale_factor", [0.3, 0.75, 1.25])
@pytest.mark.parametrize("flip", [False, True])
def test_training_boxes_match_their_objects_after_scaling_and_flipping(dataset_directory, scale_factor, flip):
    dataset = build_dataset(make_tiny_config(dataset_directory, "unused"))
    sample = dataset[SampleSpec(0, flip, 0, scale_factor)]
    pixels = collate_images([sample.image], CPU).tensor[0]
    rows, columns = (pixels[2] - pixels[0] > 100).nonzero().T.numpy()
    assert pixels.shape[1:] == (round(64 * scale_factor), round(96 * scale_factor))
    expected_box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(sample.boxes[0], expected_box, atol=1)
