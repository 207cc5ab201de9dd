"""Arms that differ in their code. Each is trained by its own version, in a process of its own."""

import json
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chargpt.errors import DivergedError, Interrupted, RunError, UserError
from chargpt.experiments.arms import CHANGE_THE_TOKENS, Arm
from chargpt.experiments.versions import Version, working_copy
from chargpt.monitor.display import Display
from chargpt.options import to_toml
from chargpt.ownership import METRICS, digest, holds_run
from chargpt.run.interrupts import deferred_signals
from chargpt.settings import Settings
from chargpt.storage.metrics import Record, read_records

log = logging.getLogger(__name__)

BASELINE, EDIT = "baseline", "edit"
FOLDER_NAME = r"code-[0-9a-f]{10}-seed\d+"
SECONDS_BETWEEN_LOOKS = 0.3  # at a run's log
DIVERGENCE = r"(?m)^Error: ((Training diverged|\S+ is not finite|This model's logits are not).*)"


@dataclass(frozen=True)
class CodeArm(Arm):
    """`settings` are the working copy's. The arm's own may be some that today's code refuses."""

    version: Version
    root: Path  # where that is written
    own_plan: Record
    toml: str

    @property
    def values(self) -> Record:
        return {
            name: value for name, value in self.own_plan.items() if name not in ("corpus", "code")
        }

    @property
    def identity(self) -> str:
        """Of all that its results depend on, but the seed."""
        plan = self.own_plan | {"seed": None, "name": None}
        return digest(json.dumps(plan, sort_keys=True).encode())[:10]

    def plan(self) -> Record:
        return self.own_plan

    def folder_name(self, seed: int) -> str:
        """Not by its role: an edit that is committed is the next one's baseline."""
        return f"code-{self.identity}-seed{seed}"

    def label(self, seed: int) -> str:
        return f"{self.name}, seed {seed}"

    def train(self, settings: Settings, display: Display) -> None:
        folder, config = Path(settings.out_dir), self.root / "run.toml"
        config.write_text(self.toml, "utf-8")
        flags = [f"--config={config}", f"--out-dir={folder}", f"--seed={settings.seed}"]
        flags += ["--resume"] if holds_run(folder) else []
        with deferred_signals() as signals, tempfile.TemporaryFile() as errors:
            with _python(
                self.root,
                "-m",
                "chargpt",
                "train",
                *flags,
                stdout=subprocess.DEVNULL,
                stderr=errors,
            ) as process:
                self._follow(process, folder, display, signals)
            errors.seek(0)
            said = errors.read().decode(errors="replace").strip()
        if signals or process.returncode > 128:
            raise Interrupted("Interrupted.", signals[0] if signals else process.returncode - 128)
        if diverged := re.search(DIVERGENCE, said):
            raise DivergedError(diverged[1])
        if process.returncode:
            raise _failure(self.version, self.root, process.returncode, said)

    def _follow(
        self, process: subprocess.Popen[bytes], folder: Path, display: Display, signals: list[int]
    ) -> None:
        steps, minutes, told = self.values["max_iters"], self.values["max_minutes"], False
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_BETWEEN_LOOKS)
            if signals and not told and os.name == "posix":  # Windows tells a whole console
                process.terminate()  # on which a run saves
                told = True
            for record in read_records(folder / METRICS)[-1:]:
                share = (
                    record["elapsed"] / 60 / minutes if minutes else record["step"] / max(1, steps)
                )
                display.show(record, min(1, share), "")


@contextmanager
def code_arms(
    arms: Sequence[Arm], baseline: Version, config: str | None, flags: Record, equal_width: bool
) -> Iterator[list[Arm]]:
    """Each of the arms as the baseline has it, and then each as the working copy does."""
    edited = working_copy()
    with tempfile.TemporaryDirectory(prefix="chargpt-") as scratch:
        old_root, new_root = Path(scratch, BASELINE), Path(scratch, EDIT)
        baseline.write(old_root)
        edited.write(new_root)
        question: Record = {"config": config, "flags": flags, "equal_width": equal_width}
        question |= {"varied": [arm.varied for arm in arms], "scratch": f"{scratch}/config.toml"}
        plans = [arm.plan() for arm in arms]
        old, new = [], []
        for arm, plan, answer in zip(arms, plans, _ask(baseline, old_root, question), strict=True):
            theirs = answer["plan"] | {"code": baseline.digest}
            old.append(
                CodeArm(
                    {"code": BASELINE} | arm.varied,
                    arm.settings,
                    baseline,
                    old_root,
                    theirs,
                    answer["toml"],
                )
            )
            new.append(
                CodeArm(
                    {"code": EDIT} | arm.varied,
                    arm.settings,
                    edited,
                    new_root,
                    plan,
                    to_toml(arm.settings),
                )
            )
            _require_one_measure(theirs, plan)
        if [arm.identity for arm in old] == [arm.identity for arm in new]:
            raise UserError(
                f"The working copy is identical to {baseline.label}, so there is no edit to judge. "
                "Make one, name another --baseline, or compare settings with --vary KEY=A,B."
            )
        if lacking := [name for name in (*flags, *arms[0].varied) if name not in old[0].values]:
            log.warning(f"The baseline has no {' or '.join(lacking)}, and runs without.")
        yield [*old, *new]


def _require_one_measure(old: Record, new: Record) -> None:
    names = ("task", "corpus", "val_fraction", "val_items", *sorted(CHANGE_THE_TOKENS))
    if others := [name for name in names if old.get(name, new[name]) != new[name]]:
        raise UserError(
            f"The baseline has another {' and '.join(others)}, so its losses are of something "
            "else. Give both the same by flags, such as --data."
        )


def _ask(version: Version, root: Path, question: Record) -> list[Record]:
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with _python(root, str(Path(__file__).with_name("resolving.py")), **pipes) as process:
        out, said = process.communicate(json.dumps(question).encode())
    if process.returncode:
        raise _failure(version, root, process.returncode, said.decode(errors="replace").strip())
    return json.loads(out.splitlines()[-1])  # an edit may print lines of its own


def _python(root: Path, *words: str, **options: Any) -> subprocess.Popen[bytes]:
    """-P keeps the current folder, which may be the checkout, off the path."""
    path = os.pathsep.join(filter(None, (str(root), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path}
    return subprocess.Popen([sys.executable, "-P", *words], env=environment, **options)


def _failure(version: Version, root: Path, status: int, said: str) -> Exception:
    said = said.replace(f"{root}{os.sep}", "").replace("Error: ", "", status == 2)
    if status == 2:
        return UserError(
            f"With {version.label}: {said}\nFlags go to both versions. To try one value against "
            "another, use --vary KEY=A,B."
        )
    return RunError(f"With {version.label}, the run fails:\n{said or f'exit status {status}'}")
