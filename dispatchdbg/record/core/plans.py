"""Call plans: everything about a call that does not change when it is made the same way again, as plain data.

A plan is worked out once. A repeat of the call then costs one dict lookup and two small records.
"""

import itertools
import json
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from dispatchdbg.model import traits
from dispatchdbg.model.events import SPARSE, Access, Kind, Role, is_floating
from dispatchdbg.ops import sparse
from dispatchdbg.ops.arguments import encode
from dispatchdbg.ops.flags import Readers
from dispatchdbg.ops.operator import Operator, leaves
from dispatchdbg.ops.registry import is_classified
from dispatchdbg.record.core.storages import StorageState
from dispatchdbg.record.core.tensors import TensorMetadata, is_pinned, resolve
from dispatchdbg.store.journal import Begin, Record, shape_of_record

_FLOAT = {"float": None}  # stands for a float argument. Its JSON cannot occur inside a string, which escapes quotes
_READ, _WRITTEN = (Access.READ, Access.UPDATE), (Access.WRITE, Access.UPDATE)
_CPU = torch.device("cpu")


class Results(Enum):
    """What is known of the tensors that a launch returns."""

    UNKNOWN = auto()  # it has no outputs in the trace
    ALL = auto()  # a result in the memory of an input that it only reads is a view, and is listed as one
    NEW = auto()  # a returned tensor that it was given only to read is no output: forward hands its weights on
    ANYWHERE = auto()  # it may put a result in an input's memory, as a backward region does


class Stores(Enum):
    """Which of an event's inputs are stored, if the trace lacks them."""

    ALL = auto()  # replay runs the work on them
    # Replay runs neither of the others, but a NaN must not enter them unseen.
    FROM_OUTSIDE = auto()  # what a collective sends, but not another collective's result, which may be on its way
    UNDIGESTED = auto()  # what a region with no graph reads, but not the activations from another such region


class Launch(NamedTuple):
    """Work outside the dispatcher: a compiled region, a graph, a kernel. It takes an op's place in an event."""

    name: str
    device: torch.device
    inputs: tuple[tuple[str, Access], ...] = ()  # the name of each of the event's tensors, and what is done to it
    results: Results = Results.UNKNOWN
    other_devices: tuple[torch.device, ...] = ()  # GPUs that it runs on too
    stores: Stores = Stores.UNDIGESTED
    unneeded: int = 0  # how many of its first inputs are never stored
    is_replayed: bool = False  # any replay can run it, so its results need no storing
    draws: bool = False  # from its device's default generator
    reaches_host: bool = False  # it copies to or from pinned memory, and the host does not wait
    subject: Any = None  # for observers: the region or the kernel

    @property
    def is_transfer(self) -> bool:
        return False


class Digests(NamedTuple):
    """The outputs that one device digests."""

    device: torch.device
    prepared: Any  # by that device's back end
    outputs: list[int] | None  # None for a download, which is digested at its source, and for an IndexedDigest


@dataclass(slots=True, eq=False)
class OutputSpec:
    """The outputs of a plan. Most plans only ever have one."""

    tensors: list[TensorMetadata]
    pinned: bool | None
    head: int  # of its END record
    record: struct.Struct
    digests: list[Digests] = field(default_factory=list)
    replayable: list[tuple[int, int, int]] = field(default_factory=list)  # mutated outputs, with the bytes written
    small_results: list[int] = field(default_factory=list)  # small results that may steer the program, so are stored


