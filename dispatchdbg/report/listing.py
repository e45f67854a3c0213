"""A trace, and one op of it, as `show` prints them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow.compute as pc

from dispatchdbg.model.events import Event, Kind, Progress, Role, Status, TensorRef
from dispatchdbg.model.run import State
from dispatchdbg.report import text
from dispatchdbg.report.console import Line, escaped
from dispatchdbg.store import schema
from dispatchdbg.store.paths import shown
from dispatchdbg.store.reader import Trace

_STATES = {
    State.LIVE: "still recording",
    State.ENDED: "ended",
    State.DIED: "the process died",
    State.ABANDONED: "recording stopped before the program did",
}
MOST_TENSORS = 40
_COLUMNS = {
    **dict.fromkeys(("op", "step", "phase", "device"), "dim"),
    "name": "cyan",
    "output": "",
    "line": "",
    "module": "dim",
    "": "red",
}
_DISPENSABLE = ("", "device", "module", "phase", "step", "output")  # remarks then get a line of their own


def field(name: str, value: str) -> Line:
    return [(f"{name:<10}", "bold"), (value, "")]


class _Counts:
    """Of the ops of a trace, taken a batch at a time so that memory stays flat."""

    def __init__(self, trace: Trace) -> None:
        self.steps = self.computing = 0
        self.ops: Counter[str | None] = Counter()  # these three by device, with None for all
        self.non_blocking: Counter[str | None] = Counter()
        self.streams: dict[str | None, set[int]] = defaultdict(set)
        kinds = pc.cast([Kind.OP.value, Kind.LAUNCH.value], schema.TEXT)
        roles = pc.cast([Role.COMPUTE.value, Role.OPAQUE.value], schema.TEXT)
        for batch in trace.batches(["kind", "role", "step", "device", "stream", "non_blocking"]):
            is_op = pc.is_in(batch["kind"], kinds)
            self.steps = max(self.steps, pc.max(batch["step"]).as_py())
            self.computing += pc.and_(is_op, pc.is_in(batch["role"], roles)).true_count
            self.ops[None] += is_op.true_count
            for name in trace.info.devices.keys() & pc.unique(batch["device"]).to_pylist():
                here = pc.and_(is_op, pc.equal(batch["device"], name))
                self.ops[name] += here.true_count
                self.non_blocking[name] += pc.and_(here, batch["non_blocking"]).true_count
                self.streams[name].update(pc.unique(batch["stream"].filter(here)).drop_null().to_pylist())


def summary_lines(trace: Trace) -> list[Line]:
    info, counts = trace.info, _Counts(trace)
    state = _STATES.get(State(info.state), info.state) + (f" with {info.failure.error}" if info.failure else "")
    environment = info.environment
    lines = [
        field("trace", shown(trace.path) + (" (truncated)" if trace.truncated else "")),
        field("program", " ".join(map(str, environment.get("command", ())))),
        field(
            "recorded", f"{environment.get('started')} on {environment.get('host')}, torch {environment.get('torch')}"
        ),
        field("state", state),
        field(
            "ops",
            f"{counts.ops[None]:,}, of which {counts.computing:,} compute; "
            f"{text.counted(counts.steps, 'optimizer step')}",
        ),
    ]
    for name, device in info.devices.items():
        parts = [str(device.get("name")), text.counted(counts.ops[name], "op")]
        if streams := sorted(counts.streams[name]):
            handles = ", ".join([*map(hex, streams[:8]), *["..."] * (len(streams) > 8)])
            parts += [f"{text.counted(len(streams), 'stream')} ({handles})"]
            parts += [f"{counts.non_blocking[name]:,} non_blocking copies"]
        parts += [f"dead: {info.device_errors[name]}"] if name in info.device_errors else []
        lines.append(field(name, ", ".join(parts)))
    options = [name for name, value in info.options.items() if value is True]
    values = trace.files.values
    lines.append(field("values", f"{values.stat().st_size / 1e6:,.1f} MB" if values.exists() else "none, so no replay"))
    return (
        lines
        + ([field("options", ", ".join(options))] if options else [])
        + [field("note", note) for note in info.notes]
    )


def remarks_on(event: Event) -> list[str]:
    remarks = [f"stream {event.stream:#x}"] if event.stream else []
    remarks += ["non_blocking"] if event.non_blocking else []
    remarks += [event.details.get("error", "raised")] if event.status == Status.RAISED else []
    remarks += ["never returned"] if event.status == Status.RUNNING else []
    remarks += ["began on the device and did not end"] if event.progress == Progress.STARTED else []
    remarks += ["holds NaN or Inf"] if any(ref.shows_non_finite for ref in event.outputs) else []
    return remarks + ([f"divergence {event.divergence:.3g}"] if (event.divergence or 0) > 1 else [])


def _cells(event: Event) -> list[str]:
    output = str(event.outputs[0]) if event.outputs else ""
    output += f" +{len(event.outputs) - 1}" if event.outputs[1:] else ""
    cells = (event.index, event.step, event.phase, event.device, event.name, output, event.location, event.module or "")
    return [*map(str, cells), ", ".join(remarks_on(event))]


class OpTable:
    """Ops in columns, given a page at a time. Where the terminal is narrow, the least telling columns are left out."""

    def __init__(self, width: int | None = None) -> None:
        self._width = width
        self._widths = [0] * len(_COLUMNS)
        self._kept: list[int] | None = None

    def lines(self, events: Iterable[Event]) -> list[Line]:
        rows = [[escaped(cell) for cell in _cells(event)] for event in events]
        heading = [list(_COLUMNS)] if self._kept is None else []
        self._widths = [
            max(width, *map(len, cells)) for width, *cells in zip(self._widths, *heading, *rows, strict=True)
        ]
        kept = self._kept = self._kept or self._choose()
        styles, lines = list(_COLUMNS.values()), list[Line]()
        for row in (*heading, *rows):
            lines.append(
                [(row[at].ljust(self._widths[at] + 2), "bold" if row in heading else styles[at]) for at in kept]
            )
            if row[-1] and len(row) - 1 not in kept:
                lines.append([(" " * (self._widths[0] + 2) + row[-1], styles[-1])])
        return lines

    def _choose(self) -> list[int]:
        names = list(_COLUMNS)
        kept = list(range(len(names)))
        for name in _DISPENSABLE:
            if self._width and sum(self._widths[at] + 2 for at in kept) - 2 > self._width:
                kept.remove(names.index(name))
        return kept


def _argument(value: Any, event: Event) -> str:
    match value:
        case {"tensor": int(position)} if 0 <= position < len(event.inputs):
            return str(event.inputs[position])
        case list():
            return f"[{', '.join(_argument(item, event) for item in value[:8])}{', ...' if value[8:] else ''}]"
        case dict():
            return " ".join(map(str, value.values()))
    return repr(value)


def tensor_text(ref: TensorRef) -> str:
    parts = [f"{ref.name}: {ref} on {ref.device}", f"strides {list(ref.stride)}" if ref.shape and ref.storage else ""]
    return ", ".join(filter(None, [*parts, f"offset {ref.offset}" if ref.offset else "", ref.traits]))


def arguments_text(event: Event) -> str:
    return ", ".join(f"{name}={_argument(value, event)}" for name, value in event.arguments.items())


def heading_lines(event: Event, trace: Trace) -> list[Line]:
    arguments = arguments_text(event)
    lines: list[Line] = [
        [(f"op {event.index}: ", "bold"), (event.name, "bold cyan"), (f"({arguments})" if event.args else "", "")]
    ]
    lines += [
        text.arrow(frame.file, frame.line, (trace.info.source(frame.file, frame.line) or "").strip())
        for frame in event.stack
    ]
    where = [
        f"step {event.step}",
        event.phase,
        event.module and f"module {event.module}",
        event.device,
        f"thread {event.thread}",
    ]
    where += [f"the backward of op {event.forward}"] if event.forward is not None else []
    where += [(event.direction or "").replace("_", " "), {True: "pinned", False: "pageable", None: ""}[event.pinned]]
    return [*lines, field("where", ", ".join(filter(None, [*where, *remarks_on(event)])))]


def detail_lines(event: Event, trace: Trace, origins: Mapping[int, str]) -> list[Line]:
    """`origins` says, by position, where each input came from."""
    lines = heading_lines(event, trace)
    for position, ref in enumerate(event.inputs[:MOST_TENSORS]):
        lines += [field("input", tensor_text(ref)), *([field("", origins[position])] if position in origins else [])]
    for ref in event.outputs[:MOST_TENSORS]:
        lines += [field("output", tensor_text(ref)), *([field("", summary)] if (summary := ref.summary()) else [])]
    if max(len(event.inputs), len(event.outputs)) > MOST_TENSORS:
        lines.append(field("", f"only the first {MOST_TENSORS} inputs and outputs are shown"))
    lines += [field(name, str(value)) for name, value in event.details.items() if name != "error"]
    settings = ", ".join(f"{name}={value}" for name, value in event.settings.items())
    return lines + ([field("flags", settings)] if settings else [])
