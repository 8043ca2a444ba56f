"""A reader for the non-zip format that `torch.save` wrote before torch 1.6.

torch 2.16 loads this format only with `weights_only=False`, which executes arbitrary code. Its loader for the format
also trusts the file: it allocates storages of any size, and leaves those without data uninitialized. This module
therefore uses neither that loader nor an unpickler. It interprets the opcodes for plain data itself, imports nothing
that the file names, and calls only the functions in `_CONSTRUCTORS`.

A file is five pickles (magic number, format version, system information, content, storage keys), followed by an
int64 element count and the raw elements per storage key.
"""

import os
import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from io import BufferedReader
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
FORMAT_VERSION = 1001
_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
_NUMPY_DTYPES = {code: f"<{code}" for code in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "b1")}


@dataclass(frozen=True)
class _Storage:
    elements: Tensor  # one-dimensional


def _require_type[T](value: Any, expected_type: type[T]) -> T:
    if type(value) is not expected_type:
        raise ValueError(f"expected {expected_type.__name__}, got {type(value).__name__}")
    return value


def _build_tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *_autograd_state: Any) -> Tensor:
    """Return a view of `storage`. The bounds check uses Python integers, which cannot overflow."""
    shape, strides = _require_type(shape, tuple), _require_type(strides, tuple)
    if any(_require_type(value, int) < 0 for value in (offset, *shape, *strides)):
        raise ValueError("a tensor has a negative offset, size or stride")
    last_index = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if 0 not in shape and last_index >= len(storage.elements):
        raise ValueError(f"a tensor ends at index {last_index} of a storage of {len(storage.elements)} elements")
    return storage.elements[offset:].as_strided(shape, strides)


def _build_dict(items: Any = None) -> dict[Any, Any]:
    """Return a dict for an OrderedDict. Python 2 passes `items` as a list of lists; Python 3 sets them afterwards."""
    return {} if items is None else dict(_require_type(item, list) for item in _require_type(items, list))


def _build_scalar(dtype_code: str, data: str) -> Any:
    """Return a NumPy scalar as a Python number. `data` has one Latin-1 character per byte."""
    return np.frombuffer(data.encode("latin-1"), _NUMPY_DTYPES[dtype_code]).item()