@dataclass(slots=True, eq=False)
class CallPlan:
    """One way of calling an op or a launch. It belongs to one thread, and serves every segment."""

    op: Operator | None  # None for a launch
    columns: dict[str, Any]  # of the trace, apart from `args` and `thread`
    inputs: list[TensorMetadata]
    role: Role
    device: torch.device
    arguments: list[str] = field(default_factory=list)  # the JSON of `args`, cut at each float
    other_devices: tuple[torch.device, ...] = ()
    reads: list[tuple[int, int, int]] = field(default_factory=list)  # inputs to store, with their bytes
    stores: Stores = Stores.ALL
    is_replayed: bool = False
    needs_keys: bool = False  # whether to restore the caller's dispatch keys around the call
    blocks: bool = False  # it is a copy that itself waits for its stream
    is_async_download: bool = False
    keeps_layouts: bool = False  # its outputs are its mutated inputs, which it cannot resize
    outputs: dict[tuple[Any, ...], OutputSpec] = field(default_factory=dict)
    view: OutputSpec | None = None  # of a view of its first input, whose layouts the call decides
    readers: Readers | None = None  # of its settings
    # The rest follows from the above, and is here since the hot path cannot afford to work it out.
    device_type: str = field(init=False)
    computes: bool = field(init=False)
    is_view: bool = field(init=False)
    written: list[int] = field(init=False)
    head: int = field(init=False)  # of its BEGIN record
    record: struct.Struct = field(init=False)

    def __post_init__(self) -> None:
        self.device_type = self.device.type
        self.computes, self.is_view = self.role in (Role.COMPUTE, Role.OPAQUE), self.role == Role.VIEW
        # The parts of a mutated sparse tensor are found anew after the op, which may have replaced them.
        self.written = [at for at, item in enumerate(self.inputs) if item.access in _WRITTEN and "." not in item.name]
        self.head, self.record = shape_of_record(Record.BEGIN, Begin.REFS - 1 + 3 * len(self.inputs))
        self.columns |= {"role": self.role, "device": str(self.device), "inputs": self.inputs}

    def arguments_with(self, floats: list[str]) -> str | None:
        """The `args` column of a call with these floats, as `scan` gives them."""
        if not self.arguments:
            return None
        numbers = map(float.fromhex, floats)
        texts = (repr(number) if math.isfinite(number) else json.dumps(encode(number, id)) for number in numbers)
        return "".join(itertools.chain.from_iterable(itertools.zip_longest(self.arguments, texts, fillvalue="")))


def plan_launch(
    launch: Launch, given: list[torch.Tensor], others: dict[str, Any], tensors: list[torch.Tensor],
    states: Sequence[StorageState],
) -> CallPlan:  # fmt: skip
    """`tensors` are the given ones, each followed by its parts if it is sparse. `others` are its other arguments."""
    inputs = describe(
        ((name, access, tensor) for (name, access), tensor in zip(launch.inputs, given, strict=True)), tensors, states
    )
    plan = CallPlan(None, {"kind": Kind.LAUNCH, "op": launch.name}, inputs, Role.OPAQUE, launch.device)
    plan.other_devices, plan.stores, plan.is_replayed = launch.other_devices, launch.stores, launch.is_replayed
    plan.arguments = _arguments(others) if others else []
    plan.columns |= {"non_blocking": True, "pinned": True} if launch.reaches_host else {}
    if launch.results != Results.UNKNOWN:
        reads = _reads(inputs, states, floats_only=launch.stores is not Stores.ALL)
        plan.reads = [read for read in reads if read[0] >= launch.unneeded]
    return plan


def plan_op(
    op: Operator, arguments: dict[str, Any], tensors: list[torch.Tensor], states: Sequence[StorageState]
) -> CallPlan:
    named = (
        (leaf, op.access(name, arguments), item)
        for name, value in arguments.items()
        for leaf, item in leaves(name, value)
        if torch.is_tensor(item)
    )
    inputs = describe(named, tensors, states)
    target = resolve(arguments["device"]) if isinstance(arguments.get("device"), torch.device) else None
    device, role = _device_of(target, inputs, states), op.role
    if device.type == "meta":
        role = Role.VIEW
    elif role == Role.COMPUTE and not all(state.id or state.tag[1] == SPARSE for state in states):
        role = Role.OPAQUE
    plan = CallPlan(op, {"kind": Kind.OP, "op": op.name}, inputs, role, device, _arguments(arguments))
    plan.reads = _reads(inputs, states, floats_only=op.is_collective)
    plan.stores = Stores.FROM_OUTSIDE if op.is_collective else Stores.ALL
    plan.is_replayed = role == Role.COMPUTE
    plan.needs_keys = role == Role.OPAQUE or _needs_keys(op, arguments, tensors)
    is_over_lists = op.base.startswith(("_foreach_", "_fused_")) and op.base.endswith("_") and not op.schema.returns
    plan.keeps_layouts = is_over_lists and plan.is_replayed and all(state.id for state in states)
    if op.is_transfer and plan.computes and tensors:
        _plan_copy(plan, bool(arguments.get("non_blocking")), tensors, target)
    return plan


