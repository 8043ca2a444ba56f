"""Renaming another project's state dict to our module names and weight layout."""

from collections.abc import Mapping

from torch import Tensor

TRANSPOSED_LINEAR_WEIGHTS = ("head.fc6.weight", "head.fc7.weight")
ROWS_PER_TRANSPOSE = 64


def _transpose_in_blocks(weight: Tensor) -> Tensor:
    """Return `weight.T.contiguous()`. Copying blocks of rows takes half the time on fc6."""
    result = weight.new_empty(weight.shape[::-1])
    for source, target in zip(weight.split(ROWS_PER_TRANSPOSE), result.split(ROWS_PER_TRANSPOSE, 1), strict=True):
        target.copy_(source.T)
    return result


def convert_state_dict(source: Mapping[str, Tensor], key_map: Mapping[str, str]) -> dict[str, Tensor]:
    """Return copies of the tensors in `source` that `key_map` covers, under our names, with floats in float32.

    Args:
        source: a state dict.
        key_map: a module's name in `source` -> its name in `FasterRCNN`. If two have one target, the first is used.
    """
    state_dict = {}
    for source_module, target_module in key_map.items():
        for source_name, tensor in source.items():
            if not f"{source_name}.".startswith(f"{source_module}."):
                continue
            name = target_module + source_name.removeprefix(source_module)
            if name in state_dict:
                continue
            # Without a copy, one tensor would keep a whole memory-mapped file resident.
            copy = _transpose_in_blocks(tensor.flatten(1)) if name in TRANSPOSED_LINEAR_WEIGHTS else tensor.clone()
            state_dict[name] = copy.float() if copy.is_floating_point() else copy
    return state_dict
