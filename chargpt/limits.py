"""The most that chargpt takes. docs/reference.md lists these, with their comments."""

from collections.abc import Iterable, Iterator

from chargpt.errors import UserError

MEGABYTE = 10**6
HELD_BYTES = 500 * MEGABYTE  # bytes in the files of a list or of pairs
ITEMS = 10_000_000  # items in a list, or pairs
SCORED_BYTES = 200 * MEGABYTE  # bytes for `eval --data`
JSON_BYTES = 100 * MEGABYTE  # bytes in one JSON value, or in one row of a table
DOCUMENT_BYTES = 500 * MEGABYTE  # bytes in one document, mailbox or zip archive, once unpacked
ARCHIVE_FILES = 100_000  # files in one zip archive
WEB_PAGE_CHARACTERS = 50_000_000  # characters in one web page
UPLOADED_BYTES = 100 * MEGABYTE  # bytes in the files that are dropped into the lab at once
UPLOADED_FILES = 1000  # files that are dropped into the lab at once
SAMPLES = 10_000  # samples at once
BEAM_SIZE = 256  # outputs for `--beam-size` to search among
COMPARED_RUNS = 1000  # runs in one comparison
ONNX_PARAMETERS = 500_000_000  # parameters in an ONNX file
PAGE_PARAMETERS = 12_000_000  # parameters of a model in a page


def require_at_most(limit: int, amount: int, what: str, cure: str) -> None:
    """`what` has a {} for the amount."""
    if amount > limit:
        raise UserError(f"{what.replace('{}', f'{amount:,}')}, and the limit is {limit:,}. {cure}")


def bounded(texts: Iterable[str], limit: int, name: object, cure: str) -> Iterator[str]:
    """For a packed file, whose size on disk says little."""
    length = 0
    for text in texts:
        length += len(text)
        require_at_most(limit, length, f"{name} unpacks to {{}} characters or more", cure)
        yield text
