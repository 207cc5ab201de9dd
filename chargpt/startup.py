"""How the three files start: as modules of the package, and as scripts with a quiet Ctrl-C."""

import gc
import os
import signal
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

_ROOT = Path(__file__).resolve().parent.parent


class OneModel(MetaPathFinder, Loader):
    """In a checkout, `import model` and `import chargpt.model` must give the same classes."""

    OTHER_NAME: ClassVar = {"model": "chargpt.model", "chargpt.model": "model"}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loaded = getattr(sys.modules.get(self.OTHER_NAME.get(name, "")), "__file__", None)
        spec = PathFinder.find_spec(name, path) if loaded else None
        same = loaded and spec and spec.origin and os.path.samefile(spec.origin, loaded)
        return ModuleSpec(name, self) if same else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = sys.modules[self.OTHER_NAME[module.__name__]]


def run_script(name: str, script: dict[str, Any]) -> None:
    """The script that is running becomes chargpt.NAME, so that a copy of it runs its own loop."""
    module = sys.modules[f"chargpt.{name}"] = ModuleType(f"chargpt.{name}")
    vars(module).update(script)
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
