"""Overflow that is a GradScaler's business: it raises the scale until gradients overflow, and skips those steps."""

from dispatchdbg.analysis.nonfinite.operands import operand
from dispatchdbg.analysis.nonfinite.operators import UNSCALE, traits_of
from dispatchdbg.analysis.nonfinite.sweep import Sweep
from dispatchdbg.analysis.nonfinite.trail import Cause, Origin, Sink
from dispatchdbg.analysis.selection import matching
from dispatchdbg.model.events import Event, Phase
from dispatchdbg.store.reader import Trace

_LEAST_SCALE = 128


class Scaling:
    def __init__(self, trace: Trace, sweep: Sweep) -> None:
        self._trace, self._sweep = trace, sweep
        self._steps: dict[int, bool] = {}
        self._lines: dict[tuple[str | None, int | None], bool] = {}
        self._in_half: dict[tuple[str, str | None, int | None], bool] = {}

    def covers(self, origin: Origin) -> bool:
        """Whether it arose among scaled values, and did no harm."""
        place = origin.place
        if origin.arrivals.keys() & {Sink.PARAMETER, Sink.STATE, Sink.FAILURE}:
            return False
        if traits_of(place.op).base == UNSCALE:
            return True
        if place.phase != Phase.BACKWARD:
            if origin.cause is Cause.OPAQUE:  # a compiled backward, or gradients summed across ranks
                return Sink.LOSS not in origin.arrivals and place.step in self._sweep.scanner.scaler_steps
            if place.op != "aten.mul.Tensor" or origin.is_nan:
                return False
            if (line := (place.file, place.line)) not in self._lines:
                self._lines[line] = self._scales(self._trace.event(place.at))
            return self._lines[line]
        if origin.unscaled or place.step in self._sweep.scanner.scaler_steps:
            return True
        if self._is_skipped_by_hand(origin):
            return True
        # The scaler has not looked yet, which can only be so in the last step of a trace.
        if place.step < max(self._sweep.scanner.scaler_steps | self._sweep.scanner.accumulating_steps, default=0):
            return False
        if place.step not in self._steps:
            self._steps[place.step] = self._has_scaled_loss(place.at)
        return self._steps[place.step]

    def _is_skipped_by_hand(self, origin: Origin) -> bool:
        """A program with a loss scale of its own tests its float16 gradients, drops them, and trains on."""
        place = origin.place
        if not origin.tested or self._sweep.scanner.last_update < place.at:
            return False
        if (site := place[1:4]) not in self._in_half:
            self._in_half[site] = any(ref.dtype == "float16" for ref in self._trace.event(place.at).outputs)
        return self._in_half[site]

    def _has_scaled_loss(self, index: int) -> bool:
        seeds = matching(self._trace, op="aten.ones_like.default", phase=Phase.FORWARD, backward=True, before=index)
        seed = next(seeds, None)
        writer = seed and operand(self._trace, self._sweep.stored, seed, seed.inputs[0]).writer
        return bool(writer and self._scales(writer))

    def _scales(self, event: Event) -> bool:
        """`scaler.scale(loss)` multiplies by a large float32 scalar tensor that only the scaler writes."""
        if event.op != "aten.mul.Tensor" or len(event.inputs) != 2:
            return False
        ref = event.inputs[1]
        if ref.shape or ref.dtype != "float32":
            return False
        _, contents, _, writer = operand(self._trace, self._sweep.stored, event, ref)
        if writer and writer.op == "aten._amp_update_scale_.default":
            return True
        made = writer is None or writer.op == "aten.full.default"
        return made and contents is not None and contents.low >= _LEAST_SCALE
