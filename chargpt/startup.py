"""Before and while a script imports torch: whose code runs, a quiet Ctrl-C, and no collecting."""

import gc
import os
import signal
import sys
from importlib import import_module
from pathlib import Path

from chargpt.errors import UserError

_ROOT = Path(__file__).resolve().parent.parent


def use_code(folder: Path) -> None:
    """Make this folder's three files the ones that run, in place of chargpt's own."""
    names = ("model", "sample", "train")  # each may import those before it
    if not all((folder / f"{name}.py").is_file() for name in names):
        raise UserError(f"--code takes a folder with model.py, train.py and sample.py: {folder}")
    if "chargpt.model" in sys.modules:
        raise UserError("--code needs a process of its own. Run the command in a terminal.")
    sys.path.insert(0, str(folder.resolve()))
    was, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # not into a run's folder
    for name in names:
        sys.modules[f"chargpt.{name}"] = import_module(name)
    sys.dont_write_bytecode = was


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
