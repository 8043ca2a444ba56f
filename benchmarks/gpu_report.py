"""Run the CUDA tests, time frcnn against torchvision, profile a step, and write one report. See docs/speed.md.

It downloads nothing. Every part is a subprocess with a timeout, so a failure does not stop the other parts.
"""

import argparse
import contextlib
import json
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import inputs
import psutil
import torch
import torchvision

from frcnn import TrainConfig

ROOT = Path(__file__).resolve().parents[1]
TIME_LIMIT_SECONDS = 450  # for all parts together
PART_TIMEOUT_SECONDS = 180
PART_NAMES = ["tests", "plain", "fast", "torchvision", "profile", "compile"]  # `compile` is the slowest, so it is last.
FLOAT32_BASELINES = ["torchvision plain", "torchvision channels-last"]
AUTOCAST_BASELINE = "torchvision autocast"


@dataclass(frozen=True)
class PartResult:
    name: str
    status: str  # "ok", or the cause of the failure
    seconds: float
    output: str

    def parse_timings(self) -> dict[str, dict[str, float]]:
        """Return the records that `gpu_measure.py time` printed, by job."""
        records = [json.loads(line) for line in self.output.splitlines() if line.startswith('{"job"')]
        return {record["job"]: record for record in records}


def run_part(name: str, command: list[str], timeout: float) -> PartResult:
    """Run `command`. After `timeout` seconds, kill it with its descendants and keep its partial output."""
    if timeout <= 0:
        return PartResult(name, "not run: the time limit was reached", 0, "")
    start_time = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = psutil.Popen(command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT)
        try:
            exit_code = process.wait(timeout)
            status = f"failed with exit code {exit_code}" if exit_code else "ok"
        except psutil.TimeoutExpired:
            for running_process in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    running_process.kill()
            process.wait()
            status = f"timed out after {timeout:.0f} s"
        log.seek(0)
        return PartResult(name, status, time.monotonic() - start_time, log.read())


def make_commands(options: argparse.Namespace, input_directory: Path) -> dict[str, list[str]]:
    """Return the command line of every selected part, by its name in the report."""

    def make_measure_command(mode: str, runner: str) -> list[str]:
        arguments = mode, runner, options.device, str(options.batch), str(input_directory)
        return [sys.executable, str(ROOT / "benchmarks/gpu_measure.py"), *arguments]

    commands = {}
    for part in options.only:
        if part == "tests":
            test_paths = ["tests/test_cuda.py", "tests/model/backends/cuda", "tests/model/backends/test_edits.py"]
            commands["tests"] = [
                sys.executable,
                "-m",
                "pytest",
                "-q",
                "--tb=short",
                "--numprocesses=auto",
                "--maxprocesses=6",
                *test_paths,
            ]
        elif part == "profile":
            commands["profile"] = make_measure_command("profile", "frcnn fast")
        elif part == "torchvision":
            baselines = [*FLOAT32_BASELINES, AUTOCAST_BASELINE] if options.device == "cuda" else FLOAT32_BASELINES
            commands |= {baseline: make_measure_command("time", baseline) for baseline in baselines}
        else:
            commands[f"frcnn {part}"] = make_measure_command("time", f"frcnn {part}")
    return commands


def format_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def format_timings(results: list[PartResult]) -> str:
    """Return a table of images per second. frcnn's cells include the ratios to the baselines that finished."""
    timings = {result.name: records for result in results if (records := result.parse_timings())}
    jobs = list(dict.fromkeys(job for records in timings.values() for job in records))

    def format_cell(runner: str, job: str) -> str:
        rates = {name: records[job]["images_per_second"] for name, records in timings.items() if job in records}
        if runner not in rates:
            return "n/a"
        ratios = []
        for label, baselines in (("float32", FLOAT32_BASELINES), ("autocast", [AUTOCAST_BASELINE])):
            baseline_rates = [rates[baseline] for baseline in baselines if baseline in rates]
            if baseline_rates and runner.startswith("frcnn"):
                ratios.append(f"{rates[runner] / max(baseline_rates):.2f}x {label}")
        return f"{rates[runner]:.3g} ({', '.join(ratios)})" if ratios else f"{rates[runner]:.3g}"

    rows = []
    for runner, records in timings.items():
        warmup_seconds = sum(record["warmup_seconds"] for record in records.values())
        peak_gb = max(record["peak_gb"] or 0 for record in records.values())
        cells = [format_cell(runner, job) for job in jobs]
        rows.append([runner, *cells, f"{warmup_seconds:.1f}", f"{peak_gb:.1f}" if peak_gb else "n/a"])
    return format_table(["runner", *jobs, "warm-up (s)", "peak GPU memory (GB)"], rows)


def format_report(device: str, results: list[PartResult]) -> str:
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{torch.backends.cpu.get_cpu_capability()} CPU"
    statuses = [[result.name, result.status, f"{result.seconds:.0f}"] for result in results]
    sections = [
        f"# frcnn on {hardware}",
        f"{platform.system()}, Python {platform.python_version()}, torch {torch.__version__}, "
        f"torchvision {torchvision.__version__}, {torch.get_num_threads()} CPU threads",
        format_table(["part", "status", "seconds"], statuses),
        "## Images per second at 600 x 800",
        format_timings(results),
    ]
    for result in results:
        if result.output and (result.status != "ok" or not result.parse_timings()):
            sections += [f"## Output of {result.name}", f"```\n{result.output.strip()}\n```"]
    return "\n\n".join(sections) + "\n"


def write_inputs(directory: Path, options: argparse.Namespace) -> None:
    inputs.write_weights(directory, inputs.load_or_make_checkpoint(options.load_path), TrainConfig())
    inputs.write_images(directory, options.batch, inputs.DEFAULT_IMAGE_SIZE)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu_report.md"), help="the report (default: %(default)s)")
    parser.add_argument("--only", nargs="+", choices=PART_NAMES, default=PART_NAMES, help="the parts to run")
    parser.add_argument("--batch", type=int, help="the larger batch size (default: 8, or 2 on a CPU)")
    parser.add_argument("--load_path", help="a trained VOC detector (default: random weights as sparse as VGG16's)")
    options = parser.parse_args()
    if options.batch is None:
        options.batch = 8 if options.device == "cuda" else 2
    if options.batch < 2:
        parser.error(f"--batch={options.batch}: expected at least 2")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device=cuda: PyTorch finds no CUDA device; pass --device=cpu to run without one")
    if options.out.is_dir() or not options.out.parent.is_dir():
        parser.error(f"--out={options.out}: expected a file name in an existing directory")
    return options


def main() -> None:
    deadline = time.monotonic() + TIME_LIMIT_SECONDS
    options = parse_options()
    results = []
    with tempfile.TemporaryDirectory() as input_directory:
        write_inputs(Path(input_directory), options)
        for name, command in make_commands(options, Path(input_directory)).items():
            result = run_part(name, command, min(PART_TIMEOUT_SECONDS, deadline - time.monotonic()))
            print(f"{name}: {result.status} ({result.seconds:.0f} s)", flush=True)
            results.append(result)
            options.out.write_text(format_report(options.device, results), "utf-8")
    print(f"\n{format_timings(results)}\n\nThe report is {options.out}")
    sys.exit(any(result.status != "ok" for result in results))


if __name__ == "__main__":
    main()
