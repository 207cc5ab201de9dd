"""Make a checkpoint from a pretrained model, a nanoGPT checkpoint or a miniLLM model file."""

from collections.abc import Sequence
from pathlib import Path

from chargpt.cli import Parser, command_line, say
from chargpt.errors import DivergedError, UserError
from chargpt.files import as_private_as, refuse_to_replace
from chargpt.formats.hub import HUB, import_pretrained, name_or_folder
from chargpt.formats.imported import import_nanogpt
from chargpt.formats.mllm import import_mllm, vocabulary_path
from chargpt.ownership import refuse_to_replace_input
from chargpt.restoring import check_sizes, restore_model, with_stock_reference
from chargpt.storage.checkpoint import Checkpoint, save_checkpoint


def make_parser() -> Parser:
    parser = Parser(__doc__, usage="%(prog)s FILE [options]")
    add = parser.add_argument
    add("file", metavar="FILE", help=f"An MLLM file, nanoGPT's ckpt.pt, {HUB}NAME or {HUB}FOLDER.")
    add("--meta", type=Path, help="The vocabulary: nanoGPT's meta.pkl, or a JSON list.")
    add("--out", type=Path, help="The file to write. (default: FILE, ending in .safetensors)")
    add("--overwrite", action="store_true", help="Replace what is at --out.")
    return parser


def main(argv: Sequence[str]) -> None:
    arguments = make_parser().parse_args(argv)

    source = Path(name_or_folder(arguments.file))
    if not arguments.file.startswith(HUB):
        checkpoint = _read_file(source, arguments.meta)
        out = arguments.out or source.with_suffix(".safetensors")
        given = [source, arguments.meta or vocabulary_path(source)]
    elif arguments.meta:
        raise UserError("A pretrained model brings its own vocabulary. Leave out --meta.")
    else:
        checkpoint, given = import_pretrained(arguments.file), list(source.glob("*"))
        out = arguments.out or Path(f"{source.resolve().name}.safetensors")
    check_sizes(checkpoint, source)
    refuse_to_replace_input(out, given, "--out")
    refuse_to_replace(out, arguments.overwrite)
    restore_model(checkpoint)  # which checks the weights' shapes
    try:
        if not checkpoint.reference:  # a pretrained model comes with its own
            checkpoint = with_stock_reference(checkpoint)
        with as_private_as(given, out):
            save_checkpoint(checkpoint, out)
    except DivergedError as error:
        raise UserError(f"{arguments.file} holds a broken model: {error}") from None
    say(f"Wrote {out}\nSample:  {command_line('sample', '--checkpoint', out)}")


def _read_file(path: Path, meta: Path | None) -> Checkpoint:
    if path.is_dir():
        raise UserError(f"{path} is a folder. If transformers saved it, name it as {HUB}{path}.")
    try:
        with open(path, "rb") as file:
            pytorch = file.read(2) in (b"PK", b"\x80\x02")  # a zip archive, or the older pickle
        return (import_nanogpt if pytorch else import_mllm)(path, meta)
    except OSError as error:
        raise UserError(f"Could not read {error.filename}: {error.strerror}.") from None
