"""What sample.py does for a person at the keyboard, before a sample and after it."""

import sys
from contextlib import suppress
from pathlib import Path

from chargpt.cli import quiet, say
from chargpt.corpus.locations import SHAKESPEARE, TINY_SHAKESPEARE
from chargpt.corpus.reading import normalise
from chargpt.errors import UserError
from chargpt.files import cache_folder
from chargpt.loaded import LanguageModel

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
    path = cache_folder() / "tinyshakespeare.txt" if source == TINY_SHAKESPEARE else Path(source)
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files)
