"""run.json: when a run was started or resumed, by what command, and with which versions."""

import json
import os
import platform
import sys
from datetime import datetime
from pathlib import Path

import torch

from chargpt import __version__
from chargpt.files import shell_line, write_atomically
from chargpt.monitor.metrics import Record
from chargpt.ownership import STARTS, is_ours


def note_start(folder: Path, step: int) -> None:
    path = folder / STARTS
    if os.path.lexists(path) and not is_ours(path):
        return  # the user's own, in a folder from before runs had this file
    start = {
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
        "step": step,
        "command": shell_line(sys.orig_argv),
        "versions": {
            "chargpt": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        },
    }
    write_atomically(path, json.dumps({"chargpt_starts": [*read_starts(folder), start]}, indent=2))


def read_starts(folder: Path) -> list[Record]:
    try:
        starts = json.loads((folder / STARTS).read_bytes())["chargpt_starts"]
        return [start for start in starts if datetime.fromisoformat(start["date"]).tzinfo]
    except (OSError, ValueError, LookupError, TypeError):
        return []
