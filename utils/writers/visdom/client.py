"""An HTTP client for a visdom server on the loopback interface.

visdom's own client has no timeout, prints tracebacks and uses the proxy settings, so this module posts the messages.
"""

import json
import os
import socket
from collections.abc import Iterable
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote

from .access_token import read_token

HOST = "127.0.0.1"
PROBE_TIMEOUT_SECONDS = 1
REQUEST_TIMEOUT_SECONDS = 5
SOCKET_TABLE_PATHS = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
LISTEN_STATE = "0A"
ROOT_USER_ID = 0  # It can read the images anyway, and owns the ports that Docker publishes.

type Pane = dict[str, Any]  # the JSON message that creates or replaces one visdom window


def _find_listening_user_ids(port: int) -> set[int]:
    """Return the owners of the sockets that listen on `port`. Only Linux has the tables; elsewhere it is empty."""
    user_ids = set()
    for table_path in filter(Path.exists, SOCKET_TABLE_PATHS):
        for line in table_path.read_text("ascii").splitlines()[1:]:
            _, local_address, _, state, _, _, _, user_id, *_ = line.split()
            if state == LISTEN_STATE and local_address.endswith(f":{port:04X}"):
                user_ids.add(int(user_id))
    return user_ids


def check_server(port: int) -> None:
    """Raise `OSError` unless a server accepts TCP connections on `port`, and may receive this user's images."""
    socket.create_connection((HOST, port), timeout=PROBE_TIMEOUT_SECONDS).close()
    if any(user_id not in (ROOT_USER_ID, os.getuid()) for user_id in _find_listening_user_ids(port)):
        raise PermissionError("another user's server has that port; pass another --port to `dashboard` and `train`")


def format_url(port: int, env: str | None, token: str | None = None) -> str:
    """Return the address of the environment `env`, or of the newest run, on `port`. It includes any `token`."""
    path = f"env/{quote(env)}" if env else ""
    query = f"?token={token}" if token else ""
    return f"http://{HOST}:{port}/{path}{query}"


def _post_json(connection: HTTPConnection, path: str, message: dict[str, Any]) -> None:
    """Post `message` to `path` on `connection`, and raise `OSError` unless the response has status 200."""
    token = read_token(connection.port)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        connection.request("POST", path, json.dumps(message).encode(), headers)
        response = connection.getresponse()
        response.read()
    except HTTPException as error:
        raise OSError(f"POST {path}: invalid HTTP response: {error!r}") from None
    if response.status != HTTPStatus.OK:
        raise OSError(f"POST {path}: HTTP status {response.status}, expected 200")


def send_panes(port: int, env: str, panes: Iterable[Pane], clear: bool = False) -> None:
    """Send `panes` to the server. Any network or HTTP failure raises `OSError`.

    Args:
        port: the server's port.
        env: the name of the visdom environment.
        panes: at least one pane. A pane replaces the existing one of the same title.
        clear: close all existing panes of `env` first.
    """
    requests = [("/events", pane) for pane in panes]
    if clear:  # visdom cannot clear an environment that does not exist, so the first request creates it.
        requests = [requests[0], ("/close", {"win": None}), *requests]
    with closing(HTTPConnection(HOST, port, timeout=REQUEST_TIMEOUT_SECONDS)) as connection:
        for path, message in requests:
            _post_json(connection, path, message | {"eid": env})
