"""frcnn and torchvision behind one interface. Every runner has its own process, so none shares memory or threads."""

import contextlib
import io
import multiprocessing
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from inputs import VOC_SUBDIRECTORY
from torchvision_runner import NEGLIGIBLE_LR, VISUALIZATION_SCORE_THRESH, BoxList, TorchvisionRunner, read_options

from frcnn import Detector, EvalConfig, TrainConfig, evaluate
from frcnn.data.samples import make_training_sample, read_input_image
from frcnn.predictors import TorchPredictor
from frcnn.trainer import TrainingStep

ROOT = Path(__file__).resolve().parents[1]
FRCNN_RUNNER_NAME = "frcnn"  # The other runners have the names of torchvision's variants.
MEMORY_SAMPLING_SECONDS = 0.05


class Measurement(NamedTuple):
    seconds: float
    peak_gb: float  # resident memory; for an API call on CUDA, the memory that torch reserved


class FrcnnRunner:
    """Inference and training through frcnn's Python API, with the batch methods of `TorchvisionRunner`.

    Unlike the command line, the API does not call `configure_malloc`, so neither does this class.
    """

    def __init__(self, device: str, weights_path: Path, runtime_options: dict[str, object]) -> None:
        self.detector = Detector.load(weights_path, device=device, **runtime_options)
        self.config = TrainConfig(**read_options(weights_path))
        self.training_step: TrainingStep | None = None

    def set_min_size(self, min_size: int) -> None:
        self.detector.model.config = replace(self.detector.model.config, min_size=min_size)

    def predict_batch(self, image_paths: list[str]) -> None:
        """Detect the objects in `image_paths`. An exported model has no batch size, and takes them one at a time."""
        predictor = self.detector.predictor
        if isinstance(predictor, TorchPredictor):
            predictor.runtime = replace(predictor.runtime, batch_size=len(image_paths))
        self.detector.predict(image_paths)

    def annotate_video(self, video_path: str, output_path: Path) -> None:
        """Write the video in `video_path` to `output_path`, with boxes."""
        from frcnn.utils.predict.video_writer import VideoWriter  # The other jobs do not need PyAV.

        with contextlib.closing(VideoWriter(output_path)) as writer:
            for prediction in self.detector.stream(video_path, VISUALIZATION_SCORE_THRESH):
                writer.write_frame(prediction)

    def predict_tiles(self, image_path: str, _windows: object) -> None:
        """Detect the objects in `image_path`, in tiles of the model's `min_size`."""
        model = self.detector.model
        model.config = replace(model.config, tile_size=model.config.min_size)
        self.detector.predict(image_path)

    def train_batch(self, image_paths: list[str], gt_boxes: list[BoxList]) -> None:
        """Run one optimizer step on `image_paths`. All of `gt_boxes` have the first class."""
        model = self.detector.model
        if self.training_step is None:
            self.training_step = TrainingStep(model, self.detector.predictor.runtime, self.config)
        self.training_step.runtime = replace(self.training_step.runtime, batch_size=len(image_paths))
        samples = [
            make_training_sample(path, read_input_image(path, model.config), np.array(boxes), [0] * len(boxes))
            for path, boxes in zip(image_paths, gt_boxes, strict=True)
        ]
        self.training_step.run(samples, NEGLIGIBLE_LR)


type Runner = FrcnnRunner | TorchvisionRunner


@dataclass(frozen=True)
class RunnerSpec:
    """The picklable arguments from which a child process builds one runner."""

    name: str  # `FRCNN_RUNNER_NAME`, or a variant of `TorchvisionRunner`
    device: str
    weights_path: Path
    runtime_options: dict[str, object] = field(default_factory=dict)  # frcnn's only

    def build_runner(self) -> Runner:
        if self.name == FRCNN_RUNNER_NAME:
            return FrcnnRunner(self.device, self.weights_path, self.runtime_options)
        return TorchvisionRunner(self.name, self.device, self.weights_path)


