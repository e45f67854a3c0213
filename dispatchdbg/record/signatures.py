"""Everything about a call that does not change when it is made the same way again.

It is worked out and written to the journal once. A repeat then costs one dict lookup and one small record.
"""

import itertools
import json
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import Backend
from dispatchdbg.devices.layout import Layout, layout_of
from dispatchdbg.model import traits
from dispatchdbg.model.events import NATIVE_THREAD, SPARSE, Access, Kind, Role, Status, extent, is_dense, is_floating
from dispatchdbg.ops import dispatch, flags, sparse
from dispatchdbg.ops.arguments import dtype_name, encode
from dispatchdbg.ops.operator import Operator, leaves
from dispatchdbg.ops.registry import is_classified
from dispatchdbg.record.peers import Peers
from dispatchdbg.record.storages import StorageState, shape_of
from dispatchdbg.store.journal import Begin, Record, Segment, Table, shape_of_record

STEERING_BYTES = 16 << 10  # integer results up to this size are stored
_MOST_OUTCOMES = 64
_TENSOR, _END, _TRUE, _FALSE = (object() for _ in range(4))
_AS_THEY_ARE = frozenset({int, str, type(None), torch.dtype, torch.layout, torch.memory_format})
_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter


def scan(values: Iterable[Any], key: list[Any], tensors: list[torch.Tensor]) -> None:
    """Flatten arguments into a key, and collect their tensors. 1, 1.0 and True must not make the same key."""
    for value in values:
        kind = type(value)
        if kind is _Tensor or kind is _Parameter:
            tensors.append(value)
            key.append(_TENSOR)
        elif kind in _AS_THEY_ARE:
            key.append(value)
        elif kind is list or kind is tuple:
            key.append(list)
            scan(value, key, tensors)
            key.append(_END)
        elif kind is bool:
            key.append(_TRUE if value else _FALSE)
        elif kind is float:
            key += (float, value.hex())
        elif kind is torch.device:
            key.append(resolve(value))
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
            key.append(_TENSOR)
        elif isinstance(value, list | tuple):
            scan([list(value)], key, tensors)
        else:
            key.append(repr(encode(value, id)))


def resolve(device: torch.device) -> torch.device:
    """With its index, as tensors report it."""
    if device.type in ("cpu", "meta"):
        return device if device.index is None else torch.device(device.type)
    if device.index is not None:
        return device
    if device.type == "cuda":
        return torch.device("cuda", torch_compat.current_cuda_device() if torch.cuda.is_initialized() else 0)
    return torch.device(device.type, getattr(torch.get_device_module(device.type), "current_device", int)())


class Described(NamedTuple):
    """A tensor, as in `store.schema.TENSOR_LAYOUT`."""

    name: str
    access: str
    dtype: str
    itemsize: int
    device: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    traits: str

    @property
    def extent(self) -> tuple[int, int]:
        return extent(self.shape, self.stride, self.offset, self.itemsize)

    def layout(self, position: int) -> Layout:
        return layout_of(position, self.dtype, self.itemsize, self.shape, self.stride, self.offset)


def describe(name: str, access: str, tensor: torch.Tensor, state: StorageState) -> Described:
    device, kind = state.tag
    common = (name, access, dtype_name(tensor.dtype), tensor.dtype.itemsize, device)
    if not state.id:
        shape = shape_of(tensor)
        return Described(*common, shape, (0,) * len(shape), 0, kind)
    words = (kind, "conj" * tensor.is_conj(), "neg" * tensor.is_neg())
    return Described(
        *common, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), " ".join(filter(None, words))
    )


class Digesting(NamedTuple):
    backend: Backend
    plan: Any
    members: list[int] | None  # which outputs; None for a download, which is digested at its source


class Outcome:
    """The outputs of a signature. Most signatures only ever have one."""

    __slots__ = ("digests", "entry", "head", "pack", "steering", "written")

    def __init__(self, entry: int, outputs: int) -> None:
        self.entry = entry
        self.head, self.pack = shape_of_record(Record.END, 2 + 3 * outputs)
        self.digests: list[Digesting] = []
        self.written: list[tuple[int, int, int]] = []  # mutated outputs whose whole extent replay will have
        self.steering: list[int] = []


