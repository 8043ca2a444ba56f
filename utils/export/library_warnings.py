"""Suppresses the warnings of the ONNX exporter and quantizer, which concern only their internals."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

LIBRARY_LOGGER_NAMES = ("torch.onnx", "onnxscript", "onnx_ir")


def _should_log(record: logging.LogRecord) -> bool:
    """Return whether `record` is an error, or comes from outside onnxruntime."""
    return record.levelno >= logging.ERROR or "onnxruntime" not in Path(record.pathname).parts


@contextmanager
def suppress_library_warnings() -> Iterator[None]:
    """Suppress the exporter's and quantizer's warnings, and restore the logging and warnings state on exit."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        for name in LIBRARY_LOGGER_NAMES:
            library_logger = logging.getLogger(name)
            stack.callback(library_logger.setLevel, library_logger.level)
            library_logger.setLevel(logging.ERROR)

        # The quantizer calls `logging.info`, which adds a permanent handler to the root logger if that has none.
        root_logger = logging.getLogger()
        null_handler = logging.NullHandler()
        root_logger.addHandler(null_handler)
        stack.callback(root_logger.removeHandler, null_handler)
        root_logger.addFilter(_should_log)
        stack.callback(root_logger.removeFilter, _should_log)
        yield
