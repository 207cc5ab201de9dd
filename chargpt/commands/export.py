"""Write a GPT as a web page to share, or for Hugging Face, ONNX, llama.cpp or miniLLM."""

from collections.abc import Sequence
from pathlib import Path

from chargpt.cli import Parser, say, verbatim_text
from chargpt.corpus.locations import paths_of
from chargpt.errors import EditedModelError, UserError
from chargpt.files import as_private_as, refuse_to_replace
from chargpt.formats.clearance import LIMITS, require_clearance
from chargpt.formats.huggingface import export_huggingface
from chargpt.formats.llamacpp import export_gguf
from chargpt.formats.mllm import export_mllm
from chargpt.formats.onnxfile import export_onnx
from chargpt.loaded import KINDS, LanguageModel
from chargpt.monitor.verdict import verdict_on
from chargpt.ownership import BEST, LAST, refuse_to_replace_input
from chargpt.page.sharing import TITLE, export_page
from chargpt.restoring import restore_model
from chargpt.storage.checkpoint import load_checkpoint
from chargpt.storage.folders import find_checkpoint, run_of

LONGEST_TITLE = 200
EXPORTERS = {
    "hf": export_huggingface,
    "onnx": export_onnx,
    "gguf": export_gguf,
    "mllm": export_mllm,
}


def make_parser() -> Parser:
    parser = Parser(__doc__, verbatim=["--title"])
    parser.add_checkpoint_argument()
    parser.add_current_code_argument()
    parser.add_argument(
        "--format", required=True, choices=["html", *EXPORTERS], help="What to write."
    )
    parser.add_argument(
        "--out", required=True, type=Path, help="The file to write, or for hf the folder."
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace what is at --out.")
    parser.add_argument(
        "--title", type=verbatim_text, help=f"For html: the page's title. (default: {TITLE})"
    )
    parser.add_argument(
        "--text-is-public",
        action="store_true",
        help="Anyone may read the training text, so skip the test for reciting it.",
    )
    return parser


def main(argv: Sequence[str]) -> None:
    arguments = make_parser().parse_args(argv)
    title = TITLE if arguments.title is None else " ".join(arguments.title.split())
    if arguments.title is not None and arguments.format != "html":
        raise UserError("--title is for --format html.")
    if not 0 < len(title) <= LONGEST_TITLE:
        raise UserError(f"--title takes 1 to {LONGEST_TITLE} characters, not {len(title):,}.")

    path = find_checkpoint(arguments.checkpoint)
    checkpoint = load_checkpoint(path)
    corpus = paths_of((*checkpoint.settings.data, *checkpoint.settings.val_data))
    inputs = [path, path.with_name(BEST), path.with_name(LAST), *corpus]
    refuse_to_replace_input(arguments.out, inputs, "--out")
    if not issubclass(kind := KINDS[checkpoint.settings.task], LanguageModel):
        raise UserError(
            f"Only a GPT can be exported, and this model has task = {checkpoint.settings.task}. "
            "Any text preset fits html, hf and onnx."
        )
    if arguments.format == "html" and arguments.out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out must end in .html, not {arguments.out.name!r}.")
    refuse_to_replace(arguments.out, arguments.overwrite, folder=arguments.format == "hf")
    checked = not arguments.current_code
    lm = kind(path, checkpoint, restore_model(checkpoint, check=checked))
    public = arguments.text_is_public or require_clearance(checkpoint, lm, checked)
    if run := run_of(path):
        say(f"Exporting step {checkpoint.state.get('step', 0):,} of {run}.\n{verdict_on(run)}")
    try:
        with as_private_as([path], arguments.out):
            if arguments.format == "html":
                export_page(lm, arguments.out, title, public)
            else:
                EXPORTERS[arguments.format](lm, arguments.out)
    except EditedModelError as error:
        raise UserError(f"{error}\n--format hf carries model.py itself, edits and all.") from None
    say(f"Wrote {arguments.out}" + ("" if public else f"\n{LIMITS}"))
