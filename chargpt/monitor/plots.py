"""Loss curves, as a picture and as text."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from chargpt.files import write_atomically
from chargpt.storage.metrics import Record, only_rough, series, without_rough

log = logging.getLogger(__name__)


@contextmanager
def figure(path: Path | BinaryIO, width: float, height: float) -> Iterator[Any]:
    """A figure that is saved when the block ends. Its labels are plain text, `$` and all."""
    import matplotlib  # here, because it takes a second to import
    from matplotlib.figure import Figure

    style = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        canvas, image = Figure(figsize=(width, height), dpi=110), io.BytesIO()
        canvas.subplots_adjust(left=0.75 / width, right=0.98, bottom=0.13, top=0.92)
        yield canvas
        canvas.savefig(image, format="png")
    if isinstance(path, Path):
        write_atomically(path, image.getvalue())
    else:
        path.write(image.getvalue())


@contextmanager
def optional(name: str) -> Iterator[None]:
    """A plot that fails, for whatever reason, must not fail the run."""
    try:
        yield
    except Exception as error:
        log.warning(f"{name} could not be drawn. {type(error).__name__}: {error}")


def lettering(text: str, otherwise: str) -> dict[str, Any]:
    """Arguments that draw a user's text in a font that has its characters, or else another text."""
    from matplotlib import font_manager

    installed = font_manager.fontManager.ttflist
    upright = (font for font in installed if font.style == "normal" and font.weight == 400)
    paths = [font_manager.findfont("DejaVu Sans"), *sorted({font.fname for font in upright})]
    for path in (path for path in paths if "LastResort" not in path):  # that one is all boxes
        with suppress(OSError, RuntimeError):
            known = font_manager.get_font(path).get_charmap()
            if all(ord(character) in known and character.isprintable() for character in text):
                return {"label": text, "fontproperties": Path(path)}
    return {"label": otherwise}


def loss_picture(title: str, records: list[Record], baseline: tuple[str, float]) -> bytes:
    """A PNG; empty if it can't be drawn."""
    plot_losses(image := io.BytesIO(), title, records, baseline)
    return image.getvalue()


def plot_losses(
    path: Path | BinaryIO, title: str, records: list[Record], baseline: tuple[str, float]
) -> None:
    with optional("The loss curve"), figure(path, 7, 4) as canvas:
        axes = canvas.subplots()
        axes.axhline(baseline[1], color="gray", ls="--", label=f"{baseline[0]} = {baseline[1]:.3f}")
        styles = {"train": "C0-", "validation": "C1o-", "validation, a rough look": "C1x"}
        for (label, style), points in zip(styles.items(), _curves(records), strict=True):
            if points:
                axes.plot(*zip(*points, strict=True), style, ms=4, lw=1.2, label=label)
        axes.set_title(**lettering(title, "Training run"), size="large")
        axes.set(xlabel="step", ylabel="loss")
        axes.legend(frameon=False, loc="upper right", bbox_to_anchor=(1, 0.92))


def _curves(records: list[Record]) -> tuple[list[tuple[float, Any]], ...]:
    """Training, validation, and the rough evaluations, which are of less text."""
    validation = (series(kept(records), "val_loss") for kept in (without_rough, only_rough))
    return series(records, "train_loss"), *validation


def text_curve(records: list[Record], width: int = 56, height: int = 8) -> str:
    """The losses in ASCII, which any terminal can show."""
    train, validation, _ = _curves(records)
    if not train:
        return ""
    last_step = max(step for step, _ in train + validation)
    low, high = min(v for _, v in train + validation), max(v for _, v in train + validation)
    columns = np.linspace(train[0][0], last_step, width)
    line = zip(columns, np.interp(columns, *np.array(train).T), strict=True)
    grid = [[" "] * width for _ in range(height)]
    for points, mark in ((line, "."), (validation, "o")):
        for step, loss in points:
            row = round((high - loss) / (high - low or 1) * (height - 1))
            grid[row][round(step / last_step * (width - 1))] = mark
    labels = [f"{high:.3g}", *[""] * (height - 2), f"{low:.3g}"]
    rows = [f"{label:>8} |{''.join(row).rstrip()}" for label, row in zip(labels, grid, strict=True)]
    legend = ". train   o validation".center(width - 12)
    return "\n".join([*rows, f"{'':8} +{'-' * width}", f"{'':10}0{legend}step {last_step}"])
