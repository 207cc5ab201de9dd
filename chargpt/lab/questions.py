"""What the lab asks of the code as it is now. worker.py runs these, in a process of their own."""

import io
import re
import sys
import tempfile
import zlib
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import fields, replace
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

from chargpt.cli import command_line, quiet, run_command
from chargpt.commands import compare, train
from chargpt.errors import UserError
from chargpt.experiments.arms import arms_of_runs
from chargpt.experiments.versions import working_copy
from chargpt.files import RUNS
from chargpt.formats.hub import HUB
from chargpt.monitor.differences import (
    differing_settings,
    has_todays_code,
    traits_of,
    with_texts_alike,
)
from chargpt.options import GROUPS, LISTS, flag_values, preset_names, preset_purpose, read_config
from chargpt.ownership import CONFIG
from chargpt.run.assembly import check_memory
from chargpt.run.continuation import checkpoint_to_fine_tune, resolve_settings
from chargpt.run.start import misfit
from chargpt.settings import FIELDS, DataSettings, Settings, choices, declared
from chargpt.storage.folders import STARTER
from chargpt.storage.metrics import Record
from chargpt.tasks import load_task
from chargpt.tasks.base import Task, count_parameters
from chargpt.tasks.pairs import DATES
from chargpt.train import OPTIMIZERS
from chargpt.training.hardware import choose_hardware
from chargpt.training.optimizers import choose_optimizer

IN_SIGHT = ("n_layer", "n_embd", "block_size", "learning_rate", "max_iters", "max_minutes")
NOT_OFFERED = ("data", "val_data", "out_dir", "choose", "tuned_size")  # the page gives no path
PARENTS = ("none", STARTER)


def presets() -> list[tuple[str, str]]:
    return [(name, preset_purpose(name)) for name in preset_names()]


def form(config: str) -> Record:
    """A Form, as web/lab/contract.js declares it: every setting, with this config's value."""
    values = read_config(config)
    offered = [
        _field(field.name, title, values)
        for title, group in GROUPS.items()
        for field in fields(group)
        if _is_offered(field.name)
    ]
    data = values.get("data", FIELDS["data"].default)
    return {
        "presets": presets(),
        "fields": offered,
        "in_sight": IN_SIGHT,
        "data": [data] if isinstance(data, str) else data,
        "task": str(values.get("task", "text")),
    }


def _is_offered(name: str) -> bool:
    known = name in FIELDS and name not in NOT_OFFERED
    return known and not declared(name)["help"].startswith("Internal")


def _field(name: str, group: str, values: Record) -> Record:
    by_auto = name in values.get("choose", ()) and name not in values
    value = "" if by_auto else _typed(values.get(name, FIELDS[name].default))
    options = ("true", "false") if FIELDS[name].type is bool else choices(name)
    if name == "init_from":
        value, options = value or ("" if by_auto else "none"), PARENTS
    options = tuple(OPTIMIZERS) if name == "optimizer" else options
    field = {"name": name, "group": group, "help": declared(name)["help"], "value": value}
    return field | {"by_auto": by_auto, "choices": list(map(_typed, options))}


def _typed(value: Any) -> str:
    """As a flag would give it."""
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value).replace("\n", "\\n")


def check(config: str, text: str, changes: dict[str, str]) -> Record:
    """A Check: what is wrong with these choices, or else what they would train, and on what."""
    words = ["--config", config, *(["--data", text] if text else [])]
    words += [word for name, value in changes.items() for word in _flags(name, value.strip())]
    answer: Record = {"words": words, "command": command_line("train", *words), "name": ""}
    answer |= {"problems": [], "reading": "", "size": "", "advice": ""}
    try:
        with quiet():
            flags = flag_values(*train.make_parser().parse_known_args(words))
            settings = resolve_settings(config, flags)
            choose_optimizer(settings.optimizer, OPTIMIZERS)
        if Path(settings.name).name != settings.name:  # such as C:run, on Windows
            raise UserError(f"name must be usable as a folder's name, not {settings.name!r}.")
        answer |= {"name": settings.name, "reading": _reading(settings, words)}
        with quiet():
            answer |= _size(settings)
    except UserError as error:
        problems = str(error).split("\n  - ")  # if there are several, a heading comes first
        answer["problems"] = [(_blamed(each, changes), each) for each in problems[1:] or problems]
    return answer


