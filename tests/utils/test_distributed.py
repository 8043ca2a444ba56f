"""Training and evaluation in several processes, under torchrun."""

import json
import time
from pathlib import Path

import psutil
import pytest
import torch
from support import (
    TINY_OPTIONS,
    assert_same_weights,
    find_free_port,
    load_checkpoint_dict,
    make_tiny_config,
    read_metrics,
    read_step_numbers,
    start_cli_process,
    wait_for_process,
)

from frcnn import EvalConfig, evaluate, fit

pytestmark = pytest.mark.usefixtures("disable_curves")


def make_torchrun_launcher(*options):
    return ["-m", "torch.distributed.run", "--local-addr=127.0.0.1", *options]


def make_two_process_launcher():
    return make_torchrun_launcher("--nproc_per_node=2", "--master-addr=127.0.0.1", f"--master-port={find_free_port()}")


@pytest.mark.parametrize("recipe", ["paper", pytest.param("modern", marks=pytest.mark.slow)])
def test_two_processes_match_one_process_at_batch_size_2(dataset_directory, recipe):
    """Train a whole epoch, so that one rank receives the image that has no objects."""
    options = {"epoch": 1, "weight_decay": 0, "recipe": recipe}
    output = wait_for_process(
        start_cli_process(
            "train",
            launcher=make_two_process_launcher(),
            **TINY_OPTIONS,
            **options,
            voc_data_dir=dataset_directory,
            out="two",
            port=find_free_port(),
        )
    )
    fit(make_tiny_config(dataset_directory, "one", batch_size=2, **options))
    torch.testing.assert_close(
        *(load_checkpoint_dict(f"{run}/last.pt")["training"]["optimiser"] for run in ("one", "two"))
    )
    for expected, actual in zip(read_metrics("one"), read_metrics("two"), strict=True):
        assert all(
            expected.get(key, 0) == pytest.approx(actual.get(key, 0), rel=1e-4) for key in ("total_loss", "lr", "map")
        )
    assert output.count("Training on") == 1
    assert not Path("two-2").exists()
    assert "Warning" not in output, output


@pytest.mark.slow
def test_two_processes_compute_the_validation_losses_of_one(dataset_directory):
    options = {"max_steps": 1, "val_split": "test", "test_num": 0, "voc_data_dir": dataset_directory}
    arguments = TINY_OPTIONS | options | {"out": "two", "port": find_free_port()}
    wait_for_process(start_cli_process("train", launcher=make_two_process_launcher(), **arguments))
    fit(make_tiny_config(dataset_directory, "one", batch_size=2, **options))
    [expected], [actual] = ([record for record in read_metrics(run) if "losses" in record] for run in ("one", "two"))
    assert actual["losses"] == pytest.approx(expected["losses"], rel=1e-4)
    assert actual["proposal_recall"] == expected["proposal_recall"]


def test_two_processes_evaluate_each_of_11_images_once(trained_run_directory):
    options = {"load_path": trained_run_directory, "voc_data_dir": trained_run_directory / "data", "device": "cpu"}
    wait_for_process(start_cli_process("eval", launcher=make_two_process_launcher(), out="two", **options))
    evaluate(EvalConfig(out="one", **options))
    for name in ("metrics.json", "comp4_det_test_red.txt"):
        assert Path("two", name).read_text() == Path("one", name).read_text()
    assert json.loads(Path("two/metrics.json").read_text())["map"] > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("killed_rank", [0, 1])
def test_two_nodes_resume_exactly_after_a_worker_is_killed(dataset_directory, killed_rank):
    options = TINY_OPTIONS | {
        "voc_data_dir": dataset_directory,
        "max_steps": 150,
        "save_every": 5,
        "eval_every": 25,
        "port": find_free_port(),
    }
    rendezvous_flags = [
        "--nnodes=2",
        "--max-restarts=3",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{find_free_port()}",
    ]
    nodes = [
        start_cli_process("train", "--resume", launcher=make_torchrun_launcher(*rendezvous_flags), out="run", **options)
        for _ in range(2)
    ]
    try:
        deadline = time.monotonic() + 120
        while not Path("run/last.pt").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        workers = [child for node in nodes for child in psutil.Process(node.pid).children()]
        next(worker for worker in workers if worker.environ().get("RANK") == str(killed_rank)).kill()
        assert "Resuming after step" in "".join(wait_for_process(node, 150) for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    wait_for_process(start_cli_process("train", launcher=make_two_process_launcher(), out="uninterrupted", **options))
    assert_same_weights("uninterrupted", "run")
    assert read_step_numbers("run") == list(range(1, 151))