class Signature:
    def __init__(
        self,
        op: Operator,
        arguments: dict[str, Any],
        tensors: list[torch.Tensor],
        states: list[StorageState],
        backend_of: Callable[[torch.device], Backend | None],
        segment: Segment,
    ) -> None:
        self.op, self._segment, self._backend_of = op, segment, backend_of
        named = [
            (part, name)
            for name, value in arguments.items()
            for leaf, item in leaves(name, value)
            if torch.is_tensor(item)
            for part, _ in sparse.with_parts(leaf, item)
        ]
        self.inputs = [
            describe(leaf, op.access(name, arguments), tensor, state)
            for (leaf, name), tensor, state in zip(named, tensors, states, strict=True)
        ]
        # The parts of a mutated sparse tensor are found anew after the op, which may have replaced them.
        mutated = (Access.WRITE, Access.UPDATE)
        self.written = [at for at, item in enumerate(self.inputs) if item.access in mutated and "." not in item.name]
        target = resolve(arguments["device"]) if isinstance(arguments.get("device"), torch.device) else None
        devices = [
            *filter(None, [target]),
            *(states[at].place.device for at in self.written),
            *(state.place.device for state in states),
        ]
        if target and target.type != "meta":  # to_empty makes real memory like a meta tensor
            devices = [device for device in devices if device.type != "meta"]
        self.device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        self.role = op.role
        if self.device.type == "meta":
            self.role = Role.VIEW
        elif op.role == Role.COMPUTE and not all(state.id or state.tag[1] == SPARSE for state in states):
            self.role = Role.OPAQUE
        self.computes = self.role in (Role.COMPUTE, Role.OPAQUE)
        self.is_view = self.role == Role.VIEW
        self.head, self.pack = shape_of_record(Record.BEGIN, Begin.REFS - 1 + 3 * len(self.inputs))
        self.backend = backend_of(self.device)
        self.marked = self.computes and self.backend is not None and self.backend.marks
        self.random = op.random and self.computes and self.backend is not None
        self.reads = [
            (at, *item.extent)
            for at, item in enumerate(self.inputs)
            if item.access in (Access.READ, Access.UPDATE)
            and states[at].id
            and 0 not in item.shape
            and not op.is_collective
        ]
        self.run = self._how_to_run(arguments, tensors)
        self.flags = flags.getters_in_handler(self.device.type, op) if self.computes else {}
        self.flag_getters = list(self.flags.values())
        self.flag_entries: dict[tuple[Any, ...], int] = {}
        self.copy = self._describe_copy(arguments, tensors, target) if op.is_copy and self.computes and tensors else {}
        crosses = self.copy.get("direction") in ("host_to_device", "device_to_host")
        self.blocks = crosses and not self.copy["non_blocking"]  # the op itself waits for its stream
        self.in_flight = self.copy.get("direction") == "device_to_host" and not self.blocks
        origin = tensors[self.source].device if self.copy else self.device
        between_gpus = origin != self.device and origin.type == self.device.type == "cuda"
        self.peers = Peers.among([origin] * between_gpus, backend_of)
        self.outcomes: dict[tuple[Any, ...], Outcome] = {}
        counter = itertools.count()
        encoded = {name: encode(value, lambda _: next(counter)) for name, value in arguments.items()}
        self._encoded = encoded if op.ends_with_scalars else {}
        columns = {
            "kind": Kind.OP,
            "op": op.name,
            "role": self.role,
            "device": str(self.device),
            "args": json.dumps(encoded),
        }
        self.entry = segment.define(
            Table.SIGNATURE, {**columns, **self.copy, "thread": thread_name(), "inputs": self.inputs}
        )

    def with_scalars(self, scalars: list[Any]) -> str:
        return json.dumps({**self._encoded, [*self._encoded][-1]: encode(scalars, id)})

    def _how_to_run(self, arguments: dict[str, Any], tensors: list[torch.Tensor]) -> Callable[..., Any]:
        """The guards cost microseconds, so real arithmetic, which makes no conjugate views, goes without."""
        op, dtype = self.op, arguments.get("dtype")
        lazy = any(tensor.dtype.is_complex or tensor.is_neg() for tensor in tensors) or getattr(
            dtype, "is_complex", False
        )
        complex_inside = op.family in traits.LINEAR_ALGEBRA | traits.FOURIER_TRANSFORMS or not is_classified(op)
        if lazy or op.calls_ops or self.role == Role.OPAQUE or (self.computes and complex_inside):
            return partial(dispatch.call_faithfully, op)
        return partial(dispatch.call_bumping, op) if op.bumps_inside else op.call

    def _describe_copy(
        self, arguments: dict[str, Any], tensors: list[torch.Tensor], target: torch.device | None
    ) -> dict[str, Any]:
        source = tensors[-1]
        self.source = len(tensors) - 1
        destination = tensors[0].device if self.written else target or source.device
        ends = ["host" if device.type == "cpu" else "device" for device in (source.device, destination)]
        hosts = [tensor for tensor in tensors if tensor.is_cpu]
        pinned = all(map(is_pinned, hosts)) if hosts and ends[0] != ends[1] else None
        return {"non_blocking": bool(arguments.get("non_blocking")), "direction": "_to_".join(ends), "pinned": pinned}

    def new_outcome(
        self,
        key: tuple[Any, ...],
        result: Any,
        outputs: list[torch.Tensor],
        states: list[StorageState],
        digest: Callable[[Backend], bool],
    ) -> Outcome:
        whole = [self.inputs[at][:2] for at in self.written]
        access = Access.WRITE if self.computes else Access.NONE
        whole += [(name, access) for name, value in self.op.results(result) if torch.is_tensor(value)]
        names: list[tuple[str, str]] = []
        for name, how in whole:
            names += [(part, how) for part, _ in sparse.with_parts(name, outputs[len(names)])]
        described = [describe(*name, tensor, state) for name, tensor, state in zip(names, outputs, states, strict=True)]
        pinned = is_pinned(outputs[0]) if self.copy.get("direction") == "device_to_host" else None
        entry = self._segment.define(Table.OUTCOME, {"status": Status.RETURNED, "pinned": pinned, "outputs": described})
        outcome = Outcome(entry, len(described))
        if len(self.outcomes) > _MOST_OUTCOMES:  # the shapes depend on the data
            self.outcomes.clear()
        self.outcomes[key] = outcome
        if not self.computes:
            return outcome
        floats_in = any(is_floating(item.dtype) for item in self.inputs)
        for at, (item, tensor) in enumerate(zip(described, outputs, strict=True)):
            if not item.name[0].isdigit():
                if states[at].id and (item.access == Access.UPDATE or is_dense(item.shape, item.stride)):
                    outcome.written.append((at, *item.extent))
            elif states[at].id and (floats_in or self.random) and _steers(tensor):
                outcome.steering.append(at)
        if not self.op.is_collective:  # its results are not there yet
            outcome.digests = self._plan_digests(described, states, digest)
        return outcome

    def _plan_digests(
        self, described: list[Described], states: list[StorageState], wanted: Callable[[Backend], bool]
    ) -> list[Digesting]:
        if self.in_flight:
            source, backend = self.inputs[self.source], self.backend
            alike = len(described) == 1 and (source.dtype, source.shape) == (described[0].dtype, described[0].shape)
            if (
                alike
                and backend
                and wanted(backend)
                and source.traits in ("", "shared")
                and "conj" not in described[0].traits
            ):
                return [Digesting(backend, backend.plan([source.layout(0)]), None)]
            return []
        plans = []
        for device in dict.fromkeys((self.device, torch.device("cpu"))):
            members = [at for at, state in enumerate(states) if state.id and state.place.device == device]
            if members and (backend := self._backend_of(device)) and wanted(backend):
                plans.append(Digesting(backend, backend.plan([described[at].layout(at) for at in members]), members))
        return plans


def _steers(tensor: torch.Tensor) -> bool:
    if tensor.dtype.is_floating_point or tensor.dtype.is_complex:
        return tensor.numel() == 1
    return 0 < tensor.nbytes <= STEERING_BYTES


def is_pinned(tensor: torch.Tensor) -> bool:
    try:
        return tensor.is_cpu and torch.cuda.is_initialized() and tensor.is_pinned()
    except RuntimeError:  # the context is dead
        return False


def thread_name() -> str:
    """Asking `threading` about a thread that it did not start would add one to `threading.enumerate()`."""
    ident = threading.get_ident()
    return next(
        (thread.name for thread in threading.enumerate() if thread.ident == ident),
        f"{NATIVE_THREAD}{threading.get_native_id()}",
    )
