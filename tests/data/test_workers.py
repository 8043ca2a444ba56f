import itertools
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import TINY_OPTIONS, assert_same_weights, find_free_port, make_random_image, make_tiny_config, read_metrics

from frcnn import Detector, InputError, fit, trainer
from frcnn.data import samples
from frcnn.data.workers import PREFETCH_PER_WORKER, map_in_workers, resolve_worker_count

CUDA = torch.device("cuda")


def get_loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("frcnn-loader")]


@given(st.lists(st.integers(-1, 3), max_size=20), st.integers(0, 4))
def test_results_and_input_errors_keep_the_order_of_the_jobs(delays_ms, worker_count):
    def sleep_or_raise(delay_ms):
        if delay_ms < 0:
            raise InputError("negative")
        time.sleep(delay_ms / 1000)
        return delay_ms

    results = map_in_workers(sleep_or_raise, delays_ms, worker_count)
    assert [-1 if isinstance(result, InputError) else result for result in results] == delays_ms


@pytest.mark.parametrize("worker_count", [0, 3])
def test_prefetching_is_bounded_and_closing_joins_the_threads(worker_count):
    jobs = itertools.count()
    results = map_in_workers(str, jobs, worker_count)
    assert next(results) == "0"
    assert next(jobs) == 1 + PREFETCH_PER_WORKER * worker_count
    results.close()
    assert not get_loader_threads()


def test_other_exceptions_propagate():
    with pytest.raises(ZeroDivisionError):
        list(map_in_workers(lambda divisor: 1 / divisor, [1, 0], 2))
    assert not get_loader_threads()


@pytest.mark.parametrize(
    ("affinity_size", "local_rank_count", "expected"), [(3, 1, 3), (64, 1, 8), (12, 4, 3), (2, 4, 1)]
)
def test_the_default_worker_count_follows_cpu_affinity(affinity_size, local_rank_count, expected, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity_size)), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_rank_count))
    assert resolve_worker_count(None, CUDA) == expected
    assert resolve_worker_count(None, torch.device("cpu")) == 0
    assert resolve_worker_count(5, CUDA) == 5


def test_a_script_without_a_main_guard_runs_once(dataset_directory):
    options = TINY_OPTIONS | {
        "voc_data_dir": str(dataset_directory),
        "out": "run",
        "epoch": 1,
        "port": find_free_port(),
    }
    Path("script.py").write_text(f"""
from pathlib import Path
from frcnn import Detector, TrainConfig, fit

print("script started")
result = fit(TrainConfig(**{options!r}, num_workers=2, test_num_workers=2))
paths = sorted(Path({str(dataset_directory)!r}).glob("JPEGImages/*"))
print("streamed", len(list(Detector.load(result.folder).stream(paths, workers=2))))
""")
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, "script.py"], text=True, env=environment)
    assert output.count("script started") == 1
    assert "streamed 9" in output
    assert [path.name for path in Path().glob("run*")] == ["run"]


@pytest.mark.usefixtures("disable_curves")
def test_workers_start_no_process_for_any_evaluation_and_change_no_result(dataset_directory, monkeypatch):
    fit(make_tiny_config(dataset_directory, "serial", epoch=2))
    children_before = set(psutil.Process().children())
    new_children = set()
    thread_names = []
    read_image = samples.read_image
    run_inference = trainer.run_inference
    evaluation_count = 0

    def record_reader(*arguments):
        thread_names.append(threading.current_thread().name)
        new_children.update(set(psutil.Process().children()) - children_before)
        return read_image(*arguments)

    def count_evaluations(*arguments):
        nonlocal evaluation_count
        evaluation_count += 1
        return run_inference(*arguments)

    monkeypatch.setattr(samples, "read_image", record_reader)
    monkeypatch.setattr(trainer, "run_inference", count_evaluations)
    fit(make_tiny_config(dataset_directory, "threaded", epoch=2, num_workers=2, test_num_workers=2))
    assert evaluation_count == 2
    assert not new_children
    assert [name.startswith("frcnn-loader") for name in thread_names] == [True] * 2 * (6 + 3)
    assert_same_weights("serial", "threaded")
    assert read_metrics("serial")[-1] == read_metrics("threaded")[-1]


def test_workers_can_share_one_undecoded_pil_image(run_directory):
    Image.fromarray(make_random_image(900, 600)).save("image.png")
    detector = Detector.load(run_directory, device="cpu")
    expected = detector.predict("image.png")
    with Image.open("image.png") as image:
        results = list(detector.stream([image] * 8, workers=4))
    assert len(results) == 8
    assert len(expected.boxes)
    for result in results:
        np.testing.assert_array_equal(result.boxes, expected.boxes)
