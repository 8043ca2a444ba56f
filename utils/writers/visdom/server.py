"""The `dashboard` command: a visdom server on the loopback interface, preloaded with past runs."""

import asyncio
import logging
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

from ....config import DashboardConfig
from ....options import InputError
from .access_token import generate_token, share_token
from .client import HOST, format_url
from .past_runs import find_past_runs, get_start_time, send_past_run
from .run_registry import list_registered_runs
from .scripts import prepare_static_directory

logger = logging.getLogger(__name__)

LOOPBACK_HOSTNAMES = ("localhost", HOST, "::1")
WAITING_PAGE = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="refresh" content="2">
<title>frcnn</title>
<p style="font: 16px system-ui">There is no run yet. This page opens the first one when it starts.</p>
"""


def _is_from_loopback_origin(request: Any) -> bool:
    """Return whether the Host and Origin headers of `request` name the loopback address of this server.

    visdom accepts all origins, and a browser sends its cookies to every port of a host. So any other page that is
    open in the user's browser could otherwise read the images.
    """
    origin = urlsplit(request.headers.get("Origin", f"//{request.host}"))
    return origin.netloc == request.host and origin.hostname in LOOPBACK_HOSTNAMES


def _find_newest_environment(envs: Sequence[str]) -> str:
    """Return the one of `envs` whose run started last; if none is registered, the last of them."""
    start_times = {env: get_start_time(directory) for env, directory in list_registered_runs().items()}
    return max(reversed(envs), key=lambda env: start_times.get(env, 0))


def _create_application(port: int, state_directory: str, token: str) -> Any:
    """Return visdom's Tornado application for `port`, which requires `token`, and stores state in `state_directory`."""
    from tornado.web import RequestHandler
    from visdom.server import app

    cookie_name = f"frcnn-dashboard-{port}"

    def is_valid_token(text: str) -> bool:
        return secrets.compare_digest(text.encode(), token.encode())

    class LoginHandler(RequestHandler):
        def get(self) -> None:
            """Move the token from the URL into a cookie."""
            self.set_cookie(cookie_name, token, httponly=True, samesite="Lax")
            self.redirect("/" + self.request.path.lstrip("/\\"))

    class NewestRunHandler(RequestHandler):
        def get(self) -> None:
            """Redirect to the newest run, where visdom would show its empty environment `main`."""
            if envs := list(application.state):
                self.redirect(f"/env/{quote(_find_newest_environment(envs))}")
            else:
                self.finish(WAITING_PAGE)

    class ForbiddenHandler(RequestHandler):
        def prepare(self) -> None:
            self.set_status(HTTPStatus.FORBIDDEN)
            self.finish("Open the address that the dashboard command printed, with its token.")

    class AuthenticatedApplication(app.Application):  # type: ignore[misc]
        def find_handler(self, request: Any, **kwargs: Any) -> Any:
            """Route `request` to visdom only if it has the token, as a cookie or in the Authorization header."""
            if not _is_from_loopback_origin(request):
                return self.get_handler_delegate(request, ForbiddenHandler)
            if is_valid_token(dict(parse_qsl(request.query)).get("token", "")):
                return self.get_handler_delegate(request, LoginHandler)
            cookie_token = request.cookies[cookie_name].value if cookie_name in request.cookies else ""
            header_token = request.headers.get("Authorization", "").removeprefix("Bearer ")
            if not (is_valid_token(cookie_token) or is_valid_token(header_token)):
                return self.get_handler_delegate(request, ForbiddenHandler)
            if (request.method, request.path) == ("GET", "/"):
                return self.get_handler_delegate(request, NewestRunHandler)
            return super().find_handler(request, **kwargs)

    # visdom's comparison page lists the default directory regardless of `env_path`.
    Path(app.DEFAULT_ENV_PATH).mkdir(exist_ok=True)
    static_directory = str(prepare_static_directory())
    app.tornado_settings["static_path"] = static_directory
    app.tornado_settings["template_path"] = static_directory
    application = AuthenticatedApplication(port=port, env_path=state_directory)
    del application.state["main"]
    return application


def _load_past_runs(config: DashboardConfig, token: str) -> None:
    """Send the past runs of `config` to the server. Log its URL, with `token`, as soon as the newest can be viewed."""
    runs = list(find_past_runs(config).items())
    for env, run_directory in runs[:1]:
        send_past_run(config.port, env, run_directory)
    logger.info(f"Open {format_url(config.port, None, token)} for the newest run. Ctrl-C stops the dashboard.")
    for env, run_directory in runs[1:]:
        send_past_run(config.port, env, run_directory)
    logger.info(f"The dashboard has {len(runs)} past run(s).")


async def _run_server(config: DashboardConfig, state_directory: str) -> None:
    """Listen on `config.port`, load the past runs, and serve requests until the task is canceled."""
    token = generate_token()
    application = _create_application(config.port, state_directory, token)
    try:
        application.listen(config.port, HOST)
    except OSError as error:
        raise InputError(f"--port={config.port}: {error.strerror}; pass another --port, also to `train`") from None
    with share_token(config.port, token):
        # The blocking requests need this event loop to respond.
        await asyncio.to_thread(_load_past_runs, config, token)
        await asyncio.Event().wait()


@contextmanager
def _suppress_default_log_output() -> Iterator[None]:
    """Prevent `logging` from writing to stderr by default. Explicitly configured handlers still receive records.

    visdom logs requests through the root logger, which installs a stderr handler if it has no handler.
    """
    handler = logging.NullHandler()
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)


def serve_dashboard(config: DashboardConfig) -> None:
    """Serve the dashboard on `config.port` until the process is interrupted."""
    if "runs" in config.get_explicit_options() and not Path(config.runs).expanduser().is_dir():
        raise InputError(f"--runs={config.runs}: no such directory")
    # The server's state is temporary because the run directories persist all metrics.
    with _suppress_default_log_output(), tempfile.TemporaryDirectory() as state_directory:
        asyncio.run(_run_server(config, state_directory))
