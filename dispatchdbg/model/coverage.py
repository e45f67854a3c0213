"""Which computation was checked, which was not, and whether that keeps a run from being called clean."""

from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple, Self

from dispatchdbg.model import traits
from dispatchdbg.model.events import COMPILED_REGION, GRAPH, GRAPH_REPLAY, TRIAL, Event, Kind, project_frame

DOES_NOT_FIT = "does not fit in the trace"  # in the note of a recording that had to leave tensors out
_MOST_SITES = 2000  # beyond this many, unchecked ops are counted by reason alone


class _Wording(NamedTuple):
    summary: str  # follows a count. It is a key of `Coverage.unchecked`, which programs read, so it never changes
    what: str  # follows an op and its line
    remedy: str | None  # None if nothing is missing: the op computed nothing, or the user left it out


_ACCEPT = "nothing can check it, and --ignore accepts it as it is"


class Reason(Enum):
    """Why an op was not checked."""

    CUSTOM_OP = _Wording("opaque", "a custom op", "pass --import with the file or module that registers it")
    COMPILED_REGION = _Wording(
        "opaque", "a compiled region with no stored graph", "record with --eager to check its ops"
    )
    GRAPH_REPLAY = _Wording(
        "opaque", "a CUDA graph whose capture was not recorded", "record the capture too, or a run with no graph"
    )
    NOT_COMPILED = _Wording(
        "that could not be compiled again",
        "its graph could not be compiled here",
        "bisect on the recorded machine, or record with --shadow",
    )
    UNMATCHED_DRAWS = _Wording(
        "whose random numbers could not be matched to their ops",
        "its random numbers could not be matched to its ops",
        "record with torch._inductor.config.fallback_random = True, or with --eager",
    )
    KERNEL = _Wording("opaque", "a Triton kernel", "pass --import with the file or module that defines it")
    UNDEFINED = _Wording(
        "with no definition",
        "it agrees with itself, but nothing says what it should compute",
        "define that with @dispatchdbg.reference, or accept it with --ignore",
    )
    TRIAL = _Wording("opaque", "a trial run of an autotuner", None)
    OPAQUE = _Wording("opaque", "an op that cannot be run again", _ACCEPT)
    IN_REGION = _Wording("opaque", "a kernel of a compiled region, which is listed itself", None)
    COLLECTIVE = _Wording("opaque", "a collective, whose result is an input here", None)
    FILE = _Wording("opaque", "an op on a file, whose result is an input", None)
    UNUSUAL_TENSORS = _Wording(
        "on nested, quantized or other unusual tensors", "an op on nested, quantized or MKL-DNN tensors", _ACCEPT
    )
    TOO_LARGE = _Wording(
        "too large, with no way to slice them",
        "too large, with no way to slice it",
        "bisect checks it if the host has enough free memory; otherwise record it at a smaller size",
    )
    NO_REFERENCE = _Wording("with no reference", "the CPU has no kernel or definition of it", _ACCEPT)
    REFUSED = _Wording("whose arguments the reference refused", "the reference refused its arguments", _ACCEPT)
    RANDOM = _Wording("random, with no property to check", "random, with no property to check", _ACCEPT)
    ATTENTION_VARIANT = _Wording(
        "with packed sequences, ALiBi or quantization", "attention with packed sequences, ALiBi or scales", _ACCEPT
    )
    SWIZZLED_SCALES = _Wording("with a swizzled layout of scales", "its scales have a swizzled layout", _ACCEPT)
    RNN_DROPOUT = _Wording(
        "with dropout inside cuDNN's RNN",
        "cuDNN keeps its dropout mask to itself",
        "record with dropout=0, or with torch.backends.cudnn.enabled = False",
    )
    UNCLASSIFIED = _Wording(
        "that differ from float64 with no rule to judge that by",
        "it differs from its float64 result, and no rule says how far it may",
        "look at the difference in the note; if it is what you expect, --ignore accepts the op",
    )
    CHECK_FAILED = _Wording("whose check failed", "its check ran out of memory or failed", "bisect with more memory")
    NOT_REPRODUCED = _Wording(
        "whose recorded result the replay did not reproduce",
        "the run had another result than the replay",
        "record with --shadow, which checks the run's own result",
    )
    NOT_STORED = _Wording(
        "with inputs that were not stored",
        "its inputs are not in the trace, or come from an op that was not replayed",
        "record with --spot-check or --shadow, which need nothing stored, or with a larger --max-size",
    )
    OTHER_DEVICE = _Wording(
        "whose recorded inputs only the recorded device can reproduce",
        "only the recorded device can reproduce its inputs",
        "bisect on a machine with that device",
    )
    NOT_ON_CPU = _Wording("that the CPU cannot run", "the CPU cannot run it", "bisect on a machine with its device")
    MISSING_OP = _Wording("missing from this torch", "this torch lacks it", "bisect with the torch that recorded it")
    MALFORMED = _Wording("that replay cannot run as recorded", "replay cannot run it as recorded", "record it again")
    UNSTORABLE = _Wording(
        "with arguments that cannot be stored", "an argument of it cannot be stored", "record with --shadow"
    )
    RAISED_IN_REPLAY = _Wording("that raised in the replay", "it raised in the replay", "record with --shadow")
    DRIFTED_OUT = _Wording(
        "whose replayed inputs drifted out of its domain",
        "its replayed inputs drifted out of its domain",
        "record with --shadow",
    )
    UNREADABLE = _Wording("its inputs could not be read", "its inputs could not be read", "fix the device's error")
    UNFINISHED = _Wording(
        "did not finish under the shadow", "the shadow did not finish with them", "bisect replays and checks them"
    )
    NOT_SAMPLED = _Wording(
        "outside the spot check's sample", "the spot check left them out", "bisect checks them, and so does --shadow"
    )
    NOT_REPLAYED = _Wording("not replayed", "not replayed", "a whole replay checks them")
    OTHER_SEGMENTS = _Wording("in other segments", "in other segments", "--exhaustive replays every segment")
    AFTER_FAULT = _Wording("from the fault on", "the replay ended at the fault", "fix that fault, and record again")
    BAD_INPUT = _Wording("with a bad input", "it has a bad input", None)
    FAILED = _Wording("that failed in the run", "it failed in the run", None)
    RAISED = _Wording("that raised", "it raised", None)
    NEVER_RAN = _Wording("that never ran", "it never ran", None)
    LEFT_OUT = _Wording("left out by `only`", "left out by `only`", None)
    OTHER_STEPS = _Wording("left out by `steps`", "left out by `steps`", None)

    @property
    def summary(self) -> str:
        return self.value.summary

    @property
    def slug(self) -> str:
        return self.name.lower().replace("_", "-")

    @classmethod
    def from_slug(cls, slug: str) -> "Reason":
        return cls[slug.upper().replace("-", "_")]

    @classmethod
    def of_opaque(cls, event: Event) -> "Reason":
        """For work that replay does not run."""
        op = event.op or ""
        if traits.is_collective(op):
            return cls.COLLECTIVE
        if "within" in event.details:
            return cls.IN_REGION
        if TRIAL in event.details:
            return cls.TRIAL
        if event.kind == Kind.LAUNCH:
            known = {COMPILED_REGION: cls.COMPILED_REGION, GRAPH_REPLAY: cls.GRAPH_REPLAY}
            return known.get(op, cls.KERNEL if op.startswith("triton.") else cls.OPAQUE)
        namespace = op.partition(".")[0]
        if traits.base_name(op) in traits.TOUCHES_FILES or namespace in traits.MEDIA_NAMESPACES:
            return cls.FILE
        return cls.UNUSUAL_TENSORS if namespace in ("aten", *traits.PACKED_NAMESPACES) else cls.CUSTOM_OP


