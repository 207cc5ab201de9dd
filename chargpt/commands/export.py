"""Write a GPT as a web page to share, or for Hugging Face, ONNX, llama.cpp or miniLLM."""

from collections.abc import Sequence
from pathlib import Path

from chargpt.cli import Parser, say
from chargpt.errors import EditedModelError, UserError
from chargpt.files import refuse_to_replace
from chargpt.formats.huggingface import export_huggingface
from chargpt.formats.llamacpp import export_gguf
from chargpt.formats.mllm import export_mllm
from chargpt.formats.onnxfile import export_onnx
from chargpt.loaded import LanguageModel
from chargpt.ownership import BEST, LAST, refuse_to_replace_input
from chargpt.page.sharing import export_page
from chargpt.storage.checkpoint import load_checkpoint
from chargpt.storage.folders import find_checkpoint

EXPORTERS = {
    "hf": export_huggingface,
    "onnx": export_onnx,
    "gguf": export_gguf,
    "mllm": export_mllm,
}


def main(argv: Sequence[str]) -> None:
    parser = Parser(__doc__)
    parser.add_checkpoint_argument()
    parser.add_argument("--format", required=True, choices=["html", *EXPORTERS])
    parser.add_argument(
        "--out", required=True, type=Path, help="A folder for hf; otherwise a file."
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace what is at --out.")
    arguments = parser.parse_args(argv)

    path = find_checkpoint(arguments.checkpoint)
    checkpoint = load_checkpoint(path)
    corpus = map(Path, (*checkpoint.settings.data, *checkpoint.settings.val_data))
    inputs = [path, path.with_name(BEST), path.with_name(LAST), *corpus]
    refuse_to_replace_input(arguments.out, inputs, "--out")
    if checkpoint.settings.task not in ("text", "lines"):
        raise UserError(
            f"Only a GPT can be exported, and this model has task = {checkpoint.settings.task}. "
            "Any text preset fits html, hf and onnx."
        )
    if arguments.format == "html" and arguments.out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out must end in .html, not {arguments.out.name!r}.")
    refuse_to_replace(arguments.out, arguments.overwrite, folder=arguments.format == "hf")
    try:
        if arguments.format == "html":
            export_page(LanguageModel(path, checkpoint), arguments.out)
        else:
            EXPORTERS[arguments.format](checkpoint, arguments.out)
    except EditedModelError as error:
        raise UserError(f"{error}\n--format hf carries model.py itself, edits and all.") from None
    say(f"Wrote {arguments.out}")
