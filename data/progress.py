"""Progress bars. Under torchrun, only rank 0 shows them."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

TERMINAL_REFRESH_SECONDS = 0.2
LOG_FILE_REFRESH_SECONDS = 10


def is_main_rank() -> bool:
    """Return whether this process is torchrun's rank 0, or was not started by torchrun."""
    return os.environ.get("RANK", "0") == "0"


def make_progress_bar(
    items: Iterable[Any], description: str, total: int | None, unit: str = "img", initial: int = 0
) -> "tqdm[Any]":
    """Wrap `items` in a progress bar that appears after one second, and refreshes rarely if stderr is a file."""
    return tqdm(
        items,
        desc=description,
        total=total,
        unit=unit,
        initial=initial,
        leave=False,
        delay=1,
        mininterval=TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else LOG_FILE_REFRESH_SECONDS,
        maxinterval=60,
        disable=not is_main_rank(),
    )
