"""Saving a checkpoint on SIGINT and SIGTERM."""

import os
import signal
import time
from pathlib import Path

import pytest
from support import (
    TINY_OPTIONS,
    find_free_port,
    interrupt_training,
    load_checkpoint_dict,
    make_tiny_config,
    read_step_numbers,
    start_cli_process,
)

requires_unix = pytest.mark.skipif(os.name == "nt", reason="needs Unix signals")


@requires_unix
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_to_the_process_group_saves_and_prints_the_resume_command(dataset_directory, signal_number):
    process = start_cli_process(
        "train",
        **TINY_OPTIONS,
        voc_data_dir=dataset_directory,
        out="my run",
        epoch=9999,
        test_num=0,
        num_workers=2,
        port=find_free_port(),
    )
    deadline = time.monotonic() + 120
    while not Path("my run/last.pt").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    os.killpg(process.pid, signal_number)
    output, _ = process.communicate(timeout=60)
    assert process.returncode == 128 + signal_number, output
    assert "Traceback" not in output, output
    assert "train.py train --resume '--out=my run'" in output
    assert load_checkpoint_dict("my run/last.pt")["training"]["step"] == max(read_step_numbers("my run"))


def test_sigint_saves_despite_a_broken_output_pipe(dataset_directory, monkeypatch):
    def raise_broken_pipe(*_):
        raise BrokenPipeError

    monkeypatch.setattr("tqdm.tqdm.update", raise_broken_pipe)
    monkeypatch.setattr("tqdm.tqdm.write", raise_broken_pipe)
    interrupt_training(make_tiny_config(dataset_directory, "run"), 2)
    assert load_checkpoint_dict("run/last.pt")["training"]["step"] == 2
