import logging
import shutil
import urllib.error
import urllib.request

import psutil
import pytest
from support import find_free_port, get_cli_error, make_voc_dataset, run_cli, start_cli_process, write_files
from writer_support import (
    PANE_TITLES,
    open_browser_page,
    open_without_proxy,
    run_dashboard_process,
    run_training,
    wait_until,
)

from frcnn.utils.writers.visdom import server
from frcnn.utils.writers.visdom.access_token import read_token

# Returns, by pane title, the number of rendered points, bars, heatmaps, images and texts.
COUNT_RENDERED_ELEMENTS_SCRIPT = """() => Object.fromEntries([...document.querySelectorAll('.window')].map(pane => [
    pane.querySelector('.bar').innerText.match(/[a-z_]{2,}/)[0],
    pane.querySelectorAll('.scatterlayer .point, .barlayer .point, .heatmaplayer image').length
    + [...pane.querySelectorAll('img')].filter(image => image.naturalWidth).length
    + [...pane.querySelectorAll('pre')].filter(text => text.innerText).length]))"""


def count_rendered_elements(page):
    """Return the element count of every nonempty pane of `page`, by title."""
    return {title: count for title, count in page.evaluate(COUNT_RENDERED_ELEMENTS_SCRIPT).items() if count}


def record_unexpected_events(page, server_url):
    """Return a list that receives the dialogs, script errors and external requests of `page`."""
    events = []

    def record_external_request(request):
        if not request.url.startswith(("data:", "blob:", server_url)):
            events.append(request.url)

    page.on("dialog", lambda dialog: events.append(dialog.message))
    page.on("pageerror", lambda error: events.append(error))
    page.on("request", record_external_request)
    return events


def test_dashboard_prints_its_url_and_suppresses_visdom_logs(monkeypatch, capsys):
    async def run_mock_server(config, state_directory):
        logging.warning("visdom request")
        server._load_past_runs(config, "abc")

    monkeypatch.setattr(server, "_run_server", run_mock_server)
    write_files("runs", {"invalid/config.json": "{}"})
    with monkeypatch.context() as patch:
        patch.setattr(logging.getLogger(), "handlers", [])  # Remove pytest's handlers.
        run_cli("dashboard", port=1234)
        assert logging.getLogger().handlers == []
    output = capsys.readouterr()
    assert "Open http://127.0.0.1:1234/?token=abc for the newest run" in output.out
    assert "0 past run(s)" in output.out
    assert "invalid: its config.json is not a run's" in output.out
    assert output.err == ""


def test_missing_runs_directory_is_an_error():
    assert "--runs=missing: no such directory" in get_cli_error("dashboard", runs="missing")


@pytest.mark.slow
def test_server_is_loopback_only_and_browser_renders_every_pane(run_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # An empty cache forces the scripts' download.
    port = find_free_port()
    server_url = f"http://127.0.0.1:{port}"
    class_names = ("<img src=x onerror=alert(1)>", "$x$")
    shutil.copytree(run_directory, "runs/earlier")
    with run_dashboard_process(port) as (server_process, printed_url), open_browser_page(1366, 768) as page:
        connections = psutil.Process(server_process.pid).net_connections()
        assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {"127.0.0.1"}
        second_server_output, _ = start_cli_process("dashboard", port=port).communicate(timeout=60)
        assert "in use" in second_server_output
        token = read_token(port)
        assert (tmp_path / f"cache/frcnn/dashboard-{port}.token").stat().st_mode & 0o777 == 0o600
        credential = {"Authorization": f"Bearer {token}"}
        assert open_without_proxy(urllib.request.Request(f"{server_url}/", headers=credential)).status == 200
        for path, headers in [
            *((path, {}) for path in ("/", "/?token=wrong", "/env/voc", "/socket", "/win_data")),
            ("/", {"Cookie": f"frcnn-dashboard-{port}=wrong"}),
            *(("/", credential | {"Origin": origin}) for origin in ("http://elsewhere.test", "http://127.0.0.1:1")),
        ]:
            with pytest.raises(urllib.error.HTTPError, match="403"):
                open_without_proxy(urllib.request.Request(server_url + path, headers=headers))
        run_training(make_voc_dataset("dataset", names=class_names), "run", port)

        unexpected_events = record_unexpected_events(page, server_url)
        page.goto(printed_url)
        assert page.url == f"{server_url}/env/voc"
        wait_until(lambda: count_rendered_elements(page).keys() == PANE_TITLES, timeout_seconds=30)
        assert count_rendered_elements(page)["total_loss"] == 6
        gt_box, pred_box = (page.locator(".window img").nth(index).bounding_box() for index in range(2))
        assert gt_box["y"] == pred_box["y"]
        assert pred_box["x"] + pred_box["width"] < 1366 and pred_box["y"] + pred_box["height"] < 768
        tick_labels = page.locator(".xtick text").all_text_contents()
        for class_name in class_names:
            assert class_name in tick_labels
            assert class_name in page.locator("pre").last.inner_text()

        page.goto(f"{server_url}/compare/earlier+voc")
        wait_until(lambda: count_rendered_elements(page).get("total_loss") == 6 + 4, timeout_seconds=30)
        assert unexpected_events == []


@pytest.mark.slow
def test_open_page_shows_the_first_run_and_runs_are_compared_after_a_restart(dataset_directory, tmp_path_factory):
    port = find_free_port()
    server_url = f"http://127.0.0.1:{port}"
    with run_dashboard_process(port) as (_, printed_url), open_browser_page(1366, 768) as page:
        page.goto(printed_url)
        assert "There is no run yet" in page.content()
        run_training(dataset_directory, None, port, env="aug+flip_1")
        page.wait_for_url(f"{server_url}/env/aug-flip-1")
    # The dashboard is not running, and the directory is outside runs/.
    run_training(dataset_directory, tmp_path_factory.mktemp("elsewhere"), port, env="aug+flip_1", seed=1)

    with run_dashboard_process(port) as (_, printed_url), open_browser_page(1366, 768) as page:
        unexpected_events = record_unexpected_events(page, server_url)
        page.goto(printed_url)
        assert page.url == f"{server_url}/env/aug-flip-1-2"
        wait_until(lambda: count_rendered_elements(page).keys() == PANE_TITLES, timeout_seconds=30)
        assert page.get_by_text("at step 12: ").count() == 2

        page.locator(".rc-tree-select").click()
        options = page.locator(".rc-tree-select-tree-title")
        wait_until(lambda: options.all_inner_texts() == ["aug-flip-1", "aug-flip-1-2"], timeout_seconds=10)
        options.first.click()
        wait_until(lambda: count_rendered_elements(page).get("total_loss") == 2 * 6, timeout_seconds=30)
        wait_until(lambda: count_rendered_elements(page).get("class_ap") == 2 * 2, timeout_seconds=30)
        bar_colors = page.locator(".barlayer .point path").evaluate_all("bars => bars.map(bar => bar.style.fill)")
        assert bar_colors[0] == bar_colors[1] != bar_colors[2] == bar_colors[3]
        plot = page.locator(".window", has_text="total_loss")
        legend_box, axes_box = plot.locator(".legend").bounding_box(), plot.locator(".nsewdrag").bounding_box()
        assert legend_box["y"] + legend_box["height"] <= axes_box["y"] + 1
        assert unexpected_events == []
