"""Defers SIGINT, SIGTERM and SIGHUP, so that a run can save before it stops."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def capture_stop_signals() -> Iterator[list[int]]:
    """Yield a list to which the numbers of received signals are appended. A second SIGINT interrupts immediately."""
    received_signals: list[int] = []

    def record_signal(signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received_signals:
            raise KeyboardInterrupt
        received_signals.append(signal_number)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
        signal_numbers = [signal.SIGINT, signal.SIGTERM]
        if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # `nohup` ignores it.
            signal_numbers.append(signal.SIGHUP)
        for signal_number in signal_numbers:
            previous_handlers[signal_number] = signal.signal(signal_number, record_signal)
    try:
        yield received_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
