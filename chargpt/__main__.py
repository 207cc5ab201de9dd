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
from chargpt.startup import use_code

COMMANDS = {
    "train": ("train", "train a model"),
    "sample": ("commands.sample", "write or translate text with one"),
    "eval": ("commands.evaluate", "score its validation split, or any file"),
    "data": ("commands.data", "show what training would read"),
    "runs": ("commands.runs", "list your runs"),
    "compare": ("commands.compare", "judge an edit, or compare settings, over several seeds"),
    "report": ("commands.report", "show runs in one HTML file"),
    "check": ("commands.check", "check the architectures' symmetries"),
    "export": ("commands.export", "write a model as a web page, or for another program"),
    "import": ("commands.importing", "read a GPT-2, nanoGPT or miniLLM model"),
}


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
        return import_module(f"chargpt.{COMMANDS[argv[0]][0]}").main(argv[1:])
    else:
        raise UserError(f"There is no command {argv[0]!r}. The commands: {', '.join(COMMANDS)}.")
    return None


def main() -> None:
    launch(dispatch)


if __name__ == "__main__":
    main()
