"""The arms of a comparison: a grid of settings, made fair."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from chargpt.errors import UserError
from chargpt.experiments.versions import working_copy
from chargpt.monitor.differences import (
    MOST_NAMED,
    differing_settings,
    has_todays_code,
    traits_of,
    with_texts_alike,
)
from chargpt.monitor.display import Display
from chargpt.options import LISTS, PATHS, parse_value
from chargpt.ownership import CONFIG, holds_run
from chargpt.run.continuation import resolve_settings
from chargpt.settings import Settings
from chargpt.storage.metrics import Record
from chargpt.tasks import TASKS, load_task
from chargpt.train import OPTIMIZERS, run
from chargpt.training.optimizers import choose_optimizer

CURVE_POINTS = 10  # at least this many evaluations, unless eval_interval is given
CHANGE_THE_TOKENS = {"tokenizer", "target_tokenizer", "vocab_size"}


@dataclass(frozen=True)
class Arm:
    varied: dict[str, Any]
    settings: Settings

    @property
    def name(self) -> str:
        return ",".join(f"{key}={value}" for key, value in self.varied.items())

    @property
    def judged_in_bits(self) -> bool:
        """Losses per token can't be compared between tokenizers. Bits per character can."""
        return bool(self.varied.keys() & CHANGE_THE_TOKENS) and self.has_tokens

    @property
    def has_tokens(self) -> bool:
        return TASKS[self.settings.task].has_tokens

    @property
    def values(self) -> Record:
        """Its settings, by name."""
        return asdict(self.settings)

    def plan(self) -> Record:
        """What its results depend on, as JSON reads back. Bad data is found here, before a run."""
        others = {"corpus": load_task(self.settings).fingerprint, "code": working_copy().digest}
        return json.loads(json.dumps(self.values | others))

    def folder_name(self, seed: int) -> str:
        return re.sub(r"[^\w=,.+-]", "_", f"{self.name}-seed{seed}")[-200:]

    def label(self, seed: int) -> str:
        return self.folder_name(seed)

    def train(self, settings: Settings, display: Display) -> None:
        run(settings, resume=holds_run(Path(settings.out_dir)), display=display)


def parse_grid(specifications: Sequence[str]) -> dict[str, list[Any]]:
    grid: dict[str, list[Any]] = {}
    for specification in specifications:
        key, _, listed = specification.partition("=")
        key = key.strip().replace("-", "_")
        values = [parse_value(key, text.strip()) for text in listed.split(",")]
        if "" in values or len(set(values)) < len(values) or key in grid:
            raise UserError(
                f"--vary {specification}: name each setting once, with different values, as in "
                "--vary activation=relu,gelu."
            )
        if key in ("seed", "out_dir", "name"):
            raise UserError(f"{key} can't be varied. See --seeds and --out-dir.")
        grid[key] = values
    return grid


def make_arms(
    config: str | None, flags: dict[str, Any], grid: dict[str, list[Any]], equal_width: bool
) -> list[Arm]:
    if both := grid.keys() & flags.keys():
        raise UserError(f"{', '.join(both)} is both varied and fixed by a flag. Drop one.")
    arms = []
    for values in product(*grid.values()):
        varied = dict(zip(grid, values, strict=True))
        settings = resolve_settings(config, flags | varied)
        choose_optimizer(settings.optimizer, OPTIMIZERS)
        if settings.choose == ("max_iters",):  # as in finetune: each arm then gets the whole budget
            settings = replace(settings, choose=())
        if settings.choose:
            raise UserError(
                "auto would plan each run apart, so the arms would differ in more than you vary. "
                "Train once with it, and pass that run's config.toml as --config."
            )
        if "activation" in grid and settings.gated and not equal_width:
            settings = replace(settings, ffn_dim=matching_gated_width(settings))
        if "eval_interval" not in flags | varied and not settings.max_minutes:
            dense = max(1, settings.max_iters // CURVE_POINTS)
            settings = replace(settings, eval_interval=min(dense, settings.eval_interval or dense))
        arms.append(Arm(varied, settings))
    if len({arm.folder_name(0).lower() for arm in arms}) < len(arms):
        raise UserError("Two arms would share a folder. Give the varied values plainer names.")
    return arms


def arms_of_runs(folders: Sequence[Path], flags: dict[str, Any]) -> list[Arm]:
    """Each run's settings, to train again with today's code."""
    if len(folders) < 2 or not all(map(holds_run, folders)):
        raise UserError("Name the folders of two runs or more. `chargpt runs` lists them.")
    configs = [str(folder.resolve() / CONFIG) for folder in folders]
    for folder in folders:
        if not has_todays_code(folder):
            raise UserError(
                f"{folder} was trained with other code than today's, so train it again first. To "
                "judge an edit, name the earlier run as --baseline, and a config.toml as --config."
            )
    # New seeds, since a gap that chance made on their own would be counted as evidence.
    seed = 1 + max(resolve_settings(config, {}).seed for config in configs)
    arms = [make_arms(config, {"seed": seed} | flags, {}, True)[0] for config in configs]
    pairs = zip(folders, arms, strict=True)
    runs = with_texts_alike([traits_of(run)._replace(settings=arm.values) for run, arm in pairs])
    names = [n for n in differing_settings([run.settings for run in runs]) if n != "eval_interval"]
    if len({str([run.settings[name] for name in names]) for run in runs}) < len(runs):
        raise UserError("Two of these runs train alike but for the seed, so any gap is noise.")
    if len(names) <= MOST_NAMED and not set(names) & {*PATHS, *LISTS}:
        return [replace(arm, varied={name: arm.values[name] for name in names}) for arm in arms]
    names = [name for name in names if name in CHANGE_THE_TOKENS]
    shown = [folder.resolve().name for folder in folders]
    shown = shown if len(set(shown)) == len(shown) else list(map(str, folders))
    return [
        replace(arm, varied={"run": run} | {name: arm.values[name] for name in names})
        for arm, run in zip(arms, shown, strict=True)
    ]


def matching_gated_width(settings: Settings) -> int:
    """The width at which SwiGLU's three matrices hold as many parameters as the usual two."""
    width, bias = settings.n_embd, int(settings.bias)
    exact = settings.hidden_dim * (2 * width + bias) / (3 * width + 2 * bias)
    aligned = 8 * round(exact / 8)  # runs faster, so it is preferred where it is close enough
    return aligned if abs(aligned - exact) < 0.009 * exact else max(1, round(exact))
