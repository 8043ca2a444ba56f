"""Console output: the log handler and text tables."""

import logging
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from tqdm import tqdm

from ..data.progress import is_main_rank

PACKAGE_LOGGER = logging.getLogger("frcnn")
COLUMN_SEPARATOR = "  "


class _ConsoleHandler(logging.Handler):
    """Prints above any progress bar, on rank 0 only."""

    def emit(self, record: logging.LogRecord) -> None:
        if not is_main_rank():
            return
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # Ctrl-C also terminates a `tee` that reads stdout, and SIGHUP means that the terminal is closed. The checkpoint
        # must still be saved afterwards.
        with suppress(OSError):
            tqdm.write(prefix + record.getMessage())
            sys.stdout.flush()


@contextmanager
def log_to_console(force: bool = False) -> Iterator[None]:
    """Print the `frcnn` logger's records to stdout within the context, which is also a decorator.

    Args:
        force: print even if the application has configured a handler. By default that configuration decides.
    """
    if PACKAGE_LOGGER.hasHandlers() and not force:
        yield
        return
    handler, previous_level = _ConsoleHandler(), PACKAGE_LOGGER.level
    PACKAGE_LOGGER.addHandler(handler)
    PACKAGE_LOGGER.setLevel(previous_level or logging.INFO)
    try:
        yield
    finally:
        PACKAGE_LOGGER.removeHandler(handler)
        PACKAGE_LOGGER.setLevel(previous_level)


def _get_display_width(text: str) -> int:
    """Return the terminal columns of `text`. East Asian characters take two."""
    return len(text) + sum(unicodedata.east_asian_width(character) in "WF" for character in text)


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Return `rows` as lines, with the first column aligned left and the others right."""
    name_width = max(_get_display_width(str(row[0])) for row in rows)
    cell_widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)][1:]
    lines = []
    for name, *cells in rows:
        padding = " " * (name_width - _get_display_width(str(name)))
        lines.append(COLUMN_SEPARATOR.join([f"{name}{padding}", *map(str.rjust, map(str, cells), cell_widths)]))
    return "\n".join(lines)
