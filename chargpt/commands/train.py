"""Train a model, as in `python train.py --config shakespeare`."""

import time
from collections.abc import Sequence
from functools import partial

from chargpt import train
from chargpt.cli import Parser
from chargpt.monitor.display import Terminal
from chargpt.options import add_setting_flags, flag_values
from chargpt.run.continuation import resolve_settings
from chargpt.training.processes import join_group

FIRST_FLAGS = """\
to begin with:
  --config NAME      auto for your own text, quick to try things, or another preset or file
  --data PATH ...    the files or folders to learn from
  --max-minutes M    how long to train
  --max-iters N      or for how many steps
  --watch            follow the run in a browser
  --resume           go on with the newest run, after Ctrl-C or a crash
  --out-dir FOLDER   where to save it
  --init-from RUN    start from a trained model
  --n-layer N        how many blocks the model has
  --n-embd N         its width: wider learns more, but is slower
  --block-size N     how much text it sees at once
  --learning-rate R  how much each step changes the model
"""


def make_parser() -> Parser:
    parser = Parser(f"{__doc__}\n\n{FIRST_FLAGS}")
    parser.epilog = "The flags to begin with are at the top of this help."
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument(
        "--resume",
        action="store_true",
        help="Go on with the newest run, or with the one in --out-dir.",
    )
    existing.add_argument("--overwrite", action="store_true", help="Replace the run in --out-dir.")
    parser.add_argument("--watch", action="store_true", help="Follow the run in a browser.")
    parser.add_current_code_argument()
    add_setting_flags(parser)
    return parser


def main(argv: Sequence[str]) -> None:
    arguments, unknown = make_parser().parse_known_args(argv)
    flags = flag_values(arguments, unknown)
    resolve = partial(resolve_settings, arguments.config, flags, arguments.resume)
    display = None
    if arguments.watch:
        from chargpt.page.live import Watched  # here, to keep its server out of every start-up

        display = Watched(Terminal())
    age = time.process_time()  # so far the process has only imported, which is all CPU time
    options = {name: getattr(arguments, name) for name in ("resume", "overwrite", "current_code")}
    with join_group() as group:
        settings = group.on_main(resolve) if arguments.resume else resolve()
        train.run(settings, display=display, startup_seconds=age, **options)
