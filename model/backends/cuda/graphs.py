"""CUDA graphs. A GPU runs most kernels faster than Python launches them, so launches are captured and replayed."""

import gc
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

from ....options import InputError
from ..module_checks import has_custom_call

_CAPTURE_LOCK = threading.Lock()  # PyTorch allows one capture at a time in a process.
_CAPTURABLE_PACKAGES = ("torch.nn.modules.", "frcnn.model.")


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    static_inputs: list[Any]
    static_output: Any


def get_capture_signature(model: nn.Module) -> list[Any] | None:
    """Return everything about `model` that a captured graph depends on, or None if it must not be captured.

    A replay runs no Python code, so hooks and the caller's own classes, methods and containers prevent a capture. It
    reads the current values of the parameters and buffers, so only their addresses are part of the signature.
    """
    signature: list[Any] = [torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None]
    for module in model.modules():
        if has_custom_call(module) or not type(module).__module__.startswith(_CAPTURABLE_PACKAGES):
            return None
        signature.append(module)
        for name, value in vars(module).items():
            if name.startswith("_"):
                continue
            is_custom_backend = name == "backend" and not type(value).__module__.startswith(_CAPTURABLE_PACKAGES)
            if is_custom_backend or callable(value) or isinstance(value, list | dict):
                return None
            signature.append(value.data_ptr() if isinstance(value, Tensor) else value)
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is None:
                continue
            if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
                return None
            signature.append((tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad))
    return signature


class CUDAGraphCache:
    """The graphs of one function, one for each set of input shapes. They share a memory pool."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._stream: torch.cuda.Stream | None = None
        self._signature: list[Any] | None = None
        self._graphs: dict[tuple[Any, ...], _CapturedGraph] = {}
        self._input_buffers: dict[tuple[int, torch.dtype], Tensor] = {}
        self._thread_state = threading.local()  # cuDNN's plans belong to a thread, so each needs its own warmup.

    def clear(self) -> None:
        """Discard all graphs."""
        with self._lock:
            self._graphs.clear()
            self._input_buffers.clear()
            self._thread_state = threading.local()
            self._signature = None

    def run[Result](self, model: nn.Module, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(*arguments)`.

        The first call with new shapes runs eagerly, so that the libraries can select kernels. The second is captured.

        Args:
            model: the module that `function` runs. Any change to it discards the graphs.
            function: must not synchronize with the device.
            arguments: nested tuples and lists of tensors and constants, starting with a tensor.
        """
        signature = get_capture_signature(model)
        if signature is None:
            return function(*arguments)
        leaves, structure = tree_flatten(arguments)
        key = tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        with self._lock, torch.cuda.device_of(leaves[0]):
            if signature != self._signature:
                self.clear()
                self._signature = signature
            if key not in self._graphs:
                warmed_up_keys = vars(self._thread_state).setdefault("warmed_up_keys", set())
                if key not in warmed_up_keys:
                    result = function(*arguments)
                    warmed_up_keys.add(key)
                    return result
                static_inputs = [self._get_static_input(index, leaf) for index, leaf in enumerate(leaves)]
                self._graphs[key] = self._capture_graph(function, static_inputs, structure)

            captured = self._graphs[key]
            for static_input, leaf in zip(captured.static_inputs, leaves, strict=True):
                if isinstance(leaf, Tensor):
                    static_input.copy_(leaf)
            captured.graph.replay()
            return tree_map_only(Tensor, torch.clone, captured.static_output)  # The next replay overwrites it.

    def _get_static_input(self, index: int, leaf: Any) -> Any:
        """Return the tensor from which a graph reads input `index`, shaped like `leaf`. A constant is returned as is.

        All graphs share one buffer for each input, until it is too small.
        """
        if not isinstance(leaf, Tensor):
            return leaf
        key = index, leaf.dtype
        if key not in self._input_buffers or len(self._input_buffers[key]) < leaf.numel():
            self._input_buffers[key] = leaf.new_empty(2 * leaf.numel())
        return self._input_buffers[key].as_strided(leaf.shape, torch.empty_like(leaf).stride())

    def _capture_graph(
        self, function: Callable[..., Any], static_inputs: list[Any], structure: TreeSpec
    ) -> _CapturedGraph:
        """Capture `function` on `static_inputs`, the leaves of `structure`.

        `torch.cuda.graph` would empty the device and pinned memory caches for every shape.
        """
        graph = torch.cuda.CUDAGraph()
        self._stream = self._stream or torch.cuda.Stream()
        pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
        try:
            with _CAPTURE_LOCK, ExitStack() as stack:
                if pool is None:
                    torch.cuda.empty_cache()
                self._stream.wait_stream(torch.cuda.current_stream())
                stack.callback(torch.cuda.current_stream().wait_stream, self._stream)
                stack.enter_context(torch.cuda.stream(self._stream))
                if gc.isenabled():  # Destroying another graph would invalidate the capture.
                    gc.disable()
                    stack.callback(gc.enable)
                graph.capture_begin(pool, capture_error_mode="thread_local")  # Other threads may use the device.
                stack.callback(graph.capture_end)
                return _CapturedGraph(graph, static_inputs, function(*tree_unflatten(static_inputs, structure)))
        except RuntimeError as error:
            if "captur" not in str(error):
                raise
            raise InputError(
                "the model cannot be captured as a CUDA graph. If an edit to its source reads a tensor's value on the "
                f"host, pass --kernels=plain ({str(error).splitlines()[0]})"
            ) from error
