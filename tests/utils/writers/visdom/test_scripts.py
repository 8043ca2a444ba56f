import socket
from unittest.mock import Mock

import pytest
from support import write_files

from frcnn import InputError
from frcnn.utils.writers.visdom import scripts


def test_failed_download_is_retried_and_successful_download_is_cached(tmp_path, monkeypatch):
    mock_download = Mock(side_effect=[OSError("offline"), None])
    monkeypatch.setattr(scripts, "_download_scripts", mock_download)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(InputError, match=r"cannot download.*offline"):
        scripts.prepare_static_directory()
    static_directory = scripts.prepare_static_directory()
    assert (static_directory / "index.html").is_file()
    assert scripts.prepare_static_directory() == static_directory
    assert mock_download.call_count == 2


def test_unresponsive_cdn_times_out(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(scripts.shutil, "which", lambda name: None)
    monkeypatch.setattr(scripts, "CDN_TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setattr(scripts, "CDN_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(InputError, match=r"cannot download.*timed out"):
            scripts.prepare_static_directory()


def test_cdn_supplies_every_file_without_npm(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(scripts.shutil, "which", lambda name: None)
    files = {f"{package}/{path}": package for package, paths in scripts.NPM_PACKAGES.items() for path in paths}
    monkeypatch.setattr(scripts, "CDN_URL", write_files(tmp_path / "cdn", files).as_uri())
    static_directory = scripts.prepare_static_directory()
    assert (static_directory / "js/plotly-plotly.min.js").read_text().startswith("plotly.js")