def _flags(name: str, value: str) -> list[str]:
    if not _is_offered(name) or (name == "init_from" and value not in PARENTS):
        raise UserError(f"The lab can't set {name} to that. Use the command line.")
    values = [each.strip() for each in value.split(",")] if name in LISTS else [value]
    return [f"--{name.replace('_', '-')}={each}" for each in values]  # so no value is a flag


def _blamed(problem: str, changes: dict[str, str]) -> str:
    """The first setting that the message names, of those that were changed."""
    named = (word.strip("-").replace("-", "_") for word in re.findall(r"[\w-]+", problem))
    return next((name for name in named if name in changes), "")


_readings: dict[Settings, str] = {}


def _reading(settings: Settings, words: list[str]) -> str:
    """What `chargpt data` shows. It is asked again only if the text would be read otherwise."""
    if settings.task == "points" or settings.data == (DATES,):
        return "This preset makes its own data."
    if (key := replace(_data_only(settings), choose=settings.choose)) not in _readings:
        _readings[key] = "".join(command("data", *words))
    return _readings[key]


def _data_only(settings: Settings) -> Settings:
    values = {field.name: getattr(settings, field.name) for field in fields(DataSettings)}
    return Settings(**values, block_size=1 if settings.task == "text" else settings.block_size)


@lru_cache(1)
def _task(data: Settings) -> Task:
    return load_task(data)


def _size(settings: Settings) -> Record:
    if settings.init_from.startswith(HUB):
        return {"size": f"The model is {settings.init_from}, which is downloaded at the start."}
    if settings.choose:
        return {"size": "auto chooses the model's size as it starts, to suit your text and time."}
    parent = checkpoint_to_fine_tune(settings, RUNS)
    if parent:
        task = load_task(settings, parent.vocabulary)
    else:
        task = _task(_data_only(settings)).with_settings(settings)
    check_memory(task, choose_hardware(settings.device, settings.dtype, False), processes=1)
    parameters = count_parameters(lambda: task.build_model(settings, task.vocabulary))
    advice = None if parent else misfit(task)
    return {"size": f"{parameters:,} parameters", "advice": advice or ""}


def comparison(one: Path, other: Path, seeds: int) -> tuple[Path, list[str]]:
    """The folder and the command that tell whether two runs differ by more than noise."""
    one, other = sorted((one, other))
    if has_todays_code(one) == has_todays_code(other):
        words = [str(one), str(other), f"--seeds={seeds}"]
        arms_of_runs([one, other], {})  # which refuses here, and not in the queue
    else:
        edit, baseline = (one, other) if has_todays_code(one) else (other, one)
        both = with_texts_alike([traits_of(edit), traits_of(baseline)])
        ours, theirs = (run.settings for run in both)
        if names := [n for n in differing_settings([ours, theirs]) if n in theirs and n != "seed"]:
            raise UserError(
                f"These runs differ both in their code and in {', '.join(names)}. Run the one "
                "with the other's settings, and compare that."
            )
        seed = 1 + max(config.get("seed", 0) for config in (ours, theirs))
        words = [f"--config={edit / CONFIG}", f"--baseline={baseline}", f"--seed={seed}"]
        words.append(f"--seeds={seeds}")
    compare.parse_arguments(words)
    # The same question gets the same folder, so that more seeds add to the runs that it has.
    configs = b"".join((run / CONFIG).read_bytes() for run in (one, other))
    mark = zlib.crc32(configs + working_copy().digest.encode()) % 0x10000
    return RUNS / f"compare-{one.name[:60]}-{other.name[:60]}-{mark:04x}", ["compare", *words]


def page(*words: str) -> str:
    """The page that this command writes. None that a folder holds is served: it may be anyone's."""
    with tempfile.TemporaryDirectory() as scratch:
        command(*words, f"--out={(path := Path(scratch, 'page.html'))}")
        return path.read_text("utf-8")


def command(name: str, *words: str) -> tuple[str, str]:
    """What one of chargpt's commands prints, as output and as notices."""
    sys.argv[0] = f"chargpt {name}"
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as notices:
        status = run_command(import_module(f"chargpt.commands.{name}").main, words)
    if status:
        raise UserError(re.split("(?m)^Error: ", notices.getvalue(), maxsplit=1)[-1].strip())
    return out.getvalue(), notices.getvalue()
