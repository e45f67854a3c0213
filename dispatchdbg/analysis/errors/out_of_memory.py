"""Out of memory: what held it, what grew, and the variable that keeps old graphs alive."""

import re

from dispatchdbg.analysis import footprint
from dispatchdbg.analysis.errors.places import point_at
from dispatchdbg.analysis.footprint import Footprint, Holding
from dispatchdbg.analysis.selection import matching
from dispatchdbg.model.events import Event, Phase
from dispatchdbg.model.findings import Finding
from dispatchdbg.model.run import Failure, KeptGraph
from dispatchdbg.model.sizes import in_units
from dispatchdbg.store.reader import Trace

_ASKED = re.compile(r"[Tt]ried to allocate (\d{1,30}(?:\.\d+)?) (bytes|[KMG]iB)")
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_MOST_LINES = 5
_MOST_MODULES = 3
_LEAST_SHARE = 0.02  # of the memory, for a line to be named


def add_to(finding: Finding, trace: Trace, failure: Failure, event: Event | None, error: str) -> bool:
    """False if the trace has no tensor on that device."""
    is_host = "CPUAllocator" in error or "bad_alloc" in error
    named = "cpu" if is_host else event.device if event and event.device != "cpu" else None
    fitting = (one for one in footprint.peaks(trace) if one.device == named or (not named and one.device != "cpu"))
    held = max(fitting, key=lambda one: one.nbytes, default=None)
    asked = _ASKED.search(error)
    wanted = float(asked[1]) * _UNITS[asked[2]] if asked else 0
    amount = f", asking for {in_units(wanted)}" if asked else ""
    device = held.device if held else named
    finding.message = f"{event.name if event else 'torch'} ran out of memory{f' on {device}' if device else ''}{amount}"
    finding.notes.append(f"torch says: {error}")
    if held is None:
        return False
    is_then = footprint.ran_out_on(trace, held.device) is not None
    finding.details.append(f"tensors held {in_units(held.nbytes)}{'' if is_then else ' or more at their peak'}")
    finding.evidence |= {"error": error, "device": held.device, "held_bytes": held.nbytes}
    large = [one for one in held.holdings if one.nbytes >= _LEAST_SHARE * held.nbytes]
    growing = [one for one in large if one.growth]
    for holding in large[:_MOST_LINES] + [one for one in large[_MOST_LINES:] if one.growth][:_MOST_LINES]:
        point_at(finding, trace.event(holding.births[0].event), "grew" if holding.growth else "held", _told(holding))
    _add_totals(finding, held)
    if wanted > held.nbytes:
        finding.help.append("this one request is larger than all that was held: check its shapes, or work in chunks")
    if graph := _kept_graph(failure, growing):
        _add_graph(finding, trace, graph)
    elif growing:
        finding.help.append("look for a list, a cache or a running total that keeps the results of the lines that grew")
    return True


def _told(holding: Holding) -> str:
    count = len(holding.births)
    text = f"{in_units(holding.nbytes)} in {count:,} tensor{'s' * (count != 1)}, {holding.makers}"
    return f"{text}; it {holding.growth}" if holding.growth else text


def _add_totals(finding: Finding, held: Footprint) -> None:
    modules = footprint.bytes_by("module", held.births)
    if large := [f"{in_units(size)} in `{name}`" for name, size in modules if size >= _LEAST_SHARE * held.nbytes]:
        finding.details.append(f"by module: {', '.join(large[:_MOST_MODULES])}")
    if held.unattributed:
        finding.details.append(f"{in_units(held.unattributed)} of that is in tensors that no op of this trace has")


def _kept_graph(failure: Failure, growing: list[Holding]) -> KeptGraph | None:
    """One that reaches back into the first half of the growth, as the graph of the current iteration does not."""
    halfway = [
        (one.growth.since + max(birth.event for birth in one.births)) // 2
        for one in growing
        if one.growth and one.births[0].phase == Phase.FORWARD
    ]
    old = (one for one in failure.graphs if one.oldest is not None and one.oldest < min(halfway, default=0))
    return next(old, None)


def _add_graph(finding: Finding, trace: Trace, graph: KeptGraph) -> None:
    what = f"{graph.tensors:,} tensors that have" if graph.tensors > 1 else "a tensor that has"
    message = f"`{graph.variable}` holds {what} a grad_fn, and so keeps {graph.nodes:,} autograd nodes alive"
    message += f", from op {graph.oldest} on"
    if newest := next(matching(trace, index=graph.newest), None) if graph.newest is not None else None:
        point_at(finding, newest, "kept", f"{message}; the latest is from this line")
    else:
        finding.notes.append(message)
    finding.evidence["kept_by"] = graph.variable
    finding.help.append(
        f"if `{graph.variable}` needs no gradient, fill it through .detach() or .item(), or under no_grad()"
    )
