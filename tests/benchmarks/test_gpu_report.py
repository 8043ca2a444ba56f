"""gpu_report.py with short Python scripts instead of its parts."""

import importlib
import json
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import ROOT

PREDICT_JOB = "predict, batch 1"
TRAIN_JOB = "train, batch 1"


@pytest.fixture
def gpu_report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu_report")


def format_record(job, images_per_second, peak_gb=None):
    return json.dumps({"job": job, "images_per_second": images_per_second, "warmup_seconds": 1.5, "peak_gb": peak_gb})


def make_command(images_per_second, last_statement="pass"):
    """Return a command that prints one timing record, and then runs `last_statement`."""
    record = format_record(PREDICT_JOB, images_per_second)
    return [sys.executable, "-S", "-c", f"import time; print({record!r}, flush=True); {last_statement}"]


def run_main(gpu_report, monkeypatch, commands):
    """Run the script with the parts `commands`, and return its exit code and its report."""
    monkeypatch.setattr(gpu_report, "write_inputs", lambda *_: None)
    monkeypatch.setattr(gpu_report, "make_commands", lambda *_: commands)
    monkeypatch.setattr(sys, "argv", ["gpu_report.py", "--device=cpu", "--out=report.md"])
    with pytest.raises(SystemExit) as exit_info:
        gpu_report.main()
    return exit_info.value.code, Path("report.md").read_text("utf-8")


def test_failure_and_timeout_keep_partial_timings_and_do_not_stop_later_parts(gpu_report, monkeypatch):
    monkeypatch.setattr(gpu_report, "PART_TIMEOUT_SECONDS", 2)
    commands = {
        "frcnn plain": make_command(3, "raise RuntimeError('out of memory')"),
        "frcnn fast": make_command(6, "time.sleep(60)"),
        "torchvision plain": make_command(2),
    }
    exit_code, report = run_main(gpu_report, monkeypatch, commands)
    assert exit_code == 1
    assert "| frcnn plain | failed with exit code 1 |" in report
    assert "| frcnn fast | timed out after 2 s |" in report
    assert "| torchvision plain | ok |" in report
    assert "| frcnn plain | 3 (1.50x float32) |" in report
    assert "| frcnn fast | 6 (3.00x float32) |" in report
    assert "RuntimeError: out of memory" in report.partition("## Output of frcnn plain")[2]
    assert "## Output of torchvision plain" not in report


def test_exit_code_is_zero_if_all_parts_succeed(gpu_report, monkeypatch):
    exit_code, _ = run_main(gpu_report, monkeypatch, {"frcnn fast": make_command(1)})
    assert exit_code == 0


def test_parts_after_the_time_limit_are_reported_as_not_run(gpu_report, monkeypatch):
    monkeypatch.setattr(gpu_report, "TIME_LIMIT_SECONDS", 0)
    exit_code, report = run_main(gpu_report, monkeypatch, {"frcnn fast": make_command(1)})
    assert exit_code == 1
    assert "| frcnn fast | not run: the time limit was reached | 0 |" in report


def is_process_running(process_id):
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_timeout_terminates_child_processes(gpu_report):
    child_command = [sys.executable, "-S", "-c", "import time; time.sleep(60)"]
    script = f"import subprocess; child = subprocess.Popen({child_command!r}); print(child.pid); child.wait()"
    result = gpu_report.run_part("tests", [sys.executable, "-S", "-u", "-c", script], timeout=2)
    deadline = time.monotonic() + 10
    while is_process_running(int(result.output)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_ratios_use_the_fastest_float32_baseline_of_the_same_job(gpu_report):
    rates_by_runner = {
        "frcnn fast": {PREDICT_JOB: 60, TRAIN_JOB: 12},
        "frcnn compile": {PREDICT_JOB: 15},
        "torchvision plain": {PREDICT_JOB: 10, TRAIN_JOB: 8},
        "torchvision channels-last": {PREDICT_JOB: 20, TRAIN_JOB: 4},
        "torchvision autocast": {PREDICT_JOB: 30},
        "tests": {},
    }
    results = []
    for runner, rates in rates_by_runner.items():
        lines = [format_record(job, rate, peak_gb=rate / 10) for job, rate in rates.items()]
        results.append(gpu_report.PartResult(runner, "ok", 1, "\n".join(["a warning", *lines])))
    assert gpu_report.format_timings(results).splitlines() == [
        "| runner | predict, batch 1 | train, batch 1 | warm-up (s) | peak GPU memory (GB) |",
        "| --- | --- | --- | --- | --- |",
        "| frcnn fast | 60 (3.00x float32, 2.00x autocast) | 12 (1.50x float32) | 3.0 | 6.0 |",
        "| frcnn compile | 15 (0.75x float32, 0.50x autocast) | n/a | 1.5 | 1.5 |",
        "| torchvision plain | 10 | 8 | 3.0 | 1.0 |",
        "| torchvision channels-last | 20 | 4 | 3.0 | 2.0 |",
        "| torchvision autocast | 30 | n/a | 1.5 | 3.0 |",
    ]
