"""Holding Ctrl-C and its relatives back until the step is over and the run is saved."""

import ctypes
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
    if hasattr(signal, name)
]
CONSOLE_CLOSING = (2,)  # Windows' event for a closed window; a log-off's reaches only services
HANG_UP = 1  # the signal that a closed terminal is elsewhere


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Gives a list that collects the numbers of the signals that arrive."""
    received: list[int] = []
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if number.name != "SIGHUP" or signal.getsignal(number) is not signal.SIG_IGN:
                    previous = signal.signal(number, lambda got, _: received.append(got))
                    undo.callback(signal.signal, number, previous or signal.SIG_DFL)
        undo.enter_context(_deferred_closing(received))
        yield received


@contextmanager
def _deferred_closing(received: list[int]) -> Iterator[None]:
    """Windows ends the process when its console handler returns, or after five seconds."""
    if sys.platform == "win32":
        saved = threading.Event()

        def wait_for_the_save(event: int) -> bool:
            if event in CONSOLE_CLOSING:
                received.append(HANG_UP)
                saved.wait()
            return event in CONSOLE_CLOSING  # Ctrl-C goes on to Python's own handler

        handler = ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)(wait_for_the_save)
        ctypes.windll.kernel32.SetConsoleCtrlHandler(handler, True)
        try:
            yield
        finally:
            saved.set()
            ctypes.windll.kernel32.SetConsoleCtrlHandler(handler, False)
    else:
        yield
