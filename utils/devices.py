"""The device, precision and backend that a model runs with."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ..config import RuntimeConfig
from ..model.backends.base import Backend
from ..model.backends.cpu.backend import CPUBackend
from ..model.faster_rcnn import FasterRCNN
from ..options import InputError

AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
FAST_CPU_CAPABILITIES = ("AVX2", "AVX512")  # The CPU backend has been measured only on these.
STATIC_SHAPE_DIVISIBILITY = 32  # Every distinct input shape costs a compilation or a CUDA graph.
OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")


def _check_compute_capability(index: int) -> None:
    """Raise `InputError` if CUDA device `index` is older than every architecture that PyTorch was compiled for."""
    compiled_versions = [int(match[1]) for name in torch.cuda.get_arch_list() if (match := re.match(r"sm_(\d+)", name))]
    major, minor = torch.cuda.get_device_capability(index)
    device_version = 10 * major + minor
    if device_version < min(compiled_versions, default=0):
        raise InputError(
            f"cuda:{index} ({torch.cuda.get_device_name(index)}) is sm_{device_version}, but torch {torch.__version__} "
            f"has kernels only for sm_{min(compiled_versions)} and later. Pass --device=cpu, or install PyTorch's "
            "CUDA 12.6 build, which supports sm_50 and later: "
            "uv pip install --reinstall --torch-backend=cu126 torch torchvision"
        )


def select_device(name: str) -> torch.device:
    """Return the device for `--device=name`. Under torchrun, `cuda` is the device of this process's local rank."""
    if name == "auto":
        name = "cpu"
        if torch.cuda.is_available():
            name = "cuda"
        elif torch.backends.mps.is_available():
            name = "mps"
    if name == "mps" and not torch.backends.mps.is_available():
        raise InputError("--device=mps: PyTorch finds no Apple GPU on this machine")
    if not name.startswith("cuda"):
        return torch.device(name)

    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    device_count = torch.cuda.device_count()
    if index >= device_count:
        raise InputError(f"--device=cuda:{index}: PyTorch finds {device_count} CUDA devices on this machine")
    _check_compute_capability(index)
    if "LOCAL_RANK" in os.environ:  # Otherwise every process also creates a context on device 0.
        torch.cuda.set_device(index)
    return torch.device("cuda", index)


def has_bf16_instructions() -> bool:
    """Return whether the CPU multiplies bfloat16 matrices natively, as Zen 4 and Sapphire Rapids do."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()


def _select_precision(name: str, device: torch.device) -> str:
    supports_bf16 = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
    if name == "auto":
        if device.type != "cuda":
            return "fp32"
        return "bf16" if supports_bf16 else "fp16"
    if (name == "bf16" and not supports_bf16) or (name != "fp32" and device.type == "mps"):
        raise InputError(f"--precision={name} is not supported on this {device.type} device")
    return name


def _find_triton_error(device: torch.device) -> Exception | None:
    """Run a kernel on `device`, and return its error. Triton may be missing, or lack a compiler or the architecture."""
    try:
        from ..model.backends.cuda.nms import nms

        nms(torch.zeros(1, 1, 4, dtype=torch.float32, device=device), 0.5, 1)
    except Exception as error:
        return error
    return None


def _select_kernels(config: RuntimeConfig, device: torch.device, precision: str, stored_kernels: str | None) -> str:
    supports_cpu_backend = device.type == "cpu" and precision == "fp32"
    if config.kernels == "auto":
        if config.compile or not supports_cpu_backend:
            return "plain"
        if stored_kernels:
            return stored_kernels
        return "fast" if torch.backends.cpu.get_cpu_capability() in FAST_CPU_CAPABILITIES else "plain"
    if config.kernels == "fast":
        if config.compile or not (supports_cpu_backend or device.type == "cuda"):
            raise InputError("--kernels=fast needs --device=cuda, or the CPU with --precision=fp32, and no --compile")
        if device.type == "cuda" and (error := _find_triton_error(device)):
            raise InputError(f"--kernels=fast needs Triton and a C compiler on a GPU ({error!r})")
    return config.kernels


@dataclass(frozen=True)
class Runtime:
    """A `RuntimeConfig` with every `auto` resolved."""

    device: torch.device
    precision: str
    kernels: str
    compile: bool = False
    batch_size: int = 1
    use_bf16_transformer: bool = False  # on a CPU, where `precision` is that of all other layers

    @classmethod
    def from_config(cls, config: RuntimeConfig, stored_kernels: str | None = None) -> "Runtime":
        """Resolve `config`. On a CPU, `stored_kernels` is a resumed run's value for `--kernels=auto`."""
        device = select_device(config.device)
        precision = _select_precision(config.precision, device)
        kernels = _select_kernels(config, device, precision, stored_kernels)
        is_auto_on_fast_cpu = (config.precision, device.type, kernels) == ("auto", "cpu", "fast")
        use_bf16_transformer = is_auto_on_fast_cpu and has_bf16_instructions()
        return cls(device, precision, kernels, config.compile, config.batch_size, use_bf16_transformer)

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
        exception = " (bf16 in a frozen transformer)" if self.use_bf16_transformer else ""
        return f"{name}, {self.precision}{exception}, {self.kernels} kernels"

    @property
    def use_cuda_graphs(self) -> bool:
        return self.device.type == "cuda" and self.kernels == "fast"

    def get_size_divisibility(self, model: FasterRCNN) -> int:
        """Return the multiple to which the batches of `model` are padded."""
        needs_static_shapes = self.compile or self.use_cuda_graphs
        return math.lcm(model.backbone.size_divisibility, STATIC_SHAPE_DIVISIBILITY if needs_static_shapes else 1)

    def build_backend(self) -> Backend:
        if self.kernels == "plain":
            return Backend()
        if self.device.type == "cuda":
            from ..model.backends.cuda.backend import CUDABackend  # It imports Triton.

            return CUDABackend()
        return CPUBackend(self.use_bf16_transformer)

    def prepare_model(self, model: FasterRCNN) -> FasterRCNN:
        """Move `model` to the device, give it the backend unless it has one of the caller's class, and return it."""
        has_builtin_backend = type(model.backend).__module__.startswith("frcnn.model.backends.")
        model.set_backend(self.build_backend() if has_builtin_backend else model.backend)
        memory_format = torch.contiguous_format if self.device.type == "mps" else torch.channels_last
        with torch.inference_mode(False):  # Inference tensors could not be trained or updated in place afterwards.
            model.to(self.device)
            for module in model.modules():
                if isinstance(module, torch.nn.Conv2d):
                    module.to(memory_format=memory_format)
        if self.compile:
            model.backbone.compile()
        return model

    def autocast(self) -> torch.autocast:
        """Return the autocast context. Its cache is off, since a CUDA graph would outlive a cached copy of a weight."""
        dtype = AUTOCAST_DTYPES.get(self.precision)
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None, cache_enabled=False)


@contextmanager
def handle_out_of_memory(advice: str) -> Iterator[None]:
    """Convert any device's out-of-memory error to an `InputError` that ends with `advice`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        has_memory_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if has_memory_type or any(message in str(error) for message in OUT_OF_MEMORY_MESSAGES):
            raise InputError(f"out of memory. {advice}") from None
        raise
