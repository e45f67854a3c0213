"""The `ignore` option. A muted finding takes its symptoms with it, and the report says that it was there."""

import difflib
import sys
from collections.abc import Sequence

import pyarrow.compute as pc

from dispatchdbg.analysis.passes import Summary
from dispatchdbg.analysis.selection import matching
from dispatchdbg.model.events import COMPILED_REGION, GRAPH, Event, short_name
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind
from dispatchdbg.model.patterns import (
    line_named,
    names_call,
    names_file,
    names_finding,
    names_op,
    names_unchecked,
    words,
)
from dispatchdbg.model.run import RunInfo
from dispatchdbg.store.graphs import StoredGraphs
from dispatchdbg.store.reader import Trace

_OPS = Summary(["op"], lambda batch: list(map(sys.intern, pc.unique(batch["op"]).drop_null().to_pylist())))


def _patterns(info: RunInfo) -> tuple[str, ...]:
    return words(str(info.options.get("ignore") or ""))


def extend(info: RunInfo, patterns: Sequence[str]) -> None:
    """Add the patterns of `bisect` to those of the recording."""
    if patterns:
        info.options["ignore"] = ",".join(dict.fromkeys([*_patterns(info), *patterns]))


def is_muted(finding: Finding, info: RunInfo) -> bool:
    return any(names_finding(pattern, finding) for pattern in _patterns(info))


def has_line_of(event: Event, info: RunInfo) -> bool:
    return any(names_call(pattern, None, [frame[:2] for frame in event.stack]) for pattern in _patterns(info))


def apply(found: Conclusions, info: RunInfo) -> Conclusions:
    if muted := [finding for finding in found.findings if is_muted(finding, info)]:
        found.findings = [finding for finding in found.findings if finding not in muted]
        kinds = ", ".join(dict.fromkeys(finding.kind for finding in muted))
        count = f"{len(muted):,} finding{'s' * (len(muted) > 1)} ({kinds})"
        found.notes.append(f"`ignore` muted {count}")
        found.left_out.append(count)
    accepted = [
        unchecked
        for unchecked in found.coverage.unchecked_ops
        if unchecked.prevents_clean and any(names_unchecked(pattern, unchecked) for pattern in _patterns(info))
    ]
    for unchecked in accepted:
        unchecked.ignored = True
    found.left_out += dict.fromkeys(short_name(unchecked.op or "") for unchecked in accepted)
    return found


def read_ahead(trace: Trace) -> None:
    if _patterns(trace.info):
        _OPS.read_ahead(trace)


def unmatched(trace: Trace) -> list[str]:
    """A warning for each pattern that names no kind of finding, and no op or line of this trace."""
    patterns = [pattern for pattern in _patterns(trace.info) if pattern not in list(FindingKind)]
    if not patterns:
        return []
    ops = list(dict.fromkeys(op for some in _OPS.all(trace) for op in some))
    absent = [one for one in patterns if not line_named(one) and not any(names_op(one, op) for op in ops)]
    # Reading the graphs takes a pass over the rows, so it waits until a pattern needs it.
    nodes = _ops_of_graphs(trace) if absent and COMPILED_REGION in ops else []
    names = [*FindingKind, *(op.split(".")[1] for op in [*ops, *(nodes or ())] if "." in op)]
    where = "this trace or of its stored graphs" if nodes else "this trace"
    warnings = []
    for pattern in patterns:
        if wanted := line_named(pattern):
            file, line = wanted
            if not any(str(line) in lines and names_file(file, name) for name, lines in trace.info.sources.items()):
                warnings.append(f"`ignore` has {pattern}, but no op of this trace was called from that line")
        elif pattern in absent and nodes is not None and not any(names_op(pattern, op) for op in nodes):
            guess = "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(pattern, names, 1))
            warnings.append(f"`ignore` has {pattern}, which is no kind of finding and no op of {where}{guess}")
    return warnings


def _ops_of_graphs(trace: Trace) -> list[str] | None:
    """None if some region's graph cannot be read, since that region may hold any op."""
    indices = [event.details.get(GRAPH) for event in matching(trace, op=COMPILED_REGION)]
    graphs, ops = StoredGraphs(trace), dict[str, None]()
    for index in dict.fromkeys(index if type(index) is int else None for index in indices):
        if (graph := graphs.if_readable(index)) is None:
            return None
        ops |= dict.fromkeys(node.op for node in graph.all_nodes())
    return list(ops)
