"""Holding Ctrl-C and its relatives back until the step is over and the run is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Gives a list that collects the numbers of the signals that arrive."""
    received: list[int] = []
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in SIGNALS:
            under_nohup = number.name == "SIGHUP" and signal.getsignal(number) is signal.SIG_IGN
            if not under_nohup:
                previous[number] = signal.signal(number, lambda got, _: received.append(got))
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
