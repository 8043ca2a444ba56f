"""A training process that sends itself SIGKILL. It is a separate module, so that child processes can import it."""

import io
import itertools
import os
import signal
import threading

import torch

from frcnn import TrainConfig, fit
from frcnn.trainer import TrainingStep


def train_until_killed(options, working_directory, kill_step, delay, kill_during_save):
    """Send SIGKILL `delay` seconds into step `kill_step`, or if `kill_during_save`, halfway through the next save."""
    os.chdir(working_directory)
    torch.set_num_threads(1)
    original_run = TrainingStep.run
    original_save = torch.save
    step_counter = itertools.count(1)

    def send_sigkill():
        os.kill(os.getpid(), signal.SIGKILL)

    def save_truncated(content, file):
        original_save(content, buffer := io.BytesIO())
        file.write(buffer.getvalue()[: buffer.tell() // 2])
        file.flush()
        send_sigkill()

    def run_and_schedule_sigkill(*args):
        if next(step_counter) == kill_step:
            if kill_during_save:
                torch.save = save_truncated
            else:
                threading.Timer(delay, send_sigkill).start()
        return original_run(*args)

    TrainingStep.run = run_and_schedule_sigkill
    fit(TrainConfig(**options))
