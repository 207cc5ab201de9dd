"""A process that answers the lab's questions with the code as it is now.

People edit model.py while the lab is open, and Python keeps what it has imported. So all that
depends on that code is asked of a second process, which is replaced after each edit.
"""

import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from typing import Any

from tqdm import tqdm

from chargpt.errors import ChargptError, RunError

DIED = "The lab's helper process has ended. Memory may have run out. Try again."


class Worker:
    def __init__(self, code_version: Callable[[], str]) -> None:
        self._code_version, self._lock = code_version, threading.Lock()
        self._version, self._pool = code_version(), _new_pool()

    def ask(self, question: str, *arguments: Any) -> Any:
        """The answer of that function of questions.py."""
        while True:
            pool = self._current_pool()
            try:
                return pool.submit(_answer, question, arguments).result()
            except RuntimeError:  # the pool is broken, or has been shut down
                with self._lock:
                    if pool is self._pool:  # and not for an edit, after which we ask again
                        self._version = ""
                        raise RunError(DIED) from None

    def close(self) -> None:
        for process in multiprocessing.active_children():
            process.terminate()  # it may be in a long answer, or in an edit's endless loop
        self._pool.shutdown()

    def _current_pool(self) -> ProcessPoolExecutor:
        with self._lock:
            if (version := self._code_version()) != self._version:
                self.close()
                self._version, self._pool = version, _new_pool()
            return self._pool


def _new_pool() -> ProcessPoolExecutor:
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _begin)
    pool.submit(_answer, "presets", ())  # so that it has imported torch before the page asks
    return pool


def _begin() -> None:
    def end_with_the_lab() -> None:
        if lab := multiprocessing.parent_process():
            lab.join()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which `terminate` would leak
    threading.Thread(target=end_with_the_lab, daemon=True).start()


def _answer(question: str, arguments: tuple[Any, ...]) -> Any:
    try:
        return getattr(import_module("chargpt.lab.questions"), question)(*arguments)
    except ChargptError:
        raise
    except Exception as error:  # most likely in an edit, so its author needs to see where
        where = "".join(traceback.format_exception(error, limit=-1, chain=False)[1:])
        raise RunError(f"The code raised an error:\n{where}".rstrip()) from None
