"""What some options add around each op that computes: input digests, delays, and saving one op's inputs."""

import random
import threading
from collections import Counter
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import Backend
from dispatchdbg.model.events import Access, Kind, Source, Status, is_dense
from dispatchdbg.model.options import Options
from dispatchdbg.model.patterns import Call, names_op
from dispatchdbg.record.ledger import Ledger, Position
from dispatchdbg.record.segments import Segments
from dispatchdbg.record.session import Session
from dispatchdbg.record.signatures import Described, Signature, describe
from dispatchdbg.record.storages import StorageState
from dispatchdbg.store.journal import Record, Table, keep_segment

Operand = tuple[Described, torch.Tensor, StorageState]

_SMALL_STORAGE = 1 << 20
_LONGEST_DELAY = 10_000_000  # GPU cycles, about 5 ms
_LEAST_CHANCE = 0.01


class Prober:
    """check_inputs. It digests whole storages where that is cheap, so that any two views of one can be compared."""

    def __init__(self) -> None:
        self._ledger: Ledger | None = None
        self._plans: dict[tuple[Any, ...], tuple[int, Any]] = {}

    def before(self, ledger: Ledger, backend: Backend, stream: int, at: Position, operands: list[Operand]) -> None:
        read = [one for one in operands if one[0].access in (Access.READ, Access.UPDATE)]
        self._probe(ledger, backend, stream, at, read, "before")

    def after(
        self, ledger: Ledger, backend: Backend, stream: int, at: Position, made: list[tuple[torch.Tensor, StorageState]]
    ) -> None:
        """Outputs whose own digest is not that of their storage."""
        rest = [
            (describe("output", Access.NONE, tensor, state), tensor, state)
            for tensor, state in made
            if state.id and not (tensor.is_contiguous() and tensor.nbytes == state.nbytes)
        ]
        self._probe(ledger, backend, stream, at, rest, "after")

    def _probe(
        self, ledger: Ledger, backend: Backend, stream: int, at: Position, operands: list[Operand], when: str
    ) -> None:
        chosen = [
            (_widened(item, state.nbytes), tensor, state)
            for item, tensor, state in operands
            if state.id and state.place.device == backend.device and 0 < item.extent[1] <= state.nbytes
            # Others may write memory whose address they hold, or that torch does not own.
            if state.tag[1] != "shared" and tensor.untyped_storage().resizable()
        ]
        if not chosen or not backend.digests_freely:
            return
        described, tensors, states = zip(*chosen, strict=True)
        if ledger is not self._ledger:
            self._ledger, self._plans = ledger, {}
        key = (threading.get_ident(), *described)
        if key not in self._plans:
            entry = ledger.segment.define(Table.OUTCOME, {"status": Status.RETURNED, "outputs": described})
            self._plans[key] = entry, backend.plan([item.layout(number) for number, item in enumerate(described)])
        entry, plan = self._plans[key]
        index = ledger.begin({"kind": Kind.PROBE, "op": when, "device": backend.name}, at, stream, [], [])
        backend.digest(plan, ledger.segment, index, stream, tensors, [state.address for state in states])
        ledger.segment.write(Record.END, (index, entry, *(word for state in states for word in state.ref)))


def _widened(item: Described, nbytes: int) -> Described:
    item, (start, stop) = item._replace(access=Access.NONE, traits=""), item.extent
    if nbytes <= max(_SMALL_STORAGE, 4 * (stop - start)) and nbytes % item.itemsize == 0:
        return item._replace(shape=(nbytes // item.itemsize,), stride=(1,), offset=0)
    if is_dense(item.shape, item.stride):
        return item._replace(shape=((stop - start) // item.itemsize,), stride=(1,))
    return item


class Stress:
    """Holds a stream back before some ops. That changes when work runs, and never in what order it may."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._calls: Counter[str] = Counter()
        self._stream = 0

    def before(self, name: str, device: torch.device, stream: int, is_loose_copy: bool) -> None:
        if device.type != "cuda":
            return
        self._calls[name] += 1
        # Races live at copies and where streams meet. Elsewhere, a rare op gets as many delays as a common one.
        likely = is_loose_copy or stream != self._stream
        self._stream = stream
        if self._random.random() < (0.5 if likely else max(0.5 / self._calls[name] ** 0.5, _LEAST_CHANCE)):
            with torch.cuda.device(device):
                torch_compat.delay_stream(int(_LONGEST_DELAY * 10 ** -self._random.random()))


class Extras:
    def __init__(self, session: Session, segments: Segments) -> None:
        self._session, self._segments, options = session, segments, session.options
        self._prober = Prober() if options.check_inputs else None
        self._stress = Stress(options.stress_seed) if options.stress else None
        self._wanted = Call.parse(options.capture) if options.capture else None
        self._calls = 0  # of the wanted op, in the wanted step

    @staticmethod
    def are_wanted(options: Options) -> bool:
        return bool(options.check_inputs or options.stress or options.capture)

    def before_op(
        self, ledger: Ledger, backend: Backend, stream: int, at: Position, signature: Signature,
        tensors: list[torch.Tensor], states: list[StorageState],
    ) -> None:  # fmt: skip
        wanted, name = self._wanted, signature.op.name
        if wanted and at.step == wanted.step and names_op(wanted.op, name):
            self._calls += 1
            if self._calls == wanted.nth:
                keep_segment(ledger.segment.folder)
                for number, _, _ in signature.reads:
                    states[number].forget(Source.OUTSIDE)
                for number, start, stop in signature.reads:
                    self._segments.store(ledger, tensors[number], states[number], start, stop, at, wanted=True)
        operands = list(zip(signature.inputs, tensors, states, strict=True))
        self.before(ledger, backend, stream, at, name, operands, bool(signature.copy.get("non_blocking")))

    def before(
        self, ledger: Ledger, backend: Backend, stream: int, at: Position, name: str, operands: list[Operand],
        is_loose_copy: bool = False,
    ) -> None:  # fmt: skip
        if self._prober:
            self._prober.before(ledger, backend, stream, at, operands)
        if self._stress:
            self._stress.before(name, backend.device, stream, is_loose_copy)

    def after_op(
        self, ledger: Ledger, backend: Backend, stream: int, at: Position, made: list[tuple[torch.Tensor, StorageState]]
    ) -> None:
        if self._prober:
            self._prober.after(ledger, backend, stream, at, made)

    def close(self) -> None:
        if self._wanted and self._calls < self._wanted.nth and self._session.active:
            with self._session.guarded():
                self._session.warn(f"nothing was captured: the program never reached {self._wanted}")
