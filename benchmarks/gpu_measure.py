"""One part of `gpu_report.py`, in a separate process: time one runner, or profile frcnn.

gpu_measure.py time|profile RUNNER DEVICE BATCH_SIZE INPUT_DIRECTORY
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import inputs
import torch
from runners import FrcnnRunner, Runner
from torchvision_runner import TorchvisionRunner

WARMUP_CALLS = {"cuda": 4, "cpu": 1}  # The first call selects kernels, and the second captures a CUDA graph.
ROUND_COUNT = {"cuda": 5, "cpu": 1}
MIN_ROUND_SECONDS = 0.25
PROFILED_CALLS = {"cuda": 10, "cpu": 1}
PROFILE_ROW_COUNT = 30


def build_runner(name: str, device: str, directory: Path) -> Runner:
    """Return the runner `name`: "frcnn <kernels>", "frcnn compile" or "torchvision <variant>"."""
    library, variant = name.split()
    if library == "torchvision":
        return TorchvisionRunner(variant, device, directory / inputs.TORCHVISION_WEIGHTS_NAME)
    options = {"compile": True} if variant == "compile" else {"kernels": variant}
    return FrcnnRunner(device, directory / inputs.FRCNN_WEIGHTS_NAME, options)


def make_jobs(runner: Runner, batch_sizes: list[int], directory: Path) -> Iterator[tuple[str, int, Callable]]:
    """Yield the name, batch size and callable of every job: from JPEG files to detections or an update."""
    paths = inputs.get_image_paths(directory, max(batch_sizes))
    for batch_size in batch_sizes:
        yield "predict", batch_size, partial(runner.predict_batch, paths[:batch_size])
    for batch_size in batch_sizes:
        gt_boxes = [inputs.make_gt_boxes(inputs.DEFAULT_IMAGE_SIZE)] * batch_size
        yield "train", batch_size, partial(runner.train_batch, paths[:batch_size], gt_boxes)


def run_calls(job: Callable, call_count: int, device: str) -> None:
    for _ in range(call_count):
        job()
    torch.get_device_module(device).synchronize()


def measure_seconds_per_call(job: Callable, device: str) -> float:
    """Call `job` for at least `MIN_ROUND_SECONDS`, and wait for the device only at the end, as a training loop does."""
    call_count = 0
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < MIN_ROUND_SECONDS:
        job()
        call_count += 1
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start_time) / call_count


def print_timings(runner: Runner, device: str, batch_size: int, directory: Path) -> None:
    """Print one JSON line per finished job, so that a later failure does not discard it."""
    for name, image_count, job in make_jobs(runner, [1, batch_size], directory):
        start_time = time.perf_counter()
        run_calls(job, WARMUP_CALLS[device], device)
        warmup_seconds = time.perf_counter() - start_time
        seconds = statistics.median(measure_seconds_per_call(job, device) for _ in range(ROUND_COUNT[device]))
        record = {
            "job": f"{name}, batch {image_count}",
            "images_per_second": image_count / seconds,
            "warmup_seconds": warmup_seconds,
            "peak_gb": torch.cuda.max_memory_reserved() / 1e9 if device == "cuda" else None,
        }
        print(json.dumps(record), flush=True)


def print_profiles(runner: Runner, device: str, batch_size: int, directory: Path) -> None:
    """Print the kernels (on a CPU, the operators) that take the most time, per job."""
    activity = torch.profiler.ProfilerActivity.CUDA if device == "cuda" else torch.profiler.ProfilerActivity.CPU
    time_field = "self_device_time_total" if device == "cuda" else "self_cpu_time_total"
    call_count = PROFILED_CALLS[device]
    for name, image_count, job in make_jobs(runner, [1, batch_size] if device == "cuda" else [1], directory):
        run_calls(job, WARMUP_CALLS[device], device)
        with torch.profiler.profile(activities=[activity], acc_events=True) as profile:
            run_calls(job, call_count, device)
        rows = [
            (getattr(event, time_field) / 1000 / call_count, event.count / call_count, event.key)
            for event in profile.key_averages()
            if getattr(event, time_field) > 0
        ]
        total_ms = sum(milliseconds for milliseconds, _, _ in rows)
        total_count = sum(count for _, count, _ in rows)
        print(f"\n{name}, batch {image_count}: {total_ms:.2f} ms in {total_count:.0f} kernels\n      ms  count  kernel")
        for milliseconds, count, kernel in sorted(rows, reverse=True)[:PROFILE_ROW_COUNT]:
            print(f"{milliseconds:8.3f} {count:6.0f}  {kernel.replace('at::native::', '')[:150]}", flush=True)


def main() -> None:
    mode, runner_name, device, batch_size, directory = sys.argv[1:]
    runner = build_runner(runner_name, device, Path(directory))
    print_results = {"time": print_timings, "profile": print_profiles}[mode]
    print_results(runner, device, int(batch_size), Path(directory))


if __name__ == "__main__":
    main()
