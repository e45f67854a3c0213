"""Making a Triton launch smaller, with evidence that it still shows the recorded failure.

A wrong guess at the grid or a scalar makes a healthy kernel fail too, so "it is still wrong" proves nothing. A smaller
launch must be a slice of the recorded one: the same results from the kernel, and the same from its reference.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from dispatchdbg.devices.base import Backend
from dispatchdbg.model.findings import FindingKind
from dispatchdbg.ops import kernels, reference
from dispatchdbg.ops.arithmetic import same
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.comparison import MARGIN as BLAMED_BEYOND
from dispatchdbg.ops.precision import is_inexact, widened
from dispatchdbg.replay.isolate import launches, resize
from dispatchdbg.replay.isolate.attempt import Attempt
from dispatchdbg.replay.isolate.messages import Axis, Window
from dispatchdbg.replay.runtime.margins import MARGIN, PATTERN, WithMargins
from dispatchdbg.replay.runtime.memory import POISON


class _Output(NamedTuple):
    """One output of the recorded launch, element by element, on the CPU."""

    actual: torch.Tensor
    expected: torch.Tensor
    allowed: torch.Tensor
    failing: torch.Tensor
    # A launch that does nothing matches a slice that was left unwritten, and one that reads nothing may match a slice
    # of wrong zeros. So a slice must keep one of these: written, and right too if any such element is.
    controls: torch.Tensor


class KernelResizer:
    """Finds smaller launches of one kernel. It owns the recorded launch's results, and the proposals that held."""

    def __init__(self, call: Call, axes: Sequence[Axis], recorded: Attempt, backend: Backend) -> None:
        launch = kernels.launch_of(call)
        assert launch is not None
        self._call, self._launch, self._axes, self._backend = call, launch, axes, backend
        self._outputs = _outputs_of(call, recorded)
        # With a size that failed to follow, a kernel reaches as far as it did in the recorded launch.
        largest = max(tensor.untyped_storage().nbytes() for _, tensor in call.tensors())
        self._margin = (largest // MARGIN + 1) * MARGIN
        self._accepted: dict[tuple[Window, ...], launches.Proposal] = {}

    def resized(self, windows: Sequence[Window]) -> Call | None:
        """None unless some launch on these windows is a slice of the recorded one, and keeps its failure."""
        slices = {name: self._sliced(name, windows) for name in self._outputs}
        if not any(one.failing.any() and one.controls.any() for one in slices.values()):
            return None
        cut = resize.compacted(resize.narrowed(self._call, self._axes, windows), self._call, self._axes, windows)
        # A kernel with a race may not pass twice, and the script is written from what passed once.
        if known := self._accepted.get(key := tuple((start, stop) for start, stop in windows)):
            return self._launched(cut, known)
        for proposal in self._proposals(cut):
            if self._is_slice(call := self._launched(cut, proposal), slices):
                self._accepted[key] = proposal
                return call
        return None

    def _sliced(self, name: str, windows: Sequence[Window]) -> _Output:
        parts = list(self._outputs[name])
        for axis, (start, stop) in zip(self._axes, windows, strict=True):
            if axis.owner == name and axis.dim is not None:
                parts = [part.narrow(axis.dim, start, stop - start) for part in parts]
        return _Output(*parts)

    def _proposals(self, cut: Call) -> Iterator[launches.Proposal]:
        launch, names = self._launch, self._launch.kernel.arg_names
        scalars = {name: value for name, value in launch.scalars.items() if name in names}  # not num_warps
        layouts = [(_layout(self._call[name]), _layout(tensor)) for name, tensor in cut.tensors()]
        constexprs = [names[position] for position in launch.kernel.constexprs]
        return launches.proposals(launches.Proposal(launch.grid, scalars), constexprs, layouts)

    def _launched(self, cut: Call, proposal: launches.Proposal) -> Call:
        launch = replace(self._launch, grid=proposal.grid, scalars=self._launch.scalars | proposal.scalars)
        return launch.call(dict(cut.tensors()))

    def _is_slice(self, call: Call, slices: dict[str, _Output]) -> bool:
        try:
            # The reference goes first: it refuses sizes that do not fit together, where a kernel would run on.
            expected = reference.expected_outputs(reference.widen(reference.snapshot(call), {}))
            if not all(_alike(expected[name], one.expected, one.allowed).all() for name, one in slices.items()):
                return False
            # A result that depends on a read outside the tensors cannot be the same for both patterns.
            return all(self._runs_alike(call, slices, pattern) for pattern in (POISON, PATTERN))
        except Exception:  # a guess may not compile, or the reference may refuse it
            if self._backend.error():
                raise
            return False

    def _runs_alike(self, call: Call, slices: dict[str, _Output], pattern: int) -> bool:
        placed = WithMargins.of(call, self._margin, pattern)
        outputs = placed.call.run()
        self._backend.synchronize()
        if any(map(placed.stray_write, placed.blocks)):
            return False
        # Not bit for bit: Triton compiles anew for other sizes, and may then sum in another order.
        return all(_alike(_wide(outputs[name]), one.actual, one.allowed).all() for name, one in slices.items())


def _outputs_of(call: Call, recorded: Attempt) -> dict[str, _Output]:
    """Empty if the failure cannot be placed on elements, or some output has no expected values."""
    outputs = {}
    for name, tensor in recorded.outputs.items():
        if recorded.check is None or (expectation := recorded.check.expectation(name)) is None:
            return {}
        actual, expected, allowed = _wide(tensor), _wide(expectation[0]), expectation[1]
        if name != recorded.output:
            failing = torch.zeros_like(actual, dtype=torch.bool)
        elif recorded.symptom.kind == FindingKind.NON_FINITE:
            failing = actual.isnan() if recorded.symptom.identity == "NaN" else actual.isinf()
        else:
            failing = ~_alike(actual, expected, BLAMED_BEYOND * allowed)
        written = ~_alike(actual, _wide(call[name]), 0.0)
        right = written & ~failing
        outputs[name] = _Output(actual, expected, allowed, failing, right if right.any() else written)
    return outputs


def _layout(tensor: torch.Tensor) -> launches.Layout:
    return launches.Layout(tuple(tensor.shape), tensor.stride())


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", widened(tensor.dtype), copy=True)


def _alike(left: torch.Tensor, right: torch.Tensor, allowed: torch.Tensor | float) -> torch.Tensor:
    if not is_inexact(left.dtype):
        return left == right
    return same(left, right) | ((left - right).abs() <= allowed)
