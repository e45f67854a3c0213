"""A few numbers for each step, which outlive the segment that held its events.

The journal has them in its file `steps`, and a segment that is summarized there has a file `summarized`. The trace has
them in its metadata, if any segment was dropped. `analysis/history/summaries.py` works them out.
"""

import base64
import contextlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from dispatchdbg.model.names import TensorRole
from dispatchdbg.store.limits import Malformed

ROLES = (TensorRole.LOSS, TensorRole.PARAMETER, TensorRole.GRADIENT, TensorRole.ACTIVATION)
# Over all of a step's tensors that have the role, which is given by its position in ROLES.
ROW = np.dtype([("step", "<i8"), ("role", "u1"), *((name, "<f4") for name in ("min", "max", "abs_mean", "nan", "inf"))])
_MOST_LOSSES = 100_000
_BYTES_OF_BUDGET = 800  # of max_size, for each loss that is kept
_LOSSES_PER_OTHER = 5

Rows = npt.NDArray[Any]


def is_summarized(segment: Path) -> bool:
    return (segment / "summarized").exists()


def ask_for_summaries(journal: Path) -> None:
    """Segments will soon be dropped. Most recordings never come to that, and the watcher need not summarize them."""
    (journal / "crowded").touch()


def are_wanted(journal: Path) -> bool:
    return (journal / "crowded").exists()


def add(segment: Path, rows: Rows, max_size: int) -> None:
    """The watcher and the recorder may both add one segment's rows. A reader drops the repeats."""
    path = segment.parent / "steps"
    with path.open("ab", buffering=0) as file:
        file.write(rows.tobytes())
        size = file.tell()
    with contextlib.suppress(FileNotFoundError):  # it was dropped meanwhile
        (segment / "summarized").touch()
    if size > 3 * _most_losses(max_size) * ROW.itemsize:
        partial = path.with_name(f"steps.{os.getpid()}")
        partial.write_bytes(_read(path, max_size).tobytes())
        partial.replace(path)


def _most_losses(max_size: int) -> int:
    return min(_MOST_LOSSES, max_size // _BYTES_OF_BUDGET + _LOSSES_PER_OTHER)


def _read(path: Path, max_size: int) -> Rows:
    data = path.read_bytes()
    rows = np.unique(np.frombuffer(data, f"V{ROW.itemsize}", len(data) // ROW.itemsize)).view(ROW)
    most = [_most_losses(max_size) // (1 if role == TensorRole.LOSS else _LOSSES_PER_OTHER) for role in ROLES]
    return np.concatenate([_thinned(rows[rows["role"] == role], limit) for role, limit in enumerate(most)])


def _thinned(rows: Rows, most: int) -> Rows:
    """Of each few steps the worst one stays, so a spike does."""
    rows, bits = rows[np.argsort(rows["step"])], 0
    if len(rows) <= most:
        return rows
    while np.count_nonzero(np.diff(rows["step"] >> bits)) >= most and bits < 63:
        bits += 1
    worst = np.where(rows["nan"] + rows["inf"] > 0, np.inf, np.maximum(-rows["min"], rows["max"]))
    rows = rows[np.lexsort((-worst, rows["step"] >> bits))]
    return rows[np.unique(rows["step"] >> bits, return_index=True)[1]]


def as_text(journal: Path, max_size: int) -> str:
    """For `RunInfo.step_summaries`."""
    path = journal / "steps"
    return base64.b64encode(_read(path, max_size).tobytes()).decode() if path.exists() else ""


def from_text(text: str) -> Rows:
    try:
        rows = np.frombuffer(base64.b64decode(text, validate=True), ROW)
    except ValueError:
        raise Malformed("its summaries of dropped steps cannot be read") from None
    if (rows["role"] >= len(ROLES)).any() or (rows["step"] < 0).any() or not (rows["nan"] + rows["inf"] >= 0).all():
        raise Malformed("a summary of a dropped step has an unknown role, or a negative number")
    return rows
