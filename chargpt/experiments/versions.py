"""Versions of the code that a comparison can train: the working copy, and a baseline."""

import difflib
import io
import json
import os
import shutil
import subprocess
import tempfile
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from chargpt.errors import UserError
from chargpt.files import BUNDLE, INSTALLED, PACKAGE
from chargpt.migrations.kept_code import why_it_cannot_run
from chargpt.ownership import THREE_FILES, digest, holds_run
from chargpt.storage.code import RUNNING, Code, digests, intact_files, kept_code, read_code

HOW_TO_NAME = (
    "Name the code to compare with: --baseline RUN_FOLDER for that of an earlier run, or "
    "--baseline FOLDER for a copy of model.py, train.py or sample.py."
)
LONGEST_DIFF = 400  # lines
TOP = "chargpt/" if INSTALLED else ""  # where this layout has the three files and the presets


@dataclass(frozen=True)
class Version:
    label: str  # as a sentence names it
    files: Code  # by path, from the folder that holds the package

    @property
    def digest(self) -> str:
        """Of the code alone. What a preset does shows in a run's settings."""
        code = {path: text for path, text in self.files.items() if path.endswith(".py")}
        return digest(json.dumps(digests(code), sort_keys=True).encode())

    def write(self, root: Path) -> None:
        """A copy that can be imported, and that no later edit disturbs."""
        for path, content in self.files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(content)
        data = root / ("data" if "model.py" in self.files else "chargpt/data")
        data.mkdir()
        for built_in in (*BUNDLE.glob("data/*.txt"), *BUNDLE.glob("data/*.safetensors")):
            shutil.copyfile(built_in, data / built_in.name)

    def changed_from(self, other: "Version") -> list[str]:
        ours, theirs = digests(self.files), digests(other.files)
        return sorted(path for path in ours | theirs if ours.get(path) != theirs.get(path))

    def diff_from(self, other: "Version") -> str:
        """The three files first. Of a long one, only the start."""
        lines: list[str] = []
        for path in sorted(self.changed_from(other), key=lambda p: Path(p).name not in THREE_FILES):
            old, new = (
                version.files.get(path, b"").decode(errors="replace").splitlines()
                for version in (other, self)
            )
            lines += difflib.unified_diff(old, new, path, path, lineterm="")
        rest = [f"... and {len(lines) - LONGEST_DIFF:,} more lines"] * (len(lines) > LONGEST_DIFF)
        return "\n".join(lines[:LONGEST_DIFF] + rest)


@cache
def working_copy() -> Version:
    return Version("the working copy", _package(PACKAGE) | _under(TOP, _presets(BUNDLE), RUNNING))


def find_baseline(name: str | None) -> Version:
    """A folder, a run, one of the three files, or a git revision: by default, the last commit."""
    if name is None or not (path := Path(os.path.expanduser(name))).exists():
        return _from_git(name)
    if path.is_file() and path.name in THREE_FILES:
        return _with_todays_package(name, path.parent, (path.name,))
    if holds_run(path):
        kept = kept_code(path)
        if not kept or len(intact_files(kept)) < len(kept.digests):
            why = "has lost or changed the code that it kept" if kept else "kept no code"
            raise UserError(f"{path} {why}. Name a later run, a commit or a folder as --baseline.")
        return _with_todays_package(f"the code kept in {kept.folder}", kept.folder)
    if not read_code(path):
        raise UserError(f"{path} is not one of the three files, and holds none. {HOW_TO_NAME}")
    return _from_folder(f"the code in {name}", path)


def _from_folder(label: str, folder: Path) -> Version:
    presets = _presets(folder)
    if not (folder / "chargpt" / "__main__.py").is_file():
        return _with_todays_package(label, folder, presets=presets)
    root_files = _under("", _presets(BUNDLE), presets, read_code(folder))
    return Version(label, _package(folder / "chargpt") | root_files)


def _with_todays_package(
    label: str, folder: Path, names: tuple[str, ...] = THREE_FILES, presets: Code | None = None
) -> Version:
    if reason := why_it_cannot_run(folder, names):
        raise UserError(reason)
    theirs = _under(TOP, read_code(folder, names), presets or {})
    return Version(label, {**working_copy().files, **theirs})


def _from_git(revision: str | None) -> Version:
    commit = _git(
        "rev-parse", "--short", "--verify", "--end-of-options", f"{revision or 'HEAD'}^{{commit}}"
    )
    short = commit.decode().strip()
    archive = commit and _git("archive", "--format=zip", short, "--", "*.py", "*.toml")
    with tempfile.TemporaryDirectory() as folder:
        if archive:
            zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
        if Path(folder, "model.py").is_file():
            return _from_folder(
                f"commit {short}" if revision else f"the last commit ({short})", Path(folder)
            )
    if revision:
        raise UserError(f"{revision} is no folder, and no commit of {BUNDLE}. {HOW_TO_NAME}")
    raise UserError(
        f"With no --vary, compare judges your edit against the last commit, but {BUNDLE} has "
        f"no git history. {HOW_TO_NAME}"
    )


def _git(*words: str) -> bytes:
    """Nothing if git is missing, or fails."""
    if INSTALLED or not shutil.which("git"):
        return b""
    done = subprocess.run(["git", "-C", BUNDLE, *words], capture_output=True)
    return b"" if done.returncode else done.stdout


def _package(folder: Path) -> dict[str, bytes]:
    paths = (path for path in folder.rglob("*.py") if path.is_file())
    return {f"chargpt/{path.relative_to(folder).as_posix()}": path.read_bytes() for path in paths}


def _presets(folder: Path) -> Code:
    return {f"configs/{path.name}": path.read_bytes() for path in folder.glob("configs/*.toml")}


def _under(prefix: str, *parts: Code) -> dict[str, bytes]:
    return {prefix + path: content for part in parts for path, content in part.items()}
