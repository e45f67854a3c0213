"""One row of a trace, as plain values."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import PurePath
from typing import Any, NamedTuple

from dispatchdbg.model.digest import Digest
from dispatchdbg.model.names import Name, TensorRole

StorageId = int
StreamId = int
START = "at the start"  # the reason of a wait after which nothing is queued, and nothing earlier is known
SPARSE = "sparse"  # the trait of a tensor whose memory is that of its parts, which follow it
COMPILED_REGION = "inductor.compiled_region"  # the `op` of a call of what torch.compile generated
GRAPH_REPLAY = "cuda.graph_replay"
GRAPH = "graph"  # in the `detail` of a compiled region: the index of the value event that holds its graph
NO_GRAPH = "no_graph"  # in its place: why none was stored
CAPTURE = "capture"  # in the `detail` of a CUDA graph's replay: the first and last index of its capture
FREED = "freed"  # there too: the storages that the graph uses, and that the program has let go of
OVERWRITTEN = "overwritten"  # in the `detail` of an op that takes the results of two replays for two tensors
SOURCE = "source_hash"  # in the `detail` of a Triton kernel's launch
TRIAL = "trial"  # there too, if an autotuner launched it
BEGIN = "begin"  # in the `detail` of a boundary that ends something: the index of the one that began it
NATIVE_THREAD = "native-"  # how the name of a thread begins that Python did not start
OTHER_STREAMS = "other_streams"  # in the `detail` of work that spans GPUs: its stream on each of the others
WAITS_FOR = "waits_for"  # in the `detail` of such work while it is queued: the GPUs that have not reached it


class Kind(StrEnum):
    OP = "op"  # a call through the dispatcher
    LAUNCH = "launch"  # work outside the dispatcher that was seen to start
    VALUE = "value"  # bytes stored in the values file
    WAIT = "wait"  # dispatchdbg itself waited for the device; this orders nothing
    SYNC = "sync"  # the program ordered one thing after another; `op` is a Sync
    ACCESS = "access"  # the program read a tensor, or took its address, with no op
    PROBE = "probe"  # digests of tensors between ops: for check_inputs, and of what a collective carries
    BOUNDARY = "boundary"  # a custom autograd function or a checkpointed block begins or ends; `op` is a Boundary


class Boundary(StrEnum):
    """`forward` of a backward or a recomputation is the boundary at which its first run began."""

    FORWARD = "function.forward"  # its inputs are the function's
    BACKWARD = "function.backward"  # its inputs are the incoming gradients, named as the outputs are
    CHECKPOINT = "checkpoint.forward"
    RECOMPUTATION = "checkpoint.recomputation"
    END = "end"  # its inputs are the differentiable outputs, or the gradients that a backward returned


class Sync(StrEnum):
    """`detail` has the event's id as "event", or none if its record was not seen, and the op it is in as "within"."""

    EVENT_RECORD = "event.record"
    EVENT_WAIT = "event.wait"  # a stream waits
    EVENT_SYNCHRONIZE = "event.synchronize"  # the host waits, from here on down
    EVENT_QUERY = "event.query"  # only polls that succeed are recorded
    STREAM_SYNCHRONIZE = "stream.synchronize"
    STREAM_QUERY = "stream.query"
    DEVICE_SYNCHRONIZE = "device.synchronize"
    WORK_WAIT = "work.wait"  # for a collective, by any means. It is no wait for the device
    WORK_FUTURE = "work.get_future"  # from here on, C++ may wait for the collective unseen


class Role(StrEnum):
    COMPUTE = "compute"  # computes or copies values
    OPAQUE = "opaque"  # does so too, but replay cannot count on running it
    ALLOCATE = "allocate"
    VIEW = "view"  # touches no values


