"""The dashboard's credential. Other users of a machine can connect to its loopback ports, but not read this file."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .scripts import get_cache_directory


def _get_token_path(port: int) -> Path:
    return get_cache_directory() / f"dashboard-{port}.token"


def generate_token() -> str:
    return secrets.token_urlsafe()


@contextmanager
def share_token(port: int, token: str) -> Iterator[None]:
    """Let this user's processes read `token`, of the server on `port`, until the context exits."""
    path = _get_token_path(port)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # A killed server leaves its file.
    with open(path, "x", encoding="ascii", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(token)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def read_token(port: int) -> str | None:
    """Return the token of this user's dashboard on `port`, or None if there is none."""
    try:
        return _get_token_path(port).read_text("ascii")
    except FileNotFoundError:
        return None
