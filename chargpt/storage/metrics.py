"""metrics.jsonl and samples.txt: what a run has done so far."""

import json
import math
from pathlib import Path
from typing import Any

from chargpt import files
from chargpt.errors import UserError
from chargpt.files import reporting_write_errors, write_atomically

Record = dict[str, Any]
ROUGH = "glimpse"  # the `val_scope` of an early evaluation, on a small subset


def read_records(path: Path) -> list[Record]:
    """Every whole line. A run that was killed may have left half of one at the end."""
    return [record for line in _lines(path) if (record := _record(line))]


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines(keepends=True) if path.exists() else []


def _record(line: bytes) -> Record | None:
    """None for a line that a run did not write: people add notes of their own."""
    try:
        record = json.loads(line)
        numbered = type(record["step"]) is int and isinstance(record["elapsed"], int | float)
    except (ValueError, LookupError, TypeError):
        return None
    return record if numbered else None


def _is_torn(line: bytes) -> bool:
    """By a kill, or by a power cut, which can leave zeros."""
    return b"\0" in line or (
        not line.endswith(b"\n") and line.startswith(b'{"step": '[: len(line)])
    )


def without_rough(records: list[Record]) -> list[Record]:
    """For comparing validation losses, which must then be measured on the same text."""
    return [record for record in records if record.get("val_scope") != ROUGH]


def only_rough(records: list[Record]) -> list[Record]:
    return [record for record in records if record.get("val_scope") == ROUGH]


def series(records: list[Record], key: str, against: str = "step") -> list[tuple[float, Any]]:
    """(step, value) points. The validation curve's last point stays on the others' subset."""
    steady = "subset_val_loss" if key == "val_loss" else key
    return [(r[against], r.get(steady, r[key])) for r in records if r.get(key) is not None]


def best_loss(records: list[Record]) -> float | None:
    """On the whole split, once the run has finished; until then, the lowest evaluation."""
    losses = [loss for _, loss in series(without_rough(records), "val_loss")]
    return records[-1].get("best_val_loss", min(losses, default=None)) if records else None


def best_step(records: list[Record]) -> int | None:
    """The step of `best_loss`."""
    points = series(without_rough(records), "val_loss")
    lowest = min(points, key=lambda point: point[1], default=(None,))
    return records[-1].get("best_step", lowest[0]) if records else None


def held_out_of(records: list[Record]) -> Record:
    """What the run was scored on: see Task.held_out. Before format 4, that was not logged."""
    return next((r["validation"] for r in reversed(records) if "validation" in r), {})


class MetricsLog:
    def __init__(self, metrics: Path, samples: Path, last_step: int) -> None:
        """Records past `last_step` are dropped: the run is about to take those steps again."""
        self.metrics, self.samples = metrics, samples
        self.records = [record for record in read_records(metrics) if record["step"] <= last_step]
        for record in self.records:
            record.pop("ended", None)  # the run goes on after all
        for record in self.records[-1:]:
            record.pop("extended", None)
        others = [line for line in _lines(metrics) if not _record(line)]
        self._notes = b"".join(line.rstrip() + b"\n" for line in others if not _is_torn(line))
        self.rewrite()
        self._board: Any = None

    def open_board(self, last_step: int) -> None:
        self._board = tensorboard_writer()(self.metrics.parent, purge_step=last_step + 1)
        for record in self.records if not last_step else ():  # a first one may have had to wait
            self._show_on_board(record)

    def move_to(self, folder: Path) -> None:
        self.metrics, self.samples = folder / self.metrics.name, folder / self.samples.name

    def append(self, record: Record) -> None:
        self.records.append(record)
        # An evaluation is followed by a save, which must not reach the disk before its record.
        _append(self.metrics, _line(record), sync="val_loss" in record)
        _append(self.samples, _sample_entry(record), sync=False)
        if self._board:
            self._show_on_board(record)

    def amend_last(self, values: Record) -> None:
        self.records[-1] |= values
        self.rewrite()

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _show_on_board(self, record: Record) -> None:
        for name, value in record.items():
            for layer, number in value.items() if isinstance(value, dict) else [("", value)]:
                if isinstance(number, float):
                    self._board.add_scalar(f"{name}/{layer}".rstrip("/"), number, record["step"])

    def rewrite(self) -> None:
        write_atomically(self.metrics, "".join(map(_line, self.records)).encode() + self._notes)
        write_atomically(self.samples, "".join(map(_sample_entry, self.records)))


def tensorboard_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise UserError("--tensorboard needs its package: pip install tensorboard") from None
    return SummaryWriter


def _finite(value: Any) -> Any:
    """JSON has no NaN, and float16's skipped steps have no gradient norm."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _line(record: Record) -> str:
    return json.dumps(_finite(record)) + "\n"


def _sample_entry(record: Record) -> str:
    return f"--- step {record['step']} ---\n{record['sample']}\n\n" if record.get("sample") else ""


def _append(path: Path, text: str, sync: bool) -> None:
    if text:
        with reporting_write_errors(path), open(path, "ab") as file:
            file.write(text.encode())
            if sync:
                file.flush()
                files.sync(file.fileno())
