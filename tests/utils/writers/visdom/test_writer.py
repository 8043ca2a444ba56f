import json
import socket
import sys
import urllib.request
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import pytest
from support import assert_same_weights, find_free_port
from writer_support import (
    PANE_TITLES,
    MockVisdomServer,
    open_without_proxy,
    run_dashboard_process,
    run_training,
    wait_until,
)

from frcnn import TrainConfig, fit
from frcnn.utils.writers.visdom import client
from frcnn.utils.writers.visdom.access_token import read_token, share_token

PLOTTED_STEPS = [2, 4, 6, 8, 10, 12]


@pytest.fixture
def baseline_run_directory(dataset_directory, caplog):
    """Return the directory of a run without a server."""
    run_training(dataset_directory, "baseline", find_free_port())
    assert caplog.text.count("No dashboard") == 1
    return "baseline"


def test_late_server_receives_the_history_and_weights_are_unchanged(dataset_directory, baseline_run_directory):
    port = find_free_port()
    servers = []
    with ExitStack() as stack:

        def start_server():
            servers.append(stack.enter_context(closing(MockVisdomServer(port))))
            wait_until(lambda: "log" in servers[0].panes)

        run_training(dataset_directory, "run", port, {7: start_server})
    panes = servers[0].panes
    assert panes.keys() == PANE_TITLES
    assert {pane["eid"] for pane in panes.values()} == {"voc-2"}  # The baseline run has the name voc.
    assert panes["total_loss"]["data"][0]["x"] == PLOTTED_STEPS
    assert panes["test_map"]["data"][0]["x"] == [6, 12]
    assert np.sum(panes["roi_cm"]["data"][0]["text"]) == 12 * 16  # steps * RoIs per step
    assert_same_weights(baseline_run_directory, "run")


def test_server_shutdown_logs_one_message(dataset_directory, baseline_run_directory, caplog):
    server = MockVisdomServer()
    callbacks = {3: lambda: wait_until(lambda: "roi_cm" in server.panes), 5: server.close}
    run_training(dataset_directory, "run", server.port, callbacks)
    assert caplog.text.count("No dashboard") == 1
    assert "Traceback" not in caplog.text
    assert_same_weights(baseline_run_directory, "run")


def test_unresponsive_server_does_not_block_training(dataset_directory, baseline_run_directory, monkeypatch, caplog):
    monkeypatch.setattr(client, "REQUEST_TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        run_training(dataset_directory, "run", unresponsive_server.getsockname()[1])
    assert caplog.text.count("No dashboard") == 1
    assert_same_weights(baseline_run_directory, "run")


@pytest.mark.slow
def test_restarted_visdom_server_receives_the_history(dataset_directory, baseline_run_directory):
    port = find_free_port()
    with ExitStack() as stack:
        first_server, _ = stack.enter_context(run_dashboard_process(port))

        def kill_server():
            first_server.kill()
            first_server.wait()

        def restart_server():
            stack.enter_context(run_dashboard_process(port))

        run_training(dataset_directory, "run", port, {3: kill_server, 7: restart_server})
        request = urllib.request.Request(f"http://127.0.0.1:{port}/win_data", b'{"eid": "voc-2", "win": "lr"}')
        request.add_header("Authorization", f"Bearer {read_token(port)}")
        pane = json.load(open_without_proxy(request))
    assert pane["content"]["data"][0]["x"] == PLOTTED_STEPS
    assert_same_weights(baseline_run_directory, "run")


@pytest.mark.slow
def test_a_run_with_cached_features_sends_every_pane(dataset_directory, shrink_dinov2, monkeypatch):
    monkeypatch.setattr("frcnn.utils.writers.visdom.writer.THROTTLE_FACTOR", 0)
    options = {"recipe": "fast", "pretrained_path": "random", "min_size": 64, "feature_cache_dir": "cache"}
    with closing(MockVisdomServer()) as server:
        fit(TrainConfig(**options, voc_data_dir=dataset_directory, max_steps=4, plot_every=2, port=server.port))
    assert server.panes.keys() == PANE_TITLES


def test_images_follow_the_training_and_the_address_is_logged(dataset_directory, disable_curves, caplog):
    with closing(MockVisdomServer()) as server:

        def wait_for_image(step):
            pane = {"data": [{"content": {"caption": ""}}]}
            wait_until(lambda: f"step {step}:" in server.panes.get("pred_img", pane)["data"][0]["content"]["caption"])

        callbacks = {step + 1: partial(wait_for_image, step) for step in (2, 4, 6)}
        run_training(dataset_directory, None, server.port, callbacks, env="my_run", max_steps=9)
    assert "at step 9: " in server.panes["gt_img"]["data"][0]["content"]["caption"]
    assert caplog.text.count(f"Dashboard: http://127.0.0.1:{server.port}/env/my-run\n") == 1


@pytest.mark.parametrize("is_terminal", [False, True])
def test_token_is_logged_only_to_a_terminal(dataset_directory, disable_curves, is_terminal, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    with closing(MockVisdomServer()) as server, share_token(server.port, "secret"):
        run_training(dataset_directory, "run", server.port, max_steps=1, test_num=0)
    assert "/env/voc" in caplog.text
    assert ("/env/voc?token=secret" in caplog.text) == ("secret" in caplog.text) == is_terminal
