"""Score a model on its validation split, or on any file."""

import json
from collections.abc import Sequence

from chargpt.cli import Parser, say
from chargpt.corpus.tokenizers import name_tokens
from chargpt.errors import UserError
from chargpt.loaded import PointsModel, Translator, load
from chargpt.options import boolean, separator
from chargpt.training.hardware import keep_freed_memory

READING = ("column", "separator", "header", "raw")


def main(argv: Sequence[str]) -> None:
    parser = Parser(__doc__, verbatim=("--separator",))
    add = parser.add_argument
    parser.add_checkpoint_argument()
    add("--data", nargs="+", metavar="PATH", help="Score all of this, not the validation split.")
    add("--encoding", default="auto", help="The encoding of --data.")
    add("--column", nargs="+", metavar="NAME", help="As in training, for --data; and so are:")
    add("--separator", type=separator, metavar="TEXT")
    add("--header", choices=("auto", "yes", "no"))
    add("--raw", type=boolean, nargs="?", const=True, metavar="true|false")
    add("--beam-size", type=int, default=1, help="Encoder-decoders: 1 is greedy. (default: 1)")
    add("--device", default="cpu", help="cpu, mps, cuda or auto. (default: cpu)")
    add("--json", action="store_true", help="Print one JSON object.")
    arguments = parser.parse_args(argv)

    model = load(arguments.checkpoint, device=arguments.device)
    search = {"beam_size": arguments.beam_size} if isinstance(model, Translator) else {}
    if not search and arguments.beam_size != 1:
        raise UserError("--beam-size is for encoder-decoders. Leave it out.")
    reading = {name: value for name in READING if (value := getattr(arguments, name)) is not None}
    keep_freed_memory()
    if arguments.data:
        score = model.score_files(arguments.data, arguments.encoding, **search, **reading)
    elif reading:
        raise UserError(f"--{next(iter(reading))} says how to read --data. Pass that too.")
    else:
        score = model.score_validation(**search)

    figures = score.to_json()
    if isinstance(model, PointsModel):  # a squared error has no bits or perplexity
        figures = {"loss": score.loss, "baseline_loss": model.training_task().baseline[1]}
    if arguments.json:
        print(json.dumps(figures))
        return
    say(f"{model.path} on {', '.join(arguments.data or ['its validation split'])}")
    for name, value in figures.items():
        if not name.startswith("unknown"):
            print(
                f"  {name:18}{value:.5g}" if isinstance(value, float) else f"  {name:18}{value:,}"
            )
    if score.unknown:
        print(f"Left out {figures['unknown']:,} unknown characters: {name_tokens(score.unknown)}")
