"""The public functions."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, ParamSpec, TypeVar, overload

from dispatchdbg.analysis.diff import Differ
from dispatchdbg.analysis.scope import Scope
from dispatchdbg.model import patterns
from dispatchdbg.model.options import Options
from dispatchdbg.record.recording import Recording
from dispatchdbg.replay import bisect as bisecting
from dispatchdbg.replay.job import bisect_each
from dispatchdbg.replay.values.client import ValueClient
from dispatchdbg.report.comparison import DiffReport
from dispatchdbg.report.progress import progress_bar
from dispatchdbg.report.report import Report
from dispatchdbg.store import reader

if TYPE_CHECKING:
    import pyarrow
    import torch

_Path = str | os.PathLike[str]
_P = ParamSpec("_P")
_R = TypeVar("_R")
_F = TypeVar("_F", bound=Callable[..., object])


@overload
def trace(output: Callable[_P, _R], /) -> Callable[_P, _R]: ...
@overload
def trace(
    output: _Path | None = None,
    *,
    sync: bool | None = None,
    shadow: bool | None = None,
    spot_check: bool | None = None,
    light: bool | None = None,
    eager: bool | None = None,
    check_inputs: bool | None = None,
    stress: bool | None = None,
    stress_seed: int | None = None,
    steps: str | int | Iterable[int] | None = None,
    only: str | Iterable[str] | None = None,
    ignore: str | Iterable[str] | None = None,
    capture: str | None = None,
    max_size: int | str | None = None,
    stop_on_finding: bool | None = None,
    hang_timeout: float | None = None,
    recorder: str | None = None,
) -> Recording: ...
def trace(output: _Path | Callable[_P, _R] | None = None, **options: object) -> Recording | Callable[_P, _R]:
    """Record every op, to `trace.arrow` unless `output` says otherwise. It is a context manager and a decorator.

    sync: wait after every op, so that a device error raises on its own line.
    shadow: check every op against its reference as it runs.
    spot_check: the same for the first of each distinct call and a seeded sample of the rest, at little cost.
    light: record ops, streams and progress marks only. Such a trace cannot be replayed.
    eager: turn torch.compile off, so that each op of a compiled function is checked.
    check_inputs: also digest each op's inputs, to find a tensor that changed though no op wrote it.
    stress, stress_seed: delay streams at seeded random points, so that a rare race shows.
    steps: record only these, such as "100-102,500-" or a range.
    only: under shadow or spot_check, check only these ops or modules.
    ignore: mute findings of these kinds, ops or lines ("train.py:88").
    capture: "STEP:OP" stores that op's inputs, however large the model is.
    max_size: drop the oldest ops to stay under this many bytes, or a size such as "2GB". The default is 8 GiB.
    stop_on_finding: raise SystemExit soon after the first finding.
    hang_timeout: report an op that takes longer than this many seconds.
    recorder: "native" raises if the C++ front end cannot be built, and "python" never uses it. The default is "auto".

    An option that is not given is read from its variable, such as DISPATCHDBG_SYNC.
    """
    if callable(output):
        return trace()(output)
    return Recording(Options.resolve(output=output, **options), shared=output is None)


def reference(target: object) -> Callable[[_F], _F]:
    """Decorate a function in plain torch that says what a custom op or a Triton kernel should compute.

    target: the op, its name such as "mylib::rmsnorm", or the kernel.

    For an op, the function takes the op's arguments and returns its results. For a kernel, it takes those of the
    kernel's parameters that it needs, by name, and writes the output tensors. It is called on the CPU, in float64.
    """
    from dispatchdbg.ops import references

    return references.reference(target)


class Trace(reader.Trace):
    """A recorded run. `table` has one row per event."""

    def __init__(self, path: _Path, *, device: str | None = None, imports: Sequence[_Path] = ()) -> None:
        super().__init__(path)
        self._client = ValueClient(device and str(device), _names(imports))

    def inputs(self, index: int) -> "dict[str, torch.Tensor]":
        """The tensors that an op was given, as they were before it ran: on the CPU, by their names in the trace.

        A child process replays what they depend on, and stays for the next question. A warning says if the bits are
        not the recorded ones. Raises TraceError, with the remedy, if they cannot be rebuilt.
        """
        return self._client.tensors(self, index, "inputs")

    def outputs(self, index: int) -> "dict[str, torch.Tensor]":
        """Like `inputs`, for what an op gave: its mutated arguments by name, and its results as "0", "1" and so on."""
        return self._client.tensors(self, index, "outputs")

    def history(self) -> "pyarrow.Table":
        """The loss, each parameter, each gradient and each module's output, by step. It needs no replay.

        The columns are `step`, `name`, `role`, and the `min`, `max`, `abs_mean`, `nan` and `inf` of that tensor.
        """
        from dispatchdbg.analysis.history.series import History

        with self.on_trust():
            return History(self).table()


def _names(imports: Sequence[_Path]) -> list[str]:
    return [os.fspath(target) for target in ([imports] if isinstance(imports, str | os.PathLike) else imports)]


def load(path: _Path, *, device: str | None = None, imports: Sequence[_Path] = ()) -> Trace:
    """Open a trace, whether its process lives, ended or died.

    device, imports: as for `bisect`. Only `inputs` and `outputs` use them.
    """
    return Trace(path, device=device, imports=imports)


def bisect(
    path: _Path | Sequence[_Path],
    *more: _Path,
    device: str | None = None,
    replay: bool = True,
    exhaustive: bool = False,
    memory: bool = False,
    imports: Sequence[_Path] = (),
    ignore: str | Iterable[str] = (),
    steps: str | int | Iterable[int] | None = None,
    only: str | Iterable[str] | None = None,
) -> Report:
    """Find the first op that went wrong: in a trace, or in those of a job's ranks, given as files or as their folder.

    device: replay there, and not on the recorded device.
    replay: with False, report only what the trace itself shows.
    exhaustive: check every element of large tensors, and not slices of them.
    memory: also run each op against guard pages, to find stray reads and writes.
    imports: modules or files to import first, which register the program's own ops and kernels.
    ignore: mute findings of these kinds, ops or lines, and accept such ops where they cannot be checked.
    steps: check only these, such as "100-102,500-" or a range.
    only: check only these ops or modules against the reference.
    """
    names = _names(imports)
    paths = [*([path] if isinstance(path, str | os.PathLike) else path), *more]
    muted, scope, where = patterns.words(ignore or ()), Scope.parse(steps, only), device and str(device)
    return bisect_each(
        paths,
        lambda one, pool: bisecting.bisect(one, where, replay, names, exhaustive, memory, muted, scope, pool),
        where,
        replays=replay,
    )


def diff(a: _Path, b: _Path) -> Report:
    """Find the first op at which two runs part, and why. It needs no replay and no torch."""
    traces = Trace(a), Trace(b)
    with traces[0].on_trust(traces[1]), progress_bar("comparing", sum(map(len, traces))) as progress:
        return DiffReport(*traces, Differ(*traces, progress).compare())