# The keys are "module name", as in the GLOBAL opcode. Before torch 0.4, CUDA types have their own module.
_TORCH_TYPES = {f"{module} {name}": dtype for module in ("torch", "torch.cuda") for name, dtype in _DTYPES.items()}
_STORAGE_DTYPES = {f"{name}Storage": dtype for name, dtype in _TORCH_TYPES.items()}
_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "collections OrderedDict": _build_dict,
    "torch._utils _rebuild_tensor": _build_tensor,
    "torch._utils _rebuild_tensor_v2": _build_tensor,
    "torch._utils _rebuild_parameter": lambda tensor, *_: tensor,
    "torch.nn.parameter Parameter": lambda tensor, *_: tensor,
    "numpy.core.multiarray scalar": _build_scalar,
    "numpy._core.multiarray scalar": _build_scalar,
    "numpy dtype": lambda dtype_code, *_: dtype_code,
    "_codecs encode": lambda text, _encoding: text,  # Bytes stay Latin-1 strings, like Python 2's `str`.
    **{f"{name}Tensor": lambda: torch.empty(0) for name in _TORCH_TYPES},  # The BUILD opcode sets its storage.
}
_GLOBALS = _STORAGE_DTYPES | _CONSTRUCTORS
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_NUMBER_OPCODES = {"INT", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"}
_STRING_OPCODES = {"BINUNICODE", "BINSTRING", "SHORT_BINSTRING"}


class _LegacyReader:
    def __init__(self, file: BufferedReader) -> None:
        self.file = file
        self.storages: dict[str, Tensor] = {}
        self.unallocated_bytes = os.fstat(file.fileno()).st_size  # All storages together must fit in the file.

    def read_pickle(self) -> Any:
        """Interpret the next pickle, which has protocol 2. Raise UnpicklingError for anything but plain data."""
        stack: list[Any] = []
        outer_stacks: list[list[Any]] = []
        memo: dict[Any, Any] = {}
        for opcode, argument, _ in pickletools.genops(self.file):
            match name := opcode.name:
                case "PROTO" | "STOP":
                    pass
                case _ if name in _NUMBER_OPCODES or name in _STRING_OPCODES:
                    stack.append(argument)
                case _ if name in _CONSTANTS:
                    stack.append(_CONSTANTS[name])
                case "EMPTY_LIST":
                    stack.append([])
                case "EMPTY_DICT":
                    stack.append({})
                case "BINPUT" | "LONG_BINPUT":
                    memo[argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])
                case "MARK":
                    outer_stacks.append(stack)
                    stack = []
                case "TUPLE":
                    items, stack = stack, outer_stacks.pop()
                    stack.append(tuple(items))
                case "TUPLE1" | "TUPLE2" | "TUPLE3":
                    stack.append(tuple(_pop_items(stack, int(name[-1]))))
                case "APPEND":
                    item = stack.pop()
                    _require_type(stack[-1], list).append(item)
                case "APPENDS":
                    items, stack = stack, outer_stacks.pop()
                    _require_type(stack[-1], list).extend(items)
                case "SETITEM":
                    key, value = _pop_items(stack, 2)
                    _require_type(stack[-1], dict)[key] = value
                case "SETITEMS":
                    items, stack = stack, outer_stacks.pop()
                    _require_type(stack[-1], dict).update(zip(items[::2], items[1::2], strict=True))
                case "GLOBAL":
                    if argument not in _GLOBALS:
                        raise UnpicklingError(f"global {argument!r} is not allowed")
                    stack.append(_GLOBALS[argument])
                case "REDUCE" | "NEWOBJ":  # Only values of _CONSTRUCTORS on the stack are callable.
                    constructor, arguments = _pop_items(stack, 2)
                    stack.append(constructor(*_require_type(arguments, tuple)))
                case "BUILD":  # Other states (module versions, autograd flags, dtype flags) are discarded.
                    state = stack.pop()
                    if type(stack[-1]) is Tensor and type(_require_type(state, tuple)[0]) is _Storage:
                        stack[-1].data = _build_tensor(*state)
                case "BINPERSID":
                    stack.append(self.allocate_storage(*_require_type(stack.pop(), tuple)))
                case _:
                    raise UnpicklingError(f"opcode {name} is not allowed")
        return stack.pop()

    def allocate_storage(self, tag: str, *description: Any) -> _Storage:
        """Return the CPU storage for a persistent ID. `read_storages` fills it."""
        if tag != "storage":
            raise UnpicklingError("a persistent ID is not a storage")
        dtype, key, _device, element_count, view = description
        if _require_type(key, str) not in self.storages:
            self.unallocated_bytes -= _require_type(element_count, int) * _require_type(dtype, torch.dtype).itemsize
            if self.unallocated_bytes < 0:
                raise EOFError("the storages are larger than the file")
            self.storages[key] = torch.empty(element_count, dtype=dtype, device="cpu")
        elements = self.storages[key]
        if (elements.dtype, len(elements)) != (dtype, _require_type(element_count, int)):
            raise ValueError(f"storage {key!r} has conflicting declarations")
        if view is not None:
            _view_key, offset, length = _require_type(view, tuple)
            elements = _build_tensor(_Storage(elements), offset, (length,), (1,))
        return _Storage(elements)

    def read_storages(self) -> None:
        """Fill every allocated storage, so that no tensor exposes uninitialized memory."""
        keys = [_require_type(key, str) for key in _require_type(self.read_pickle(), list)]
        if sorted(keys) != sorted(self.storages):
            raise ValueError("the stored keys differ from the storages that the content declares")
        for key in keys:
            elements = self.storages[key]
            if self.file.read(8) != len(elements).to_bytes(8, "little"):
                raise ValueError(f"storage {key!r} does not have {len(elements)} elements")
            if len(elements) and self.file.readinto(elements.view(torch.uint8).numpy().data) != elements.nbytes:
                raise EOFError(f"storage {key!r} is truncated")


def _pop_items(stack: list[Any], item_count: int) -> list[Any]:
    """Remove the last `item_count` items of `stack`, and return them in their original order."""
    return [stack.pop() for _ in range(item_count)][::-1]


def load_legacy_checkpoint(file: BufferedReader) -> Any:
    """Return the content of `file`, with all tensors on the CPU."""
    reader = _LegacyReader(file)
    for expected in (MAGIC_NUMBER, FORMAT_VERSION):
        if _require_type(reader.read_pickle(), int) != expected:
            raise ValueError(f"the header does not contain {expected}")
    if _require_type(reader.read_pickle(), dict).get("little_endian") is not True:
        raise ValueError("the byte order is not little-endian")
    content = reader.read_pickle()
    reader.read_storages()
    return content
