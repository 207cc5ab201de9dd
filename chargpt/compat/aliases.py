"""The train.py and sample.py that runs of format 3 have kept import this, as `--code` runs them."""

from collections.abc import Callable
from typing import NoReturn


def retired_names(module: str) -> Callable[[str], NoReturn]:
    def look_up(name: str) -> NoReturn:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return look_up
