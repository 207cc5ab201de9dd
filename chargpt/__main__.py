"""The `chargpt` command: hands over to one of the commands below."""

import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

if not __package__:  # run by its path, as `python CHECKOUT/chargpt`, from any folder
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from chargpt import __version__
from chargpt.cli import launch
from chargpt.errors import UserError
from chargpt.migrations.kept_code import why_it_cannot_run
from chargpt.ownership import THREE_FILES

COMMANDS = {
    "train": ("train", "train a model"),
    "lab": ("lab", "train, tweak and compare in a browser"),
    "sample": ("sample", "write or translate text with one"),
    "eval": ("evaluate", "score its validation split, or any file"),
    "data": ("data", "show what training would read"),
    "runs": ("runs", "list your runs"),
    "compare": ("compare", "judge an edit, or compare settings, over several seeds"),
    "report": ("report", "show runs in one HTML file"),
    "check": ("check", "check the architectures' symmetries"),
    "export": ("export", "write a model as a web page, or for another program"),
    "import": ("importing", "read a pretrained, nanoGPT or miniLLM model"),
}


def use_code(folder: Path) -> None:
    """Make this folder's three files the ones that run, in place of chargpt's own."""
    if not all((folder / name).is_file() for name in THREE_FILES):
        raise UserError(f"--code takes a folder with model.py, train.py and sample.py: {folder}")
    if reason := why_it_cannot_run(folder):
        raise UserError(reason)
    if "chargpt.model" in sys.modules:
        raise UserError("--code needs a process of its own. Run the command in a terminal.")
    sys.path.insert(0, str(folder.resolve()))
    was, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # not into a run's folder
    for name in ("model", "sample", "train"):  # each may import those before it
        sys.modules[f"chargpt.{name}"] = import_module(name)
    sys.dont_write_bytecode = was


def dispatch(argv: Sequence[str]) -> int | None:
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: chargpt COMMAND [options]    (chargpt COMMAND --help lists them)\n")
        print(*(f"  {name:9}{purpose}" for name, (_, purpose) in COMMANDS.items()), sep="\n")
        print("\nchargpt --code RUN/code COMMAND ... runs a command with the code that a run kept.")
    elif argv[0] == "--code":
        use_code(Path(argv[1] if argv[1:] else "."))
        return dispatch(argv[2:])
    elif argv[0] == "--version":
        print(f"chargpt {__version__}")
    elif argv[0] in COMMANDS:
        sys.argv[0] = f"chargpt {argv[0]}"  # for the command's --help
        return import_module(f"chargpt.commands.{COMMANDS[argv[0]][0]}").main(argv[1:])
    else:
        raise UserError(f"There is no command {argv[0]!r}. The commands: {', '.join(COMMANDS)}.")
    return None


def main() -> None:
    launch(dispatch)


if __name__ == "__main__":
    main()
