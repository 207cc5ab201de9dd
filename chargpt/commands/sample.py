"""Write text with a trained model, as in `python sample.py --prompt "Romeo."`."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from chargpt.cli import Parser, quiet, say, verbatim_text, write
from chargpt.corpus.locations import SHAKESPEARE, TINY_SHAKESPEARE, paths_of
from chargpt.corpus.reading import normalise
from chargpt.corpus.textfile import TextFile
from chargpt.errors import UserError
from chargpt.files import cache_folder
from chargpt.inference.filters import Sampling
from chargpt.inference.generation import joined
from chargpt.inference.inspection import sampling_flaw
from chargpt.inference.search import SearchInterrupted
from chargpt.loaded import USUAL_LENGTH, LanguageModel, ListModel, Translator, load
from chargpt.options import SWITCH, boolean
from chargpt.training.machine import sharing_cores

SEPARATOR = "\n---------------\n"
LIST_ITEMS = 20
# The flags that a LanguageModel takes.
OPTIONS = ("stop", "ban", "seed", "cache", "only_new", "match", *vars(Sampling()))


def write_text(lm: LanguageModel, prompt: str, arguments: argparse.Namespace) -> None:
    """The first sample appears as it is drawn; the others, drawn in the same batch, follow it."""
    with _keeping_what_was_found(prompt, arguments):
        steps = start_sampling(lm, prompt, arguments, usual_count=1)
    write(shown := prompt if getattr(arguments, "echo", True) else "")
    drawn = []
    for pieces in steps:
        write(pieces[0])
        drawn.append(pieces)
    texts = joined(iter(drawn))
    for text in texts[1:]:
        write(SEPARATOR + shown + text)
    write("\n")
    remark_on_copying(lm, texts)


def write_items(lm: ListModel, prompts: list[str], arguments: argparse.Namespace) -> None:
    if any(len(lm.tokenizer.encode(prompt)) >= lm.item_limit for prompt in prompts):
        raise UserError(f"This model's items have under {lm.item_limit} {lm.tokenizer.unit}s.")
    answers, items = bool(lm.settings.answer_after), []
    for prompt in prompts:
        count = 1 if answers or prompts[1:] else LIST_ITEMS
        with _keeping_what_was_found(prompt, arguments):
            ends = joined(start_sampling(lm, prompt, arguments, count))
        _write_samples(prompt, ends, arguments)
        items += [prompt + end for end in ends]
    whole = not getattr(arguments, "stop", None)  # a start can't be looked up
    if lm.knows_its_items and whole and not answers:
        new = sum(lm.is_new(items))
        say(f"{new} of {len(items)} are new: not in the training file.", sys.stderr)


@contextmanager
def _keeping_what_was_found(prompt: str, arguments: argparse.Namespace) -> Iterator[None]:
    try:
        yield
    except SearchInterrupted as interruption:
        _write_samples(prompt, interruption.found, arguments)
        raise


def _write_samples(prompt: str, ends: list[str], arguments: argparse.Namespace) -> None:
    shown = [prompt + end for end in ends] if getattr(arguments, "echo", True) else ends
    write((SEPARATOR if any("\n" in item for item in shown) else "\n").join(shown) + "\n")


def start_sampling(
    lm: LanguageModel, prompt: str, arguments: argparse.Namespace, usual_count: int
) -> Iterator[list[str]]:
    count = usual_count if arguments.num_samples is None else arguments.num_samples
    options = {name: value for name, value in vars(arguments).items() if name in OPTIONS}
    return lm.stream_batch(prompt, count, arguments.max_new_tokens, **options)


def write_translations(translator: Translator, prompt: str, arguments: argparse.Namespace) -> None:
    if not prompt.strip():
        raise UserError("This model translates: pass --prompt, --prompt-file or --interactive.")
    sources = prompt.removesuffix("\n").split("\n")
    for flag in ("only_new", "match", "no_repeat", "ban"):
        if getattr(arguments, flag, None):
            raise UserError(f"--{flag.replace('_', '-')} is for a GPT, and this model translates.")
    cache, length = getattr(arguments, "cache", True), arguments.max_new_tokens
    length = USUAL_LENGTH if length is None else length
    targets = translator.translate(sources, arguments.beam_size, length, cache)
    write("\n".join(targets) + "\n")


def respond(model: object, prompt: str, arguments: argparse.Namespace) -> None:
    match model:
        case Translator():
            write_translations(model, prompt, arguments)
        case LanguageModel() if arguments.beam_size != 1:
            raise UserError(
                "--beam-size is for encoder-decoders. For greedy text: --temperature 0."
            )
        case ListModel():  # where an item is one line, so is a prompt
            lines = [] if model.multiline else list(filter(str.strip, prompt.split("\n")))
            write_items(model, list(map(model.as_typed, lines or [prompt])), arguments)
        case LanguageModel():
            write_text(model, model.as_typed(prompt), arguments)
        case _:
            raise UserError("This model works on points and writes no text. Try `chargpt eval`.")


def converse(model: object, arguments: argparse.Namespace) -> None:
    end_of_input = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
    say(f"Type a prompt and press Enter. {end_of_input} ends.", sys.stderr)
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        try:
            respond(model, typed(model, verbatim_text(line).rstrip("\r\n")), arguments)
            sys.stdout.flush()
        except UserError as error:
            say(str(error), sys.stderr)


def make_parser() -> Parser:
    parser = Parser(__doc__, verbatim=("--prompt", "--stop", "--ban", "--match"))
    add, add_prompt = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add_switch = partial(add, **SWITCH)
    parser.add_checkpoint_argument()
    parser.add_current_code_argument()
    add_prompt("--prompt", type=verbatim_text, default="", help="Text to continue or translate.")
    add_prompt(
        "--prompt-file",
        type=Path,
        help="Read the prompt from a file; for a list or to translate, one on each line.",
    )
    add_prompt("--interactive", action="store_true", help="Read prompts from the keyboard.")
    add(
        "--max-new-tokens",
        type=int,
        help="How many tokens to write. (default: 500, or a whole item)",
    )
    add(
        "--num-samples", type=int, help=f"How many to write. (default: 1; for a list, {LIST_ITEMS})"
    )
    add(
        "--temperature",
        type=float,
        help="Lower is safer and duller; 0 takes the likeliest token. (default: %(default)s)",
    )
    add("--top-k", type=int, help="Choose only among this many of the likeliest tokens.")
    add(
        "--top-p",
        type=float,
        help="Choose only among the likeliest tokens whose probabilities add up to this.",
    )
    add(
        "--min-p",
        type=float,
        help="Never choose a token with under this share of the highest probability.",
    )
    add(
        "--no-repeat",
        type=int,
        metavar="N",
        help="Never repeat a stretch of this many tokens. Try 20.",
    )
    add_switch(
        "--only-new",
        default=False,
        help="For a list, write no item that its file has, and none twice.",
    )
    add(
        "--match",
        type=verbatim_text,
        metavar="REGEX",
        help="Keep only samples in which this regular expression is found.",
    )
    add_switch("--echo", default=True, help="With false, the prompt is not printed.")
    add(
        "--stop",
        type=verbatim_text,
        action="append",
        default=[],
        help="End a sample where it would write this text.",
    )
    add(
        "--ban",
        type=verbatim_text,
        action="append",
        default=[],
        metavar="TEXT",
        help="Never write this text, in any letter case. Pass it as often as you like.",
    )
    add(
        "--seed", type=int, help="The same seed gives the same text. (default: a new one each time)"
    )
    add(
        "--cache",
        type=boolean,
        metavar="true|false",
        default=True,
        help="With false, the model reads the whole text again for each token.",
    )
    parser.add_beam_size_argument()
    add("--encoding", default="auto", help="The prompt file's encoding.")
    parser.add_device_argument()
    parser.set_defaults(**vars(Sampling()))
    return parser


@sharing_cores()
def main(argv: Sequence[str]) -> None:
    arguments = make_parser().parse_args(argv)
    model = load(arguments.checkpoint, arguments.device, current_code=arguments.current_code)
    say(f"Sampling from {model.path}", sys.stderr)
    if flaw := sampling_flaw(model.model, arguments.cache):
        say(flaw, sys.stderr)
    arguments.stop = [typed(model, text) for text in arguments.stop]
    arguments.ban = [typed(model, text) for text in arguments.ban]
    if arguments.interactive:
        converse(model, arguments)
    elif arguments.prompt_file:
        respond(model, TextFile(arguments.prompt_file, arguments.encoding).read(), arguments)
    else:
        respond(model, typed(model, arguments.prompt), arguments)


# What sample.py does for a person at the keyboard, before a sample and after it -------------------

NOTABLE_SHARE = 0.25
SHORTEST_JUDGED = 100  # characters: a shorter sample is often one common phrase
AT_HAND_BYTES = 50_000_000  # a larger corpus would take longer to search than the sample took


def typed(model: object, text: str) -> str:
    r"""Text from the command line. `\n` is a line break, unless the model has a backslash."""
    if isinstance(model, LanguageModel) and r"\n" in text:
        if model.tokenizer.unknown("\\"):
            return normalise(text.replace(r"\n", "\n"))
        say(
            r"This model knows the backslash, so \n is those two characters. For a line break, "
            r"type $'a\nb' in bash or zsh, or `n in PowerShell, or use --prompt-file.",
            sys.stderr,
        )
    return normalise(text)


def remark_on_copying(lm: LanguageModel, samples: list[str]) -> None:
    if sum(map(len, samples)) < SHORTEST_JUDGED:
        return
    with quiet(), suppress(UserError, OSError):  # the corpus has moved or changed
        sources = (*lm.settings.data, *lm.settings.val_data)
        if sum(map(_size, sources)) <= AT_HAND_BYTES:
            share = lm.copied_share(samples)
            if share >= NOTABLE_SHARE:
                say(f"{share:.0%} of this is copied from the training text.", sys.stderr)


def _size(source: str) -> int:
    if source == SHAKESPEARE:
        return 0
    # Sampling must never start a download.
    downloaded = [cache_folder() / "tinyshakespeare.txt"]
    paths = downloaded if source == TINY_SHAKESPEARE else paths_of([source])
    files = (file for path in paths for file in (path.rglob("*") if path.is_dir() else [path]))
    return sum(file.stat().st_size for file in files)
