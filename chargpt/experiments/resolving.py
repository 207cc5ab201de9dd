"""A script that asks another version of chargpt what it makes of a config and some flags.

That version has its own presets and defaults, and may lack a setting that an edit has added. So
this imports only names that every release has, and speaks JSON on stdin and stdout.
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from chargpt.cli import launch
from chargpt.experiments.arms import make_arms
from chargpt.options import preset_names, read_config, to_toml
from chargpt.settings import FIELDS
from chargpt.tasks import load_task


def known(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in FIELDS}


def main(_: Sequence[str]) -> None:
    question, answers = json.load(sys.stdin), []
    if (config := question["config"]) and config not in preset_names():
        values = known(read_config(config)).items()
        lines = (f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in values)
        Path(config := question["scratch"]).write_text("".join(lines), "utf-8")
    for varied in question["varied"]:
        grid = {name: [value] for name, value in known(varied).items()}
        (arm,) = make_arms(config, known(question["flags"]), grid, question["equal_width"])
        values_and_corpus = asdict(arm.settings) | {"corpus": load_task(arm.settings).fingerprint}
        answers.append({"plan": values_and_corpus, "toml": to_toml(arm.settings)})
    print("\n" + json.dumps(answers))


if __name__ == "__main__":
    launch(main)
