import os
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support import write_files
from writer_support import MockVisdomServer, run_training

from frcnn.utils.writers.visdom import client
from frcnn.utils.writers.visdom.client import check_server, send_panes


def test_check_server_follows_the_server_state():
    with closing(MockVisdomServer()) as server:
        check_server(server.port)
    with pytest.raises(ConnectionRefusedError):
        check_server(server.port)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the socket tables")
def test_another_users_server_receives_nothing(dataset_directory, disable_curves, monkeypatch, caplog):
    with closing(MockVisdomServer()) as server:
        assert client._find_listening_user_ids(server.port) == {os.getuid()}
        row = f"0: 0100007F:{server.port:04X} 00000000:0000 0A 0:0 00:0 0 {os.getuid() + 1} 0 1"
        write_files(".", {"tcp": f"header\n{row}\n"})
        monkeypatch.setattr(client, "SOCKET_TABLE_PATHS", [Path("tcp")])
        run_training(dataset_directory, "run", server.port, epoch=1)
    assert server.requests == []
    assert "another user's server has that port" in caplog.text


def test_clear_creates_the_environment_before_closing_its_panes():
    with closing(MockVisdomServer()) as server:
        send_panes(server.port, "voc", [{"win": "a"}, {"win": "b"}], clear=True)
    expected = [("/events", "a"), ("/close", None), ("/events", "a"), ("/events", "b")]
    assert server.requests == [(path, {"win": title, "eid": "voc"}) for path, title in expected]


def test_error_status_raises_os_error():
    with closing(MockVisdomServer(status=500)) as server, pytest.raises(OSError, match="HTTP status 500"):
        send_panes(server.port, "voc", [{"win": "a"}])
