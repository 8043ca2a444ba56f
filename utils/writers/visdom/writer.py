"""The live dashboard. A background thread does all network I/O, so that no server can block or fail the training."""

import logging
import sys
import threading
import time
from contextlib import suppress

from ..base import RunInfo, StepRecord, Writer
from ..history import MetricsHistory
from ..snapshot import SNAPSHOT_FILE_NAME
from .access_token import read_token
from .client import HOST, check_server, format_url, send_panes
from .panes import make_run_panes
from .run_registry import register_run

logger = logging.getLogger(__name__)

THROTTLE_FACTOR = 100  # Wait this many times the CPU time of each upload, to keep its overhead at 1%.
MAX_THROTTLE_SECONDS = 10
POLL_INTERVAL_SECONDS = 1.0
CLOSE_TIMEOUT_SECONDS = 5.0


class VisdomWriter(Writer):
    """Sends what the run directory has, so that a server that starts late receives the whole history.

    Attributes:
        is_connected: whether the last request succeeded.
    """

    is_connected = False

    def open(self, run: RunInfo) -> None:
        self._run = run
        self._env = register_run(run.directory, run.config.env if run.config.out else None)
        self._history = MetricsHistory(run.directory, run.config.plot_every)
        self._plotted_step = 0  # The training thread writes this, and the background thread reads it.
        with suppress(OSError):
            check_server(run.config.port)
            self.is_connected = True
        self._has_warned = False
        self._close_event = threading.Event()
        self._thread = threading.Thread(target=self._run_send_loop, daemon=True)
        self._thread.start()

    def write_steps(self, records: list[StepRecord]) -> None:
        self._plotted_step = records[-1].step // self._run.config.plot_every * self._run.config.plot_every

    def close(self) -> None:
        """Send the final state, waiting at most `CLOSE_TIMEOUT_SECONDS` for the server."""
        self._close_event.set()
        self._thread.join(CLOSE_TIMEOUT_SECONDS)

    def _get_state(self) -> tuple[object, ...]:
        """Return a value that changes whenever the panes do, or the server restarts with a new token."""
        snapshot_path = self._run.directory / SNAPSHOT_FILE_NAME
        snapshot_time = snapshot_path.stat().st_mtime_ns if snapshot_path.exists() else None
        evaluation_count = len(self._history.update().evaluations)
        return self._plotted_step, snapshot_time, evaluation_count, read_token(self._run.config.port)

    def _run_send_loop(self) -> None:
        port = self._run.config.port
        sent_state = None
        delay_seconds = 0.0
        is_closing = False
        while not is_closing:
            is_closing = self._close_event.wait(delay_seconds)
            start_cpu_time = time.thread_time()
            try:
                check_server(port)
                self.is_connected = True
                state = self._get_state()
                if state != sent_state or is_closing:
                    panes = make_run_panes(self._run.directory, self._history, self._run.class_names)
                    send_panes(port, self._env, panes, clear=sent_state is None)
                    if sent_state is None:
                        self._log_url()
                    sent_state = state
            except (OSError, ImportError) as error:
                self.is_connected = False
                sent_state = None
                self._warn_once(error)
            throttle_seconds = THROTTLE_FACTOR * (time.thread_time() - start_cpu_time)
            delay_seconds = min(throttle_seconds, MAX_THROTTLE_SECONDS) + POLL_INTERVAL_SECONDS

    def _log_url(self) -> None:
        """Log the run's address. It has the token only on a terminal, since other users may read a log file."""
        port = self._run.config.port
        token = read_token(port)
        if token and not sys.stdout.isatty():
            logger.info(f"Dashboard: {format_url(port, self._env)} (first open the address that `dashboard` printed)")
        else:
            logger.info(f"Dashboard: {format_url(port, self._env, token)}")

    def _warn_once(self, error: Exception) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        cause = "the `dashboard` command starts one" if isinstance(error, ConnectionError) else error
        address = f"{HOST}:{self._run.config.port}"
        logger.info(f"No dashboard at {address} ({cause}). Training continues, and reconnects later.")
