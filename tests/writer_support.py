"""Servers, training runs and records for the tests of the writers."""

import json
import re
import shutil
import threading
import time
import urllib.request
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from box_tables import BoxRow, evaluate_rows
from support import make_tiny_config, start_cli_process

from frcnn import TrainConfig, fit
from frcnn.config import LOSS_NAMES
from frcnn.utils.writers import snapshot
from frcnn.utils.writers.base import EvaluationRecord, RunInfo, StepRecord, Writer
from frcnn.utils.writers.history import MetricsHistory
from frcnn.utils.writers.jsonl import JSONLWriter
from frcnn.utils.writers.visdom import writer

LOSS_PANE_TITLES = {"rpn_loc_loss", "rpn_cls_loss", "roi_loc_loss", "roi_cls_loss", "total_loss"}
PLOT_PANE_TITLES = LOSS_PANE_TITLES | {"lr", "images_per_second", "test_map", "class_ap", "rpn_cm", "roi_cm"}
PANE_TITLES = PLOT_PANE_TITLES | {"gt_img", "pred_img", "labels", "log"}


def make_run_info(completed_steps=0, total_steps=4):
    """Return a run in the working directory."""
    return RunInfo(Path(), TrainConfig(plot_every=2), ("blue",), completed_steps, total_steps)


def make_step_record(step, skip_reason=None):
    """Return a record in which the four losses equal `step`."""
    losses = dict.fromkeys(LOSS_NAMES, float(step)) | {"total_loss": 4.0 * step}
    label_pairs = np.zeros((0, 2), np.int64)
    return StepRecord(step, 1, 0.001, losses, 2.0, skip_reason, label_pairs, label_pairs)


def make_evaluation_record(step, role="test", class_name="blue", gt_count=1, losses=None):
    """Return a record with an mAP of 1, or of None if `gt_count` is 0."""
    rows = [BoxRow(image_index, 0, (0, 0, 9, 9)) for image_index in range(gt_count)]
    return EvaluationRecord(step, 1, role, f"{role}2007", evaluate_rows(rows, rows, [class_name]).metrics, losses or {})


def write_metrics_file(step_records, evaluation_records=()):
    """Write a new metrics.jsonl in the working directory, and return its writer."""
    jsonl_writer = JSONLWriter()
    jsonl_writer.open(make_run_info())
    jsonl_writer.write_steps(list(step_records))
    for record in evaluation_records:
        jsonl_writer.write_evaluation(record)
    return jsonl_writer


def read_history(plot_every):
    return MetricsHistory(Path(), plot_every).update()


class MockVisdomServer:
    """Records all requests and the latest message of every pane, and responds with `status`."""

    def __init__(self, port=0, status=200):
        self.requests = requests = []
        self.panes = panes = {}

        class RequestHandler(BaseHTTPRequestHandler):
            def do_POST(self):
                message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                requests.append((self.path, message))
                if self.path == "/events":
                    panes[message["win"]] = message
                self.send_response(status)
                self.end_headers()

            def log_message(self, *arguments):
                pass

        self._server = HTTPServer(("127.0.0.1", port), RequestHandler)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class CallbackWriter(Writer):
    """Calls `callbacks[step]` after that step."""

    def __init__(self, callbacks):
        self._callbacks = callbacks

    def write_steps(self, records):
        for record in records:
            if record.step in self._callbacks:
                self._callbacks[record.step]()


def wait_until(condition, timeout_seconds=90):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} seconds"
        time.sleep(0.02)


def run_training(dataset_directory, run_directory, port, callbacks=None, **options):
    """Train for 12 steps with an unthrottled `VisdomWriter`. `callbacks` maps a step to a function to call after it."""
    options = {"env": "voc", "epoch": 2, "plot_every": 2, "use_drop": True} | options
    config = make_tiny_config(dataset_directory, run_directory, port=port, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "POLL_INTERVAL_SECONDS", 0.02)
        patch.setattr(writer, "THROTTLE_FACTOR", 0)
        patch.setattr(snapshot, "THROTTLE_FACTOR", 0)
        patch.setattr(snapshot, "MIN_LIVE_INTERVAL_SECONDS", 0)
        fit(config, writers=[CallbackWriter(callbacks or {})])


@contextmanager
def run_dashboard_process(port):
    """Start the `dashboard` command, and yield its process and printed URL once it has loaded the past runs."""
    process = start_cli_process("dashboard", port=port)
    try:
        output = ""
        while "past run(s)" not in output:
            line = process.stdout.readline()
            assert line, output
            output += line
        yield process, re.search(r"http://\S+", output)[0]
    finally:
        process.kill()
        process.communicate()


def open_without_proxy(request):
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)


@contextmanager
def open_browser_page(width, height):
    """Yield a page of Chromium with empty storage, in a window of `width` by `height` pixels."""
    from playwright.sync_api import sync_playwright

    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)) as browser,
    ):
        yield browser.new_page(viewport={"width": width, "height": height})
