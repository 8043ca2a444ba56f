"""The runs that the dashboard loads when it starts."""

import logging
from pathlib import Path

from ....config import DashboardConfig
from ...training.run_directory import read_run_options
from ..history import MetricsHistory
from .client import send_panes
from .panes import make_run_panes
from .run_registry import list_registered_runs, register_run

logger = logging.getLogger(__name__)

CONFIG_PATTERNS = ("config.json", "*/config.json", "*/*/config.json", "*/*/*/config.json")


def get_start_time(run_directory: Path) -> int:
    """Return the time at which the run in `run_directory` started or last resumed."""
    return (run_directory / "config.json").stat().st_mtime_ns


def find_past_runs(config: DashboardConfig) -> dict[str, Path]:
    """Return run directories by environment, newest first: those in `config.runs`, and by default all registered."""
    runs_directory = Path(config.runs).expanduser()
    registered_runs = list_registered_runs()
    envs_by_directory = {directory: env for env, directory in registered_runs.items()}
    runs = {} if "runs" in config.get_explicit_options() else registered_runs
    for config_path in sorted(path for pattern in CONFIG_PATTERNS for path in runs_directory.glob(pattern)):
        directory = config_path.parent.resolve()
        if read_run_options(directory):
            runs[envs_by_directory.get(directory) or register_run(directory, None)] = directory
        else:
            logger.warning(f"Skipping {config_path.parent}: its config.json is not a run's")
    return dict(sorted(runs.items(), key=lambda run: get_start_time(run[1]), reverse=True))


def send_past_run(port: int, env: str, run_directory: Path) -> None:
    """Send the panes of the run in `run_directory` to the environment `env` of the server on `port`."""
    try:
        run_options = read_run_options(run_directory)
        history = MetricsHistory(run_directory, run_options["plot_every"]).update()
        send_panes(port, env, make_run_panes(run_directory, history, run_options["classes"]))
    except (OSError, ValueError, KeyError, TypeError) as error:
        logger.warning(f"Skipping {run_directory}: incomplete or invalid run directory ({error!r})")