@dataclass
class Unchecked:
    """The calls of one op, from one line, that were not checked. With no op, all that have this reason."""

    reason: Reason
    op: str | None = None
    file: str | None = None
    line: int | None = None
    caller_file: str | None = None  # the user's own line, where `file` is a library's
    caller_line: int | None = None
    index: int | None = None  # of the first call
    count: int = 0
    ignored: bool = False
    in_region: bool = False  # it is a node of a compiled region's graph

    @property
    def prevents_clean(self) -> bool:
        return self.reason.value.remedy is not None and not self.ignored

    def to_json(self) -> dict[str, Any]:
        _, what, remedy = self.reason.value
        return {**asdict(self), "reason": self.reason.slug, "message": what, "remedy": remedy}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        fields = {name: value for name, value in data.items() if name not in ("message", "remedy")}
        return cls(**{**fields, "reason": Reason.from_slug(data["reason"])})


@dataclass
class Coverage:
    """Counts of ops that compute or copy values."""

    checked: int = 0  # against the reference
    sampled: int = 0  # the part of `checked` that was done on slices
    unchecked: Counter[str] = field(default_factory=Counter)  # by the summary of a reason
    matched: int = 0  # replayed to the very bits that were recorded
    close: int = 0  # replayed to within rounding or drift of what was recorded
    unchecked_ops: list[Unchecked] = field(default_factory=list)
    graph_nodes: int = 0  # of compiled regions and CUDA graphs, for each call. A call counts as one op above
    graph_nodes_checked: int = 0

    def __post_init__(self) -> None:
        self._sites = {(one.reason, one.op, one.file, one.line): one for one in self.unchecked_ops}

    @property
    def total(self) -> int:
        return self.checked + sum(self.unchecked.values())

    @property
    def is_complete(self) -> bool:
        """Whether it allows the verdict `clean`."""
        accounted = self.checked or any(one.ignored for one in self.unchecked_ops)
        return bool(accounted) and not any(one.prevents_clean for one in self.unchecked_ops)

    def skip(self, reason: Reason, event: Event) -> None:
        new = Unchecked(reason, event.op, event.file, event.line, index=event.index, count=1)
        new.in_region = GRAPH in event.details and event.op != COMPILED_REGION
        if caller := project_frame(event.stack):
            new.caller_file, new.caller_line = caller.file, caller.line
        self._add(new)

    def skip_many(self, reason: Reason, count: int) -> None:
        if count > 0:
            self._add(Unchecked(reason, count=count))

    def skip_as(self, like: Unchecked, count: int) -> None:
        self._add(replace(like, count=count))

    def _add(self, new: Unchecked) -> None:
        self.unchecked[new.reason.summary] += new.count
        if len(self._sites) >= _MOST_SITES and (new.reason, new.op, new.file, new.line) not in self._sites:
            new = Unchecked(new.reason, count=new.count, ignored=new.ignored)
        known = self._sites.setdefault((new.reason, new.op, new.file, new.line), new)
        if known is new:
            self.unchecked_ops.append(new)
        else:
            known.count += new.count
            known.ignored &= new.ignored

    def checked_after_all(self, reason: Reason, event: Event, *, sampled: bool = False) -> None:
        """Count as checked an op that `skip` was given."""
        key = (reason, event.op, event.file, event.line)
        if not (known := self._sites.get(key)):
            return
        self.checked, self.sampled = self.checked + 1, self.sampled + sampled
        self.unchecked -= Counter([reason.summary])
        known.count -= 1
        if not known.count:
            self.unchecked_ops.remove(self._sites.pop(key))

    def include(self, other: "Coverage") -> None:
        """Add the counts of another process."""
        self.checked += other.checked
        self.sampled += other.sampled
        self.matched += other.matched
        self.close += other.close
        self.graph_nodes += other.graph_nodes
        self.graph_nodes_checked += other.graph_nodes_checked
        for one in other.unchecked_ops:
            self._add(replace(one))

    def counts(self) -> dict[str, Any]:
        names = ("checked", "sampled", "unchecked", "matched", "close", "graph_nodes", "graph_nodes_checked")
        counts = {name: getattr(self, name) for name in names}
        return counts | {"unchecked": dict(self.unchecked)}

    def to_json(self) -> dict[str, Any]:
        return {**self.counts(), "unchecked_ops": [one.to_json() for one in self.unchecked_ops]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        if "unchecked_ops" in data:
            ops = [Unchecked.from_json(one) for one in data["unchecked_ops"]]
        else:  # a trace of format 1 has the shadow's counts alone
            reasons = {reason.summary: reason for reason in Reason} | {"opaque": Reason.OPAQUE}
            counts = data["unchecked"].items()
            ops = [Unchecked(reasons.get(summary, Reason.CHECK_FAILED), count=count) for summary, count in counts]
        return cls(**{**data, "unchecked": Counter(data["unchecked"]), "unchecked_ops": ops})
