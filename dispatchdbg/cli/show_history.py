"""A history as `show --history` prints it: a line for each series, with a sparkline over the steps."""

import difflib
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from dispatchdbg.analysis.arrays import Array
from dispatchdbg.analysis.history import notes
from dispatchdbg.analysis.history.curves import Curve, curves_of
from dispatchdbg.analysis.history.series import ALL, History
from dispatchdbg.model.errors import TraceError, UsageError
from dispatchdbg.model.names import Name, TensorRole
from dispatchdbg.model.patterns import names_module
from dispatchdbg.report import console
from dispatchdbg.report.console import Line, escaped
from dispatchdbg.store.paths import shown
from dispatchdbg.store.reader import Trace

_BLOCKS, _ASCII = "▁▂▃▄▅▆▇█", "_.-:=+*#"
_WIDEST, _NARROWEST = 48, 12
_LOGARITHMIC = 30  # times from the least value to the largest
_LEAST_SPAN = 0.2  # of the largest value, that the full height stands for. Noise then stays flat
_NUMBER = 9  # characters
_HEADINGS = {
    TensorRole.LOSS: "loss",
    TensorRole.PARAMETER: "parameter (mean magnitude)",
    TensorRole.GRADIENT: "gradient (mean magnitude)",
    TensorRole.ACTIVATION: "module output (mean magnitude)",
}


def show(trace: Trace, pattern: str, steps: tuple[int, int]) -> None:
    history = History(trace)
    if not (everything := curves_of(history)):
        light = "it is light, and has no digests: record again without --light"
        why = light if trace.info.options.get("light") else "it holds no backward pass, and no op of a module"
        raise TraceError(f"{shown(trace.path)} has no history, since {why}")
    if not (named := [curve for curve in everything if _matches(pattern, curve)]):
        guess = difflib.get_close_matches(pattern, [*_HEADINGS, *(curve.name for curve in everything)], 1)
        raise UsageError(
            f"--history {pattern} names no loss, parameter, gradient or module of {shown(trace.path)}"
            + "".join(f"; did you mean {name}?" for name in guess)
        )
    narrowed = (
        one._replace(rows=one.rows[(steps[0] <= one.rows["step"]) & (one.rows["step"] <= steps[1])]) for one in named
    )
    if not (curves := [curve for curve in narrowed if len(curve.rows)]):
        last = max(curve.rows["step"][-1] for curve in named)
        raise UsageError(f"--step picks no step of that history, which ends with step {last}")
    lines = _table(curves, console.width_of(sys.stdout), getattr(sys.stdout, "encoding", None))
    remarks = [*_remarks(history), *notes.notes_on(history)]
    console.write([*lines, *[[]] * bool(remarks), *map(console.note_line, remarks)], sys.stdout)


def _matches(pattern: str, curve: Curve) -> bool:
    name = str(Name(curve.name, curve.role))
    return pattern.removesuffix("s") in (curve.role, curve.role.removesuffix("s")) or names_module(pattern, name)


def _remarks(history: History) -> Iterator[str]:
    if history.counts_backward_passes:
        yield "the trace has no optimizer step, so each backward pass counts as one here"
    if len(history.dropped):
        yield f"events were dropped up to step {history.dropped['step'].max()}; of those, the loss and {ALL} remain"
    if len(history.named.losses) and not history.trace.names.all:
        yield "this trace is from a release that recorded no names, so it has no parameters and no gradients"


def _sparkline(curve: Curve, steps: Array, width: int, marks: str) -> Line:
    """Each cell has the largest of its steps, so that a spike shows."""
    cells, tops = steps.searchsorted(curve.rows["step"]) * width // len(steps), np.full(width, np.nan)
    np.fmax.at(tops, cells, curve.values)
    known = tops[np.isfinite(tops)]
    if len(positive := known[known > 0]) and known.min() >= 0 and positive.max() / _LOGARITHMIC > positive.min():
        tops = np.log(np.maximum(tops, positive.min()))
        known = tops[np.isfinite(tops)]
    low, high = (known.min() / 2, known.max() / 2) if len(known) else (0, 0)  # halved, so their distance is finite
    span = max(high - low, _LEAST_SPAN * abs(high))
    levels = np.nan_to_num((tops / 2 - low) / (span or 1) * len(marks)).clip(0, len(marks) - 1).astype(int)
    faulty = np.isin(np.arange(width), cells[curve.is_faulty])
    return [
        ("!", "bold red") if is_faulty else (" " if np.isnan(top) else marks[level], "cyan")
        for top, level, is_faulty in zip(tops, levels, faulty, strict=True)
    ]


def _numbers(curve: Curve) -> str:
    finite = np.flatnonzero(~np.isnan(values := curve.values))
    if not len(finite):
        return f"{'':{4 * (_NUMBER + 1)}}"
    top = finite[values[finite].argmax()]
    figures = (f"{values[at]:.3g}" for at in (finite[0], finite[-1], top))
    return "".join(f" {text:>{_NUMBER}}" for text in (*figures, str(curve.rows["step"][top])))


def _table(curves: Sequence[Curve], width: int | None, encoding: str | None) -> list[Line]:
    steps = np.unique(np.concatenate([curve.rows["step"] for curve in curves]))
    names = max(len(escaped(text)) + 2 for curve in curves for text in (curve.name, _HEADINGS[TensorRole(curve.role)]))
    room = _WIDEST if width is None else max(width - names - 4 * (_NUMBER + 1) - 1, _NARROWEST)
    cells, marks = min(len(steps), room, _WIDEST), _BLOCKS if "utf" in (encoding or "utf").lower() else _ASCII
    span = f"steps {steps[0]}-{steps[-1]}" if len(steps) > 1 else f"step {steps[0]}"
    pad = " " * max(len(span) - cells, 0)
    heading = f"{span:<{cells}}" + "".join(f" {word:>{_NUMBER}}" for word in ("first", "last", "largest", "in step"))
    result: list[Line] = []
    for role in dict.fromkeys(curve.role for curve in curves):
        result += [*[[]] * bool(result), [(f"{_HEADINGS[TensorRole(role)]:<{names}}{heading}", "bold")]]
        for curve in (curve for curve in curves if curve.role == role):
            faulty = f"  NaN or Inf in step {curve.rows['step'][curve.is_faulty][0]}" if curve.is_faulty.any() else ""
            spark = _sparkline(curve, steps, cells, marks)
            result.append(
                [(f"{escaped(curve.name):<{names}}", ""), *spark, (pad + _numbers(curve), ""), (faulty, "red")]
            )
    return result
