"""How train.py and sample.py start: a quiet Ctrl-C while torch loads, and then their command."""

import gc
import os
import signal
import sys
from importlib import import_module
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent


def run_script(name: str) -> None:
    """The file that is running becomes chargpt.NAME, so that a copy of it runs its own loop."""
    sys.modules[f"chargpt.{name}"] = sys.modules["__main__"]
    import_module("chargpt.cli").launch(import_module(f"chargpt.commands.{name}").main)


def guard_scripts() -> None:
    """Does nothing unless the program that is starting is train.py or sample.py."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    ours = script and Path(script).resolve() in (_ROOT / "train.py", _ROOT / "sample.py")
    if ours:
        gc.disable()  # the imports make many objects that stay, and each collection scans them all
    if ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _leave)


def drop_guard() -> None:
    gc.enable()
    if signal.getsignal(signal.SIGINT) is _leave:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _leave(*_: object) -> None:
    os.write(2, b"Interrupted.\n")
    os._exit(130)  # an exception could come out of torch's import as anything
