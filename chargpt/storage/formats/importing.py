"""Turn a miniLLM model file or a nanoGPT checkpoint into a chargpt checkpoint."""

from collections.abc import Sequence
from pathlib import Path

from chargpt.cli import Parser, say
from chargpt.errors import DivergedError, UserError
from chargpt.files import command_line, refuse_to_replace
from chargpt.ownership import refuse_to_replace_input
from chargpt.storage.checkpoint import check_sizes, save_checkpoint
from chargpt.storage.formats.mllm import import_mllm, vocabulary_path
from chargpt.storage.formats.nanogpt import import_nanogpt
from chargpt.storage.witness import take_witness
from chargpt.tasks.base import Task


def main(argv: Sequence[str]) -> None:
    parser = Parser(__doc__, usage="%(prog)s FILE [options]")
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="An MLLM file, or nanoGPT's ckpt.pt.")
    add("--meta", type=Path, help="The vocabulary: nanoGPT's meta.pkl, or a JSON list.")
    add("--out", type=Path, metavar="CKPT", help="(default: FILE, ending in .safetensors)")
    add("--overwrite", action="store_true", help="Replace what is at --out.")
    arguments = parser.parse_args(argv)

    try:
        with open(arguments.file, "rb") as file:
            pytorch = file.read(2) in (b"PK", b"\x80\x02")  # a zip archive, or the older pickle
        checkpoint = (import_nanogpt if pytorch else import_mllm)(arguments.file, arguments.meta)
    except OSError as error:
        raise UserError(f"Could not read {error.filename}: {error.strerror}.") from None
    check_sizes(checkpoint, arguments.file)
    inputs = Task.trial_inputs(checkpoint.settings, checkpoint.vocabulary)
    checkpoint.witness = take_witness(checkpoint.build_model(), inputs)
    out = arguments.out or arguments.file.with_suffix(".safetensors")
    given = arguments.file, arguments.meta or vocabulary_path(arguments.file)
    refuse_to_replace_input(out, given, "--out")
    refuse_to_replace(out, arguments.overwrite)
    try:
        save_checkpoint(checkpoint, out)
    except DivergedError as error:
        raise UserError(f"{arguments.file} holds a broken model: {error}") from None
    say(f"Wrote {out}\nSample:  {command_line('sample', '--checkpoint', out)}")
