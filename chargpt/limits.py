"""The most that chargpt takes. docs/your-own-text.md has the same table."""

from collections.abc import Iterable, Iterator

from chargpt.errors import UserError

MEGABYTE = 10**6
HELD_BYTES = 500 * MEGABYTE  # of the files of a list or of pairs, which are held in memory
ITEMS = 10_000_000  # in a list, or pairs
SCORED_BYTES = 200 * MEGABYTE  # of `eval --data`
JSON_BYTES = 100 * MEGABYTE  # of one JSON value, or one line or cell of records
DOCUMENT_BYTES = 500 * MEGABYTE  # of one EPUB, DOCX, PDF or Excel file, unpacked
WEB_PAGE_CHARACTERS = 50_000_000
SAMPLES = 10_000  # drawn at once
COMPARED_RUNS = 1000
ONNX_PARAMETERS = 500_000_000
PAGE_PARAMETERS = 12_000_000  # of a model in the playground: a page of 64 MB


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
