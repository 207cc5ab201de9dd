"""Score a model on its validation split, or on any file."""

import json
import math
import re
from collections.abc import Iterable, Sequence

from chargpt.cli import Parser, printable, say
from chargpt.corpus.tokenizers import name_tokens
from chargpt.errors import UserError
from chargpt.inference.scoring import Score
from chargpt.loaded import LanguageModel, load
from chargpt.monitor.verdict import describe_copies
from chargpt.options import SWITCH, separator, template
from chargpt.training.hardware import keep_freed_memory
from chargpt.training.machine import sharing_cores

READING = ("column", "template", "separator", "whole_files", "header", "raw")
AS_IN_TRAINING = "As in training, for --data."


def make_parser() -> Parser:
    parser = Parser(__doc__, verbatim=("--separator", "--template"))
    add = parser.add_argument
    parser.add_checkpoint_argument()
    parser.add_current_code_argument()
    add("--data", nargs="+", metavar="PATH", help="Score these files, and not the validation text.")
    add("--encoding", default="auto", help="The encoding of --data.")
    add("--column", nargs="+", metavar="NAME", help="The column of --data to read.")
    add("--template", type=template, metavar="TEXT", help=AS_IN_TRAINING)
    add("--whole-files", **SWITCH, help=AS_IN_TRAINING)
    add("--separator", type=separator, metavar="TEXT", help=AS_IN_TRAINING)
    add("--header", choices=("auto", "yes", "no"), help=AS_IN_TRAINING)
    add("--raw", **SWITCH, help=AS_IN_TRAINING)
    add("--each", action="store_true", help="Score each line or item of --data, in order.")
    add("--per-token", action="store_true", help="Give each token with its log-probability.")
    add("--stride", type=int, metavar="N", help="Start windows N tokens apart, for more context.")
    parser.add_beam_size_argument()
    parser.add_device_argument()
    add("--json", action="store_true", help="Print JSON: an object, or one for each row.")
    return parser


@sharing_cores()
def main(argv: Sequence[str]) -> None:
    arguments = make_parser().parse_args(argv)

    model = load(arguments.checkpoint, arguments.device, current_code=arguments.current_code)
    if arguments.beam_size != 1 and "beam_size" not in model.scoring_options:
        raise UserError("--beam-size is for encoder-decoders. Leave it out.")
    in_rows = arguments.each or arguments.per_token
    if (in_rows or arguments.stride is not None) and "stride" not in model.scoring_options:
        raise UserError("--each, --per-token and --stride are for models of text or lists.")
    if arguments.each and arguments.per_token:
        raise UserError("Pass --each for a row for each item, or --per-token for each token.")
    method = {name: getattr(arguments, name) for name in model.scoring_options}
    reading = {name: value for name in READING if (value := getattr(arguments, name)) is not None}
    keep_freed_memory()
    if arguments.each and isinstance(model, LanguageModel):
        if not arguments.data:
            raise UserError("--each scores the lines or items of a file. Pass that as --data.")
        if not (items := model.items_in(arguments.data, arguments.encoding, **reading)):
            raise UserError(f"There is nothing to score in {', '.join(arguments.data)}.")
        scores = zip(items, model.score_each(items, arguments.stride), strict=True)
        return print_json_lines(scores) if arguments.json else print_table(scores)
    if reading and not arguments.data:
        flag = next(iter(reading)).replace("_", "-")
        raise UserError(f"--{flag} says how to read --data. Pass that too.")
    if arguments.per_token and isinstance(model, LanguageModel):
        texts = arguments.data and model.texts_in(arguments.data, arguments.encoding, **reading)
        return print_tokens(model.log_probs(texts, arguments.stride), arguments.json)
    if arguments.data:
        score = model.score_files(arguments.data, arguments.encoding, **method, **reading)
    else:
        score = model.score_validation(**method)

    figures = model.figures(score)
    if arguments.json:
        print(json.dumps(figures))
        return
    say(f"{model.path} on {', '.join(arguments.data or ['its validation split'])}")
    for name, value in figures.items():
        if not name.startswith("unknown") and name not in ("left_out", "seen"):
            print(
                f"  {name:18}{value:.5g}" if isinstance(value, float) else f"  {name:18}{value:,}"
            )
    if score.unknown:
        lacking = f"{figures['unknown']:,} characters that the model lacks"
        print(f"{lacking} each cost a blind guess: {name_tokens(score.unknown)}")
    if copies := describe_copies(score.validation):
        print(copies)


def print_tokens(tokens: Iterable[tuple[str, float]], as_json: bool) -> None:
    if not as_json:
        print(f"{'logprob':>8}  token")
    for token, logprob in tokens:
        row = json.dumps({"token": token, "logprob": logprob})
        print(row if as_json else f"{logprob:8.3f}  {printable(repr(token))}")


def print_json_lines(scores: Iterable[tuple[str, Score]]) -> None:
    for text, score in scores:
        figures = score.to_json().items()
        known = {
            k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in figures
        }
        print(json.dumps({"text": text} | known))


def print_table(scores: Iterable[tuple[str, Score]]) -> None:
    """A row is one line, and begins with its loss, so that `sort -g` ranks them."""
    print(f"{'loss':>7}  {'bits/char':>9}  text")
    for text, score in scores:
        figures = (
            f"{n if score.tokens else math.inf:.3f}" for n in (score.loss, score.bits_per_char)
        )
        mark = f"  (unknown: {name_tokens(score.unknown)})" if score.unknown else ""
        line = printable(re.sub("[\n\u2028\u2029]", r"\\n", text))
        print("{:>7}  {:>9}  {}{}".format(*figures, line, mark))
