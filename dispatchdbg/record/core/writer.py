"""Writing records to one segment of the journal."""

import math
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import NO_STREAM, Backend
from dispatchdbg.devices.host import memory
from dispatchdbg.model.counter import Counter
from dispatchdbg.model.events import NATIVE_THREAD, Access, Kind, Source, Status
from dispatchdbg.model.names import NAMES
from dispatchdbg.ops import flags
from dispatchdbg.ops.generators import random_state
from dispatchdbg.record.core.plans import CallPlan, OutputSpec
from dispatchdbg.record.core.position import Position, Site
from dispatchdbg.record.core.storages import StorageState
from dispatchdbg.record.core.tensors import TensorMetadata
from dispatchdbg.store.journal import PIECE, Journal, Record, Table

_MOST_VARIANTS = 256  # of one plan, with other floats, whose entries are remembered
_MOST_REPEATED = 8  # a plan with more inputs and more variants than this gets no further entries


class _ThisThread(threading.local):
    """Plans go by a thread's id and name, since a new thread can get the id of one that has ended."""

    def __init__(self) -> None:
        # Asking `threading` about a thread that it did not start would add one to `threading.enumerate()`.
        names = (thread.name for thread in threading.enumerate() if thread.ident == threading.get_ident())
        self.name = next(names, f"{NATIVE_THREAD}{threading.get_native_id()}")
        self.key = f"{threading.get_ident()} {self.name}"


this_thread = _ThisThread()


class RecordWriter:
    """Owns one segment, and the ids of the entries in its tables. A segment is read alone, so each defines its own."""

    def __init__(self, journal: Journal, counter: Counter) -> None:
        self.segment, self.counter = journal.open_segment(), counter
        # The hot path looks these up itself, and calls the matching `define_` method on a miss.
        self.entries: dict[object, int] = {}  # by plan and floats, site, output spec, or values of settings
        self._variants: dict[CallPlan, deque[object]] = {}
        self._named = (-1, "")  # the latest event that carries names, and those

    def _define(self, key: object, table: Table, entry: object) -> int:
        number = self.entries[key] = self.segment.define(table, entry)
        return number

    def define_plan(self, key: object, plan: CallPlan, floats: list[str]) -> tuple[int, str | None]:
        """Its entry, and its `args` if the entry has others. A learning rate gives a plan new floats at each step."""
        variants, arguments = self._variants.setdefault(plan, deque()), plan.arguments_with(floats)
        if min(len(variants), len(plan.inputs)) > _MOST_REPEATED:  # a `foreach` op's entry is too large for each step
            return self.entries[variants[0]], arguments
        if len(variants) == _MOST_VARIANTS:
            del self.entries[variants.popleft()]
        variants.append(key)
        return self._define(key, Table.PLAN, {**plan.columns, "args": arguments, "thread": this_thread.name}), None

    def define_site(self, site: Site) -> int:
        return self._define(site, Table.SITE, {"stack": site.stack, "module": site.module})

    def define_outputs(self, spec: OutputSpec) -> int:
        entry = {"status": Status.RETURNED, "pinned": spec.pinned, "outputs": spec.tensors}
        return self._define(spec, Table.OUTPUTS, entry)

    def define_settings(self, key: object, names: Sequence[str], values: Sequence[Any]) -> int:
        return self._define(key, Table.FLAGS, flags.to_json(dict(zip(names, values, strict=True))))

    def begin(
        self, columns: dict[str, Any], at: Position, stream: int, inputs: list[TensorMetadata], refs: list[int],
        marked: bool = False,
    ) -> int:  # fmt: skip
        """Begin an event that has no plan. `refs` has the id, address and size of each input's storage."""
        key = (this_thread.name, *columns.values(), *inputs)
        if (entry := self.entries.get(key)) is None:
            entry = self._define(key, Table.PLAN, {**columns, "thread": this_thread.name, "inputs": inputs})
        site = self.entries[at.site] if at.site in self.entries else self.define_site(at.site)
        index = self.counter.take()
        self.segment.write(Record.BEGIN, (index, entry, site, -1, at.forward, stream, at.step, at.phase, marked, *refs))
        return index

    def end(self, index: int, status: Status, outputs: Sequence[TensorMetadata] = (), refs: Sequence[int] = ()) -> None:
        """End an event that has no output spec."""
        if (entry := self.entries.get(key := (status, *outputs))) is None:
            entry = self._define(key, Table.OUTPUTS, {"status": status, "outputs": outputs})
        self.segment.write(Record.END, (index, entry, *refs))

    def instant(
        self, columns: dict[str, Any], at: Position, stream: int, inputs: list[TensorMetadata], refs: list[int],
        **detail: Any,
    ) -> int:  # fmt: skip
        """An event that is over as soon as it begins."""
        index = self.begin(columns, at, stream, inputs, refs)
        if detail:
            self.segment.amend(index, **detail)
        self.end(index, Status.RETURNED)
        return index

    def _value(self, device: str, at: Position, stream: int, refs: list[int], **detail: object) -> int:
        whole = [TensorMetadata("storage", Access.NONE, "uint8", 1, device, (refs[2],), (1,), 0, "")] if refs else []
        return self.instant({"kind": Kind.VALUE, "device": device}, at, stream, whole, refs, **detail)

    def store(
        self, backend: Backend, tensor: torch.Tensor, state: StorageState, span: range, at: Position, *, kept: bool
    ) -> None:
        """Store bytes of a storage. If they are not kept, the event still tells replay that it lacks them."""
        start, stop = span.start, span.stop
        # "first" tells replay that whatever it held of this storage is void.
        source = Source.SHARED if state.ranges and state.fingerprints is not None else state.source
        detail = {"source": source, "start": start, "stop": stop, "first": not state.ranges}
        if (start, stop) in (state.fingerprints or ()):  # they were stored before, and hash differently now
            detail["changed"] = True
        if not kept:
            detail["dropped"] = True
        index = self._value(backend.name, at, backend.stream(), list(state.ref), **detail)
        if kept:
            backend.capture(self.segment, index, tensor.untyped_storage(), start, stop)
            self.segment.value_bytes += stop - start + PIECE.size
        state.mark_valid(start, stop)

    def store_generator(self, device: torch.device, generator: Any, at: Position) -> None:
        """The state that the next random op on this thread starts from."""
        state = random_state(device) if generator is None else generator.get_state()
        if state is not None:
            data = memory(torch_compat.storage_address(state.untyped_storage()), state.numel())
            self.store_bytes(data, Source.GENERATOR, str(device), at)

    def store_bytes(self, data: bytes | memoryview, source: Source, device: str, at: Position) -> int:
        """A value that belongs to no storage. Gives the index of its event."""
        index = self._value(device, at, NO_STREAM, [], source=source, start=0, stop=len(data))
        self.segment.append_value(index, 0, data)
        self.segment.value_bytes += len(data)
        return index

    def note_names(self, numbers: str) -> None:
        """They ride on the latest event, or on a new segment's first, so that they shift no op's index."""
        index = max(self.counter.next - 1, self.segment.first)
        self._named = (index, self._named[1] + numbers if self._named[0] == index else numbers)
        self.segment.amend_as_json(f'[{index},{{"{NAMES}":[{self._named[1][1:]}]}}]'.encode())

    def store_number(self, index: int, value: complex) -> None:
        """A Python result, as strict JSON."""
        if type(value) is int or (type(value) is float and math.isfinite(value)):  # Adam reads two for each parameter
            self.segment.amend_as_json(b'[%d,{"result":%r}]' % (index, value))
        else:
            self.segment.amend(index, result=value if isinstance(value, bool) else repr(value))