class Phase(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"


class Status(StrEnum):
    """What the host saw."""

    RETURNED = "returned"
    RAISED = "raised"
    RUNNING = "running"  # still inside the call when the process died, or when the trace was read


class Progress(StrEnum):
    """What the device's marks say."""

    QUEUED = "queued"
    STARTED = "started"
    FINISHED = "finished"


class Access(StrEnum):
    NONE = "none"  # only its shape, dtype or device matters
    READ = "read"
    WRITE = "write"  # overwritten without being read
    UPDATE = "update"


class Source(StrEnum):
    """Why a value was stored."""

    OUTSIDE = "outside"  # it was made before the segment began, or where the mode cannot see
    UNWRITTEN = "unwritten"  # it was allocated in the trace, and no op wrote it
    OPAQUE = "opaque"  # opaque work wrote it
    SHARED = "shared"  # code outside the dispatcher holds its address
    RESULT = "result"  # a small result that may steer the program
    GENERATOR = "generator"
    GRAPH = "graph"  # the definition of a compiled region


# Python 3.11 is slow to look up an enum's member, and these are asked for each row.
_READS, _COMPUTING = (Access.READ, Access.UPDATE), (Role.COMPUTE, Role.OPAQUE)


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    library: bool  # in an installed package, not the user's own project


def project_frame(stack: list[Frame]) -> Frame | None:
    """The user's own innermost frame, where the innermost of all is a library's."""
    if stack and stack[0].library:
        return next((frame for frame in stack if not frame.library), None)
    return None


class Part(NamedTuple):
    """The digest of the elements that an op indexed. It says nothing of the rest of the tensor."""

    digest: Digest
    numel: int


class _Nameable:
    """A name is looked up only if it is asked for. It is no field, so that copies and comparisons leave it out."""

    __slots__ = ("_lookup",)

    def name_through(self, lookup: Callable[[Any], Name | None]) -> None:
        object.__setattr__(self, "_lookup", lookup)

    @property
    def named(self) -> Name | None:
        """What the program calls it, if it is a parameter, a gradient, a buffer, an optimizer's state or a loss."""
        lookup: Callable[[Any], Name | None] | None = getattr(self, "_lookup", None)
        return lookup(self) if lookup else None


@dataclass(frozen=True, slots=True)
class TensorRef(_Nameable):
    """A tensor as one op saw it. `storage` is 0 where it has no plain memory (sparse, meta, a subclass)."""

    name: str
    access: str
    dtype: str
    itemsize: int
    device: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    traits: str  # words among: conj, neg, zero, shared, or why it has no plain memory
    storage: StorageId
    address: int
    nbytes: int
    digest: Digest | None = None  # of all of its elements
    part: Part | None = None  # in its place, if only the elements that the op indexed were digested

    @property
    def any_digest(self) -> Digest | None:
        """What it shows is in the tensor. What it does not show may be there too."""
        return self.part.digest if self.part else self.digest

    @property
    def digested_numel(self) -> int:
        return self.part.numel if self.part else self.numel

    @property
    def shows_non_finite(self) -> bool:
        return (digest := self.any_digest) is not None and not digest.finite

    def summary(self) -> str | None:
        if self.part:
            return f"{self.part.digest.summary()}, in the {self.part.numel:,} indexed elements"
        return self.digest.summary() if self.digest else None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> tuple[int, int]:
        return extent(self.shape, self.stride, self.offset, self.itemsize)

    @property
    def fills_storage(self) -> bool:
        return self.extent == (0, self.nbytes) and is_dense(self.shape, self.stride)

    @property
    def is_replayable(self) -> bool:
        return bool(self.storage) or self.traits == SPARSE

    @property
    def is_read(self) -> bool:
        return self.access in _READS

    @property
    def label(self) -> str | None:
        """Its name, for a report. A loss needs none."""
        return str(name) if (name := self.named) and name.role != TensorRole.LOSS else None

    def __str__(self) -> str:
        text = f"{self.dtype}[{', '.join(map(str, self.shape))}]"
        return f"{text} ({label})" if (label := self.label) else text


def extent(shape: tuple[int, ...], stride: tuple[int, ...], offset: int, itemsize: int) -> tuple[int, int]:
    """The first byte of its storage that a tensor covers, and the one after its last."""
    if 0 in shape:
        return 0, 0
    last = offset + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return offset * itemsize, (last + 1) * itemsize


def is_floating(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat", "complex"))


def is_dense(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    """Whether the elements fill their extent, each byte once."""
    expected = 1
    for step, size in sorted(zip(stride, shape, strict=True)):
        if size != 1 and step != expected:
            return False
        expected *= size
    return True


@dataclass(slots=True)
class Event:
    """Field by field, the columns of `store.schema.EVENTS`."""

    index: int
    kind: str
    op: str | None = None
    role: str | None = None
    device: str | None = None
    stream: StreamId | None = None
    thread: str | None = None
    non_blocking: bool | None = None
    direction: str | None = None
    pinned: bool | None = None
    file: str | None = None
    line: int | None = None
    stack: list[Frame] = field(default_factory=list)
    module: str | None = None
    phase: str | None = None
    forward: int | None = None
    step: int = 0
    segment: int = 0
    args: str | None = None
    flags: str | None = None
    inputs: list[TensorRef] = field(default_factory=list)
    outputs: list[TensorRef] = field(default_factory=list)
    status: str | None = None
    progress: str | None = None
    divergence: float | None = None
    detail: str | None = None

    @property
    def details(self) -> dict[str, Any]:
        return _object(self.detail)

    @property
    def arguments(self) -> dict[str, Any]:
        return _object(self.args)

    @property
    def settings(self) -> dict[str, Any]:
        return _object(self.flags)

    @property
    def devices(self) -> list[str | None]:
        """Its own, and any other GPU that it runs on."""
        return [self.device, *self.details.get(OTHER_STREAMS, ())]

    @property
    def computes(self) -> bool:
        """Whether coverage counts this event."""
        return self.role in _COMPUTING

    @property
    def name(self) -> str:
        """The op as a report names it."""
        return short_name(self.op or self.kind)

    @property
    def location(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}" if self.file else "an unknown line"

    @property
    def place(self) -> str:
        """For use inside a sentence."""
        return f"op {self.index} at {self.location}"


def short_name(op: str) -> str:
    return op.removesuffix(".default")


def _object(text: str | None) -> dict[str, Any]:
    return dict(json.loads(text)) if text else {}