def describe(
    named: Iterator[tuple[str, str, torch.Tensor]], tensors: list[torch.Tensor], states: Sequence[StorageState]
) -> list[TensorMetadata]:
    labels = ((part, access) for name, access, tensor in named for part, _ in sparse.with_parts(name, tensor))
    return TensorMetadata.of_each(labels, tensors, states)


def _device_of(
    target: torch.device | None, inputs: list[TensorMetadata], states: Sequence[StorageState]
) -> torch.device:
    """Where the work runs: the device that it is asked for, or writes on, or reads from, if that is not the CPU."""
    written = (state for item, state in zip(inputs, states, strict=True) if item.access in _WRITTEN)
    devices = [*filter(None, [target]), *(state.memory.device for state in (*written, *states))]
    if target and target.type != "meta":  # to_empty makes real memory like a meta tensor
        devices = [device for device in devices if device.type != "meta"]
    return next((device for device in devices if device.type != "cpu"), _CPU)


def _reads(
    inputs: list[TensorMetadata], states: Sequence[StorageState], *, floats_only: bool
) -> list[tuple[int, int, int]]:
    return [
        (at, *item.extent)
        for at, (item, state) in enumerate(zip(inputs, states, strict=True))
        if item.access in _READ and state.id and 0 not in item.shape and (is_floating(item.dtype) or not floats_only)
    ]


def json_with_holes(arguments: dict[str, Any], hole_for: Callable[[str, Any], object]) -> str:
    """The `args` column. `hole_for` gets an argument's name and one of its values, and gives its stand-in or None."""
    positions = itertools.count()

    def template(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [template(name, item) for item in value]
        return hole_for(name, value) or encode(value, lambda _: next(positions))

    return json.dumps({name: template(name, value) for name, value in arguments.items()})


def _arguments(arguments: dict[str, Any]) -> list[str]:
    text = json_with_holes(arguments, lambda _, value: _FLOAT if type(value) is float else None)
    return text.split(json.dumps(_FLOAT))


def _needs_keys(op: Operator, arguments: dict[str, Any], tensors: list[torch.Tensor]) -> bool:
    """Restoring them costs microseconds, so real arithmetic, which makes no conjugate views inside, goes without."""
    if op.calls_ops or any(tensor.dtype.is_complex or tensor.is_neg() for tensor in tensors):
        return True
    is_known = is_classified(op) or op.role != Role.COMPUTE
    complex_inside = op.family in traits.LINEAR_ALGEBRA or op.family in traits.FOURIER_TRANSFORMS or not is_known
    return complex_inside or getattr(arguments.get("dtype"), "is_complex", False)


def _plan_copy(plan: CallPlan, non_blocking: bool, tensors: list[torch.Tensor], target: torch.device | None) -> None:
    """The last input is the source."""
    source = tensors[-1].device
    destination = tensors[0].device if plan.written else target or source
    ends = ["host" if device.type == "cpu" else "device" for device in (source, destination)]
    hosts = [tensor for tensor in tensors if tensor.is_cpu]
    pinned = all(map(is_pinned, hosts)) if hosts and ends[0] != ends[1] else None
    plan.columns |= {"non_blocking": non_blocking, "direction": "_to_".join(ends), "pinned": pinned}
    plan.blocks = ends[0] != ends[1] and not non_blocking
    plan.is_async_download = ends == ["device", "host"] and non_blocking
    if source != plan.device and source.type == plan.device.type == "cuda":
        plan.other_devices = (source,)
