"""Device and kernel selection, with a mocked CUDA device or CPU capability."""

import pytest
import torch
from support import get_cli_error, interrupt_training, load_checkpoint_dict, make_tiny_config

from frcnn import TrainConfig
from frcnn.config import RuntimeConfig
from frcnn.utils.devices import Runtime

PYPI_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def mock_cuda_device(monkeypatch):
    def apply_mock(capability, architectures=PYPI_ARCHITECTURES):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Mock GPU")

    return apply_mock


@pytest.mark.parametrize(("capability", "architecture"), [((7, 0), "sm_70"), ((6, 1), "sm_61")])
@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_unsupported_gpu_fails_before_any_file_is_written(
    capability, architecture, device, mock_cuda_device, dataset_directory, tmp_path
):
    mock_cuda_device(capability)
    message = get_cli_error("train", voc_data_dir=dataset_directory, pretrained_path="random", device=device)
    assert all(part in message for part in ("Mock GPU", architecture, "sm_75 and later", "cu126", "--device=cpu"))
    assert not list(tmp_path.iterdir())
    assert Runtime.from_config(RuntimeConfig(device="cpu", kernels="plain")).device.type == "cpu"


@pytest.mark.parametrize(
    ("capability", "architectures", "precision"),
    [
        ((7, 5), PYPI_ARCHITECTURES, "fp16"),
        ((8, 9), PYPI_ARCHITECTURES, "bf16"),
        ((12, 1), ["sm_90a", "sm_120f"], "bf16"),
        ((7, 0), ["sm_50", "sm_60", "sm_70", "sm_90"], "fp16"),
        ((9, 0), ["gfx90a", "gfx942"], "bf16"),
    ],
)
def test_supported_gpu_is_accepted(capability, architectures, precision, mock_cuda_device):
    mock_cuda_device(capability, architectures)
    runtime = Runtime.from_config(RuntimeConfig(kernels="plain"))
    assert (runtime.device, runtime.precision) == (torch.device("cuda", 0), precision)


def mock_cpu_capability(monkeypatch, capability):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)


@pytest.mark.parametrize(
    ("capability", "expected"), [("AVX2", "fast"), ("AVX512", "fast"), ("DEFAULT", "plain"), ("SVE256", "plain")]
)
def test_auto_kernels_depend_only_on_the_cpu_capability(capability, expected, monkeypatch):
    mock_cpu_capability(monkeypatch, capability)
    for thread_count, batch_size in ((1, 1), (2, 8)):
        torch.set_num_threads(thread_count)
        assert Runtime.from_config(RuntimeConfig(device="cpu", batch_size=batch_size)).kernels == expected


@pytest.mark.parametrize("stored_kernels", ["fast", "plain"])
@pytest.mark.parametrize("capability", ["AVX2", "DEFAULT"])
def test_stored_kernels_override_auto_but_not_an_explicit_value(capability, stored_kernels, monkeypatch):
    mock_cpu_capability(monkeypatch, capability)
    assert Runtime.from_config(RuntimeConfig(device="cpu"), stored_kernels).kernels == stored_kernels
    for kernels in ("fast", "plain"):
        assert Runtime.from_config(RuntimeConfig(device="cpu", kernels=kernels), stored_kernels).kernels == kernels


def test_resumed_run_keeps_its_kernels_on_a_different_cpu(dataset_directory, monkeypatch):
    mock_cpu_capability(monkeypatch, "DEFAULT")
    interrupt_training(make_tiny_config(dataset_directory, "run", kernels="auto"), 1)
    mock_cpu_capability(monkeypatch, "AVX2")
    interrupt_training(TrainConfig(out="run", resume=True), 1)
    training_state = load_checkpoint_dict("run/last.pt")["training"]
    assert (training_state["step"], training_state["kernels"]) == (2, "plain")
