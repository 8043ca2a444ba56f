"""The cache returns a transformed weight only while the weight is unchanged."""

import weakref

import pytest
import torch
from torch import nn

from frcnn.model.backends.cpu.weight_cache import MAX_FULLY_CHECKED_VALUES, WeightCache


def copy_weight(weight):
    return weight.detach().clone()


@pytest.fixture
def weight():
    return nn.Parameter(torch.randn(8, 512, 3, 3))


def test_an_entry_is_reused_until_the_variant_changes_or_the_cache_is_cleared(weight):
    cache = WeightCache()
    first_entry = cache.get_transformed(weight, copy_weight, variant=4)
    assert cache.get_transformed(weight, copy_weight, variant=4) is first_entry
    second_entry = cache.get_transformed(weight, copy_weight, variant=6)
    assert second_entry is not first_entry
    cache.clear()
    assert cache.get_transformed(weight, copy_weight, variant=6) is not second_entry


WEIGHT_EDITS = {
    "in_place": lambda weight: weight.detach().copy_(weight.detach().flip(3)),
    "assign_data": lambda weight: setattr(weight, "data", weight.data.flip(3)),
    "zero_filter": lambda weight: weight.data[3].zero_(),
    "negate_filter": lambda weight: weight.data[3].neg_(),
    "double_filter": lambda weight: weight.data[3].mul_(2),
    "reorder_filters": lambda weight: weight.data.copy_(weight.data.flip(0)),
    "set_value": lambda weight: weight.data[3, 5, 1, 1].fill_(7),
}


@pytest.mark.parametrize("edit", WEIGHT_EDITS.values(), ids=WEIGHT_EDITS)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_an_edit_of_a_convolution_weight_invalidates_its_entry(weight, edit, memory_format):
    weight.data = weight.data.contiguous(memory_format=memory_format)
    cache = WeightCache()
    cache.get_transformed(weight, copy_weight)
    edit(weight)
    assert torch.equal(cache.get_transformed(weight, copy_weight), weight)


@pytest.mark.parametrize("shape", [(1100, 4096), (25088, 192), (784, 8192)])
@pytest.mark.parametrize("dim", [0, 1], ids=["row", "column"])
def test_a_data_edit_of_one_row_or_column_of_a_large_weight_invalidates_its_entry(shape, dim):
    weight = nn.Parameter(torch.rand(shape))
    assert weight.numel() > MAX_FULLY_CHECKED_VALUES
    cache = WeightCache()
    previous_entry = cache.get_transformed(weight, lambda _: object())
    assert cache.get_transformed(weight, lambda _: object()) is previous_entry
    for index in (*range(24), -1):
        weight.data.select(dim, index).zero_()
        current_entry = cache.get_transformed(weight, lambda _: object())
        assert current_entry is not previous_entry, index
        previous_entry = current_entry


def test_an_edit_of_an_inference_tensor_invalidates_its_entry():
    cache = WeightCache()
    with torch.inference_mode():
        weight = torch.randn(8, 512, 3, 3)
        cache.get_transformed(weight, copy_weight)
        weight.mul_(2)
        assert torch.equal(cache.get_transformed(weight, copy_weight), weight)


def test_replacing_a_parameter_frees_its_entry():
    cache = WeightCache()
    conv = nn.Conv2d(4, 4, 3)
    entry_reference = weakref.ref(cache.get_transformed(conv.weight, copy_weight))
    conv.weight = nn.Parameter(torch.randn(4, 4, 3, 3))
    assert torch.equal(cache.get_transformed(conv.weight, copy_weight), conv.weight)
    assert entry_reference() is None
