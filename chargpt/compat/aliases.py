"""The import hook that serves the old paths in moved.py, so that no module has to mention them."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from chargpt.compat.moved import MODULES, NAMES

PREFIX = "chargpt."


class MovedModules:
    """Goes first in sys.meta_path, or a moved package's modules would be run a second time."""

    def find_spec(self, name: str, path: Any = None, *_: Any, **__: Any) -> ModuleSpec | None:
        if successor(name):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        spec = PathFinder.find_spec(name, path) if lost_names(name) else None
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _WithLostNames(name, spec.loader.path)
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.modules[placeholder.__name__] = import_module(successor(placeholder.__name__))


class _WithLostNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = retired_names(self.name)
        for name, home in lost_names(self.name).items():
            if "." in name:
                owner, method = name.split(".")
                setattr(getattr(module, owner), method, _LostMethod(*home))


class _LostMethod:
    """Its home is imported at its first use, so that today's programs never wait for that."""

    def __init__(self, home: str, name: str) -> None:
        self.home, self.name = home, name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return getattr(import_module(self.home), self.name).__get__(instance, owner)


def successor(module: str) -> str:
    """The module that has taken this one's place, or nothing."""
    if not module.startswith(PREFIX):
        return ""
    path = module.removeprefix(PREFIX)
    package, _, name = path.rpartition(".")
    if path in MODULES:
        return PREFIX + MODULES[path]
    return f"{PREFIX}{MODULES[package]}.{name}" if package in MODULES else ""


def lost_names(module: str) -> dict[str, tuple[str, str]]:
    """For each, its module and its name today."""
    return _lost_names().get(module, {})


@cache
def _lost_names() -> dict[str, dict[str, tuple[str, str]]]:
    lost: dict[str, dict[str, tuple[str, str]]] = {}
    for module, home, words in NAMES:
        for old, _, new in (word.partition("=") for word in words.split()):
            lost.setdefault(PREFIX + module, {})[old] = PREFIX + home, new or old
    return lost


def retired_names(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`. The root files, which may be imported past the hook, call this."""

    def look_up(name: str) -> Any:
        if name not in lost_names(module):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, new_name = lost_names(module)[name]
        return getattr(import_module(home), new_name)

    return look_up


def unnamed_loop(training: Any) -> None:
    """For a caller of an earlier release, which does not say what loop it will run."""
    import_module("chargpt.train").train(training)


__getattr__ = retired_names(__name__)  # this module is imported before its own hook is there
