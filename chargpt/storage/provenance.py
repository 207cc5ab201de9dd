"""run.json: when a run was started or resumed, by what command, code and versions."""

import json
import math
import os
import platform
import sys
from collections.abc import Collection
from datetime import datetime
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from chargpt import __version__
from chargpt.errors import UserError
from chargpt.files import shell_line, write_atomically
from chargpt.monitor.metrics import Record
from chargpt.ownership import STARTS, is_ours, read_starts
from chargpt.storage.code import keep_code, place_for_code
from chargpt.storage.folders import find_checkpoint


def note_start(
    folder: Path, step: int, parameters: int | None = None, taken: Collection[str] = ()
) -> str:
    """Returns the name of the folder that has the code, which is none of those `taken`."""
    path = folder / STARTS
    if os.path.lexists(path) and not is_ours(path):
        return ""  # the user's own, in a folder from before runs had this file
    start: Record = {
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
    start["code"] = place_for_code(folder, taken)
    start |= {} if parameters is None else {"parameters": parameters}
    write_atomically(path, json.dumps({"chargpt_starts": [*read_starts(folder), start]}, indent=2))
    keep_code(folder / start["code"]["folder"])  # second, so that no copy is ever unaccounted for
    return start["code"]["folder"]


def parameters_of(folder: Path) -> int | None:
    """As the run's own model counted them. Of a run that did not say, the weights that it saved."""
    if counts := [start["parameters"] for start in read_starts(folder) if "parameters" in start]:
        return counts[-1]
    try:
        with safe_open(find_checkpoint(folder), "numpy") as file:
            weights = [name for name in file.keys() if name.startswith("model/")]  # noqa: SIM118
            return sum(math.prod(file.get_slice(name).get_shape()) for name in weights)
    except (UserError, SafetensorError, OSError):
        return None
