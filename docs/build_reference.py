"""Write docs/reference.md from the declarations of the commands, settings, presets and limits."""

import argparse
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import fields
from importlib import import_module
from pathlib import Path

PAGE = Path(__file__).resolve().with_name("reference.md")
OPENING = """\
# Reference

<!-- Written by docs/build_reference.py. Change the declarations, and run that. -->

[Commands](#commands) · [Settings](#settings) · [Presets](#presets) · [Limits](#limits)

## Commands

In this folder, type `python -m chargpt` and then the command. Once the package is installed, \
`chargpt` alone is enough. `train.py` and `sample.py` are the first two commands.

The exit status is 0 when a command is done, 2 when its input is at fault, and 1 when the work \
failed. After Ctrl-C it is 130.
"""
SETTINGS = """\
## Settings

Each setting is a key of a config file, a keyword of `chargpt.fit`, and a flag: `n_layer` is \
`--n-layer`. A default counts only if neither a flag nor the config gives a value.
"""
PRESETS = """\
## Presets

Pass a name as `--config`. Each is a file in `configs/`, and takes `--data`.
"""
LIMITS = """\
## Limits

Running text is limited only by the disk. Input past one of these limits is refused at once.
"""


def table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [headings, ("---",) * len(headings), *rows]
    cells = ((cell.replace("|", r"\|") for cell in line) for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def commands() -> Iterator[str]:
    from chargpt.__main__ import COMMANDS
    from chargpt.settings import FIELDS

    for name, (module_name, _) in COMMANDS.items():
        module = import_module(f"chargpt.commands.{module_name}")
        parser = module.make_parser()
        actions = [action for action in parser._actions if action.dest != "help"]
        about = inspect.getdoc(module)
        if FIELDS.keys() <= {action.dest for action in actions}:
            about = f"{about} It also takes `--config` and [every setting](#settings)."
            actions = [action for action in actions if action.dest not in ("config", *FIELDS)]
        yield f"### {name}\n\n{about}\n"
        yield table(("Argument", "Meaning"), map(argument, actions))


def argument(action: argparse.Action) -> tuple[str, str]:
    name = action.option_strings[0] if action.option_strings else action.metavar
    choices = f" It is {', '.join(action.choices)}." if action.choices else ""
    choices = re.sub(r", (\w+\.)$", r" or \1", choices)
    return f"`{name}`", (action.help or "") % {"default": action.default} + choices


def settings() -> Iterator[str]:
    from chargpt.options import GROUPS
    from chargpt.settings import choices, declared

    def row(name: str, default: object) -> tuple[str, str, str]:
        shown = " ".join(default) if isinstance(default, tuple) else str(default).lower()
        others = [] if name == "choose" else [f"`{c}`" for c in choices(name) if c != default]
        also = f" Also {', '.join(others)}." if others else ""
        return f"`{name}`", f"`{shown}`" if shown else "", declared(name)["help"] + also

    for title, group in GROUPS.items():
        yield f"### {title.capitalize()} settings\n"
        rows = (row(field.name, field.default) for field in fields(group))
        yield table(("Setting", "Default", "Meaning"), rows)


def presets() -> str:
    from chargpt.options import preset_names, preset_purpose

    rows = ((f"`{name}`", preset_purpose(name)) for name in preset_names())
    return table(("Preset", "Purpose"), rows)


def limits() -> str:
    from chargpt import limits

    declared = re.findall(r"(?m)^([A-Z_]+) = .*  # (.*)", inspect.getsource(limits))
    return table(("At most", "Of"), ((f"{getattr(limits, n):,}", what) for n, what in declared))


def reference() -> str:
    parts = [OPENING, *commands(), SETTINGS, *settings(), PRESETS, presets(), LIMITS, limits()]
    return "\n".join(parts)


if __name__ == "__main__":
    sys.path.insert(0, str(PAGE.parent.parent))
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(reference(), "utf-8", newline="\n")
    elif PAGE.read_text("utf-8") != reference():
        sys.exit("docs/reference.md is stale. Run python docs/build_reference.py.")