@contextlib.contextmanager
def _sample_memory(process_id: int) -> Iterator[list[float]]:
    """Yield a list that receives the resident memory of the process `process_id` in GB, until the context exits."""
    samples_gb = [0.0]
    stop_event = threading.Event()
    process = psutil.Process(process_id)

    def append_samples() -> None:
        with contextlib.suppress(psutil.Error):
            while not stop_event.wait(MEMORY_SAMPLING_SECONDS):
                samples_gb.append(process.memory_info().rss / 1e9)

    threading.Thread(target=append_samples, daemon=True).start()
    try:
        yield samples_gb
    finally:
        stop_event.set()


def _evaluate_dataset(spec: RunnerSpec, data_directory: Path, image_count: int) -> None:
    """Load the weights of `spec`, and evaluate them on the first `image_count` images in `data_directory`."""
    if spec.name == FRCNN_RUNNER_NAME:
        options = {"device": spec.device, **spec.runtime_options}
        evaluate(EvalConfig(load_path=spec.weights_path, voc_data_dir=data_directory, test_num=image_count, **options))
    else:
        spec.build_runner().run_job("eval", data_directory, image_count, data_directory)


def _serve_requests(connection: Connection, spec: RunnerSpec) -> None:
    """Answer every request on `connection` with the seconds per call and the peak bytes of reserved CUDA memory."""
    runner = None
    while True:
        method_name, arguments, call_count = connection.recv()
        if method_name == "evaluate_dataset":
            function = partial(_evaluate_dataset, spec)
        else:
            runner = runner or spec.build_runner()
            function = getattr(runner, method_name)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            start_time = time.perf_counter()
            for _ in range(call_count):
                function(*arguments)
            if spec.device == "cuda":
                torch.cuda.synchronize()
        seconds_per_call = (time.perf_counter() - start_time) / call_count
        reserved_bytes = torch.cuda.max_memory_reserved() if spec.device == "cuda" else 0
        connection.send((seconds_per_call, reserved_bytes))


class RunnerProcess:
    """One runner's Python API, in a child process."""

    def __init__(self, spec: RunnerSpec) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=_serve_requests, args=(child_connection, spec))
        self.process.start()
        child_connection.close()

    def measure_call(self, method_name: str, *arguments: object, call_count: int = 1) -> Measurement:
        """Call the runner's `method_name`, or "evaluate_dataset", `call_count` times. The time is their mean."""
        with _sample_memory(self.process.pid) as samples_gb:
            self.connection.send((method_name, arguments, call_count))
            seconds, reserved_bytes = self.connection.recv()
        return Measurement(seconds, reserved_bytes / 1e9 if reserved_bytes else max(samples_gb))

    def close(self) -> None:
        self.process.kill()
        self.process.join()


def _make_command(spec: RunnerSpec, job: str, data_directory: Path, image_count: int, output_directory: Path) -> list:
    """Return the script and the arguments for `measure_command`."""
    if spec.name != FRCNN_RUNNER_NAME:
        arguments = [spec.name, spec.device, spec.weights_path, job, data_directory, str(image_count), output_directory]
        return [ROOT / "benchmarks/torchvision_runner.py", *arguments]
    job_arguments = {
        "predict": sorted((data_directory / VOC_SUBDIRECTORY / "JPEGImages").iterdir())[:image_count],
        "eval": [f"--voc_data_dir={data_directory}", f"--test_num={image_count}"],
        "train": [
            f"--voc_data_dir={data_directory}",
            f"--max_steps={image_count}",
            "--test_num=0",
            f"--lr={NEGLIGIBLE_LR}",
        ],
    }
    options = {"load_path": spec.weights_path, "out": output_directory, "device": spec.device, **spec.runtime_options}
    return [ROOT / "train.py", job, *job_arguments[job], *(f"--{name}={value}" for name, value in options.items())]


def measure_command(
    spec: RunnerSpec, job: str, data_directory: Path, image_count: int, output_directory: Path
) -> Measurement:
    """Run `job` on `image_count` images as a command of the runner `spec`. The time includes startup and saving."""
    command = [sys.executable, *_make_command(spec, job, data_directory, image_count, output_directory)]
    start_time = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with _sample_memory(process.pid) as samples_gb:
        output, _ = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{job} of the runner {spec.name!r} failed with exit code {process.returncode}:\n{output}")
    return Measurement(time.perf_counter() - start_time, max(samples_gb))
