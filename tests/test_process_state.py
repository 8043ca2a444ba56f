"""The Python API works in the caller's process state, and leaves it as it was."""

import ctypes
import logging
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import MODERN_MODEL, assert_same_weights, make_random_image, make_tiny_config

from frcnn import Detector, fit
from frcnn.model.backends.cpu import matmul
from frcnn.utils.console import log_to_console

WIDE_MODEL = {"channels": (64, 64, 8, 8, 8), "max_steps": 2, "test_num": 0}  # wide enough for the CPU kernels
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
IMAGE = make_random_image(96, 64)

pytestmark = pytest.mark.usefixtures("disable_curves")


@pytest.fixture(scope="module")
def wide_run_directory(dataset_directory, tmp_path_factory):
    return fit(make_tiny_config(dataset_directory, tmp_path_factory.mktemp("wide"), **WIDE_MODEL)).folder


def assert_same_prediction(actual, expected):
    assert len(expected.boxes) > 0 and actual.boxes.dtype == actual.scores.dtype == np.float32
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kernels", ["plain", "fast"])
def test_load_and_predict_under_inference_mode(wide_run_directory, kernels, device):
    expected = Detector.load(wide_run_directory, device=device, kernels=kernels).predict(IMAGE)
    with torch.inference_mode():
        detector = Detector.load(wide_run_directory, device=device, kernels=kernels)
        predictions = detector.predict([IMAGE] * 3)
    for prediction in (*predictions, detector.predict(IMAGE)):
        assert_same_prediction(prediction, expected)
    assert not any(parameter.is_inference() for parameter in detector.model.parameters())


@pytest.mark.parametrize("options", [{}, MODERN_MODEL | {"use_adam": True}], ids=["paper", "modern"])
@pytest.mark.parametrize("kernels", ["plain", "fast"])
def test_a_default_dtype_of_float64_changes_no_result(dataset_directory, kernels, options, request):
    fit(make_tiny_config(dataset_directory, "float32", kernels=kernels, **WIDE_MODEL, **options))
    expected = Detector.load("float32", device="cpu", kernels=kernels).predict(IMAGE)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    fit(make_tiny_config(dataset_directory, "float64", kernels=kernels, **WIDE_MODEL, **options))
    assert_same_weights("float32", "float64")
    assert_same_prediction(Detector.load("float64", device="cpu", kernels=kernels).predict(IMAGE), expected)


def test_four_threads_with_avx512_leave_the_matmul_precision_unchanged(wide_run_directory, monkeypatch):
    monkeypatch.setattr(matmul, "should_use_onednn", lambda: True)
    expected = torch.backends.mkldnn.matmul.fp32_precision, torch.get_float32_matmul_precision()
    detector = Detector.load(wide_run_directory, device="cpu", kernels="fast")
    with ThreadPoolExecutor(4) as executor:
        predictions = list(executor.map(detector.predict, [IMAGE] * 16))
    assert (torch.backends.mkldnn.matmul.fp32_precision, torch.get_float32_matmul_precision()) == expected
    assert_same_prediction(predictions[0], predictions[-1])


@pytest.mark.parametrize("device", DEVICES)
def test_fit_and_predict_leave_generators_logging_warnings_and_malloc_unchanged(dataset_directory, device, monkeypatch):
    def get_state():
        loggers = logging.getLogger(), logging.getLogger("frcnn")
        generator_states = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if device == "cuda" else [])]
        return (
            [state.tolist() for state in generator_states],
            np.random.get_state()[1].tolist(),
            [(logger.level, list(logger.handlers)) for logger in loggers],
            list(warnings.filters),
            torch.is_grad_enabled(),
        )

    def train_and_predict(out):
        config = make_tiny_config(dataset_directory, out, device=device, kernels="fast", use_drop=True, **WIDE_MODEL)
        Detector.load(fit(config).folder, device=device).predict(IMAGE)

    train_and_predict("warmup")  # Other libraries add warnings filters when they are first imported.
    torch.manual_seed(123)
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: pytest.fail("the library opened libc, which has mallopt"))
    expected = get_state()
    train_and_predict("run")
    assert get_state() == expected


def test_messages_are_printed_unless_the_application_configures_logging(capsys, caplog, monkeypatch):
    logger = logging.getLogger("frcnn.trainer")
    with log_to_console():
        logger.warning("first")
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    with log_to_console(), log_to_console():
        logger.info("second")
        logger.warning("third")
    assert caplog.messages == ["first"]
    assert capsys.readouterr().out == "second\nwarning: third\n"
