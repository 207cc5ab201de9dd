"""Settings as people write them: TOML presets and command-line flags."""

import argparse
import json
import os
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from chargpt.cli import Parser, verbatim_text
from chargpt.corpus.locations import BUILTIN, WINDOWS_PATHS
from chargpt.corpus.reading import normalise
from chargpt.corpus.textfile import TextFile
from chargpt.errors import UserError
from chargpt.files import BUNDLE, write_atomically
from chargpt.settings import (
    FIELDS,
    DataSettings,
    ModelSettings,
    RunSettings,
    Settings,
    TrainingSettings,
    choices,
    declared,
    suggestion,
)

PRESETS = BUNDLE / "configs"
DEFAULT_PRESET = "shakespeare"
GROUPS = {
    "data": DataSettings,
    "model": ModelSettings,
    "training": TrainingSettings,
    "run": RunSettings,
}
LISTS = {"data": "PATH", "val_data": "PATH", "column": "NAME", "choose": "KEY", "pace": "STEP"}
PATHS, QUOTED = ("data", "val_data", "init_from"), "file://"
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def preset_purpose(name: str) -> str:
    """The sentence that its file opens with, if it has one."""
    first = (PRESETS / f"{name}.toml").read_text("utf-8", "replace").partition("\n")[0]
    return first[1:].split(". ")[0].strip().rstrip(".") + "." if first.startswith("#") else ""


def read_config(config: str | os.PathLike[str]) -> dict[str, Any]:
    """The unchecked values in a preset or a TOML file."""
    config = os.fspath(config)
    path = PRESETS / f"{config}.toml" if config in preset_names() else Path(config)
    if not path.is_file():
        raise UserError(
            f"There is no preset or file {config!r}.{suggestion(config, preset_names())} "
            f"The presets are {', '.join(preset_names())}."
        )
    try:
        # Not composed: a path must keep the spelling that it has on disk.
        text = "".join(TextFile(path).decoded_chunks())
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = f" {WINDOWS_PATHS}" if re.search(r'=[^#\n]*"[^"\n]*\\[^"\\n]', text) else ""
        raise UserError(f"{path} is not valid TOML: {error}.{hint}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply. A setting is a value or a list.") from None
    values = {key.replace("-", "_"): value for key, value in values.items()}
    return {"name": path.stem} | _with_paths(values, _unquoted)


def config_settings(config: str | os.PathLike[str] = DEFAULT_PRESET, **overrides: Any) -> Settings:
    return Settings.from_values(without_given_choices(read_config(config) | overrides))


def without_given_choices(values: dict[str, Any]) -> dict[str, Any]:
    """A setting that has been given a value is no longer auto's to choose."""
    if not isinstance(wanted := values.get("choose"), list | tuple):
        return values
    return values | {"choose": [name for name in wanted if str(name) not in values]}


def to_toml(settings: Settings) -> str:
    """Every setting but the folder, so that using the file as --config starts a new run."""
    values, lines = _with_paths(asdict(settings), _quoted), []
    for title, group in GROUPS.items():
        lines.append(f"\n# {title.capitalize()}")
        for name in (field.name for field in fields(group) if field.name != "out_dir"):
            # JSON's numbers, strings and lists are TOML's too, but for the DEL character.
            value = json.dumps(values[name], ensure_ascii=False).replace("\x7f", "\\u007f")
            lines.append(f"{name} = {value}")
    return "\n".join(lines).lstrip() + "\n"


def is_cut_short(path: Path, settings: Settings) -> bool:
    """Whether the file is only the start of the config of these settings, and so holds no edit."""
    written = path.read_bytes().rstrip(b"\0")  # a power cut can leave zeros
    return to_toml(settings).encode(errors="replace").startswith(written)


def update_config(path: Path, values: Mapping[str, Any]) -> None:
    """Change these values in a config, and leave all else that its owner has written there."""
    with suppress(UserError):  # it is gone, or is being edited at this moment
        present, wanted = read_config(path.absolute()), json.loads(json.dumps(values))
        wanted.pop("out_dir", None)
        if changed := {name: value for name, value in wanted.items() if present.get(name) != value}:
            import tomlkit  # here, since most runs change nothing

            document = tomlkit.parse("".join(TextFile(path).decoded_chunks()))
            spelled = {key.replace("-", "_"): key for key in document}
            for name, value in _with_paths(changed, _quoted).items():
                document[spelled.get(name, name)] = value
            write_atomically(path, tomlkit.dumps(document))


def _with_paths(values: dict[str, Any], spell: Callable[[Any], Any]) -> dict[str, Any]:
    def each(value: Any) -> Any:
        return list(map(spell, value)) if isinstance(value, list | tuple) else spell(value)

    return values | {name: each(values[name]) for name in PATHS if name in values}


def _quoted(path: str) -> str:
    """TOML is UTF-8, and a file's name may not be. Such a path is written as in a URL."""
    return QUOTED + quote(os.fsencode(path)) if re.search("[\udc80-\udcff]", path) else path


def _unquoted(path: Any) -> Any:
    is_quoted = isinstance(path, str) and path.startswith(QUOTED)
    return unquote(path.removeprefix(QUOTED), errors="surrogateescape") if is_quoted else path


def absolute_paths(paths: Sequence[str]) -> tuple[str, ...]:
    """Paths that still work when the run is resumed from another folder."""
    return tuple(
        path if path.startswith(BUILTIN) else os.path.abspath(os.path.expanduser(path))
        for path in paths
    )


def boolean(text: str) -> bool:
    """The type of a true-or-false flag that is no setting."""
    if text.lower() not in BOOLEANS:
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}")
    return BOOLEANS[text.lower()]


# For add_argument: a flag that means true by itself.
SWITCH: dict[str, Any] = {"type": boolean, "nargs": "?", "const": True, "metavar": "true|false"}


def parse_value(name: str, text: str) -> Any:
    """A flag's text as its setting's type. Text that doesn't fit is left for Settings to report."""
    kind = int if name == "pace" else FIELDS[name].type if name in FIELDS else str
    if kind is bool:
        return BOOLEANS.get(text.lower(), text)
    for number in (int, float) if kind in (int, float) else ():
        try:
            return number(text)
        except ValueError:
            continue
    return text


def separator(argument: str) -> str:
    """A line break is hard to type, so \\n stands for one, and nothing at all for a blank line."""
    return normalise(verbatim_text(argument)).replace("\\n", "\n") or "\n\n"


def template(argument: str) -> str:
    return normalise(verbatim_text(argument)).replace("\\n", "\n").replace("\\t", "\t")


TYPED = {"separator": separator, "template": template, "answer_after": template}
TEXT_FLAGS = [f"--{name.replace('_', '-')}" for name in TYPED]  # whose values may begin with --


def add_setting_flags(parser: argparse.ArgumentParser) -> None:
    if isinstance(parser, Parser):
        parser.verbatim = (*parser.verbatim, *TEXT_FLAGS)
    parser.add_argument(
        "--config",
        metavar="NAME|FILE",
        help=f"A TOML file or a preset: {', '.join(preset_names())}. (default: {DEFAULT_PRESET})",
    )
    for title, group in GROUPS.items():
        section = parser.add_argument_group(
            f"{title} settings (a preset may override these defaults)"
        )
        for field in fields(group):
            shape: dict[str, Any] = {"metavar": "|".join(choices(field.name)) or "VALUE"}
            if field.type is bool:
                shape = {"nargs": "?", "const": "true", "metavar": "true|false"}
            elif field.name in LISTS:
                shape = {"nargs": "+", "action": "extend", "metavar": LISTS[field.name]}
            elif typed := TYPED.get(field.name):
                shape = {"type": typed, "metavar": "TEXT"}
            default = " ".join(field.default) if isinstance(field.default, tuple) else field.default
            section.add_argument(
                f"--{field.name.replace('_', '-')}",
                help=declared(field.name)["help"]
                + (f" (default: {default})" if default != "" else ""),
                **shape,
            )


def flag_values(arguments: argparse.Namespace, unknown: Sequence[str] = ()) -> dict[str, Any]:
    """The settings given as flags. Unknown flags are kept, to be reported with other problems."""
    if unknown and not unknown[0].startswith("--"):
        raise UserError(f"Unexpected argument {unknown[0]!r}. Files go after --data; see --help.")
    given = {name: getattr(arguments, name) for name in FIELDS}
    values = {
        name: [parse_value(name, word) for word in text]
        if name in LISTS
        else parse_value(name, text)
        for name, text in given.items()
        if text is not None
    }
    strays = (word[2:].split("=")[0].replace("-", "_") for word in unknown if word[:2] == "--")
    return values | dict.fromkeys(strays)
