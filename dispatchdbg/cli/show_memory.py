"""What held each device's memory, as `show --memory` prints it."""

from dispatchdbg.analysis import footprint
from dispatchdbg.analysis.footprint import Footprint, Holding
from dispatchdbg.analysis.selection import matching
from dispatchdbg.model.events import Kind
from dispatchdbg.model.sizes import in_units
from dispatchdbg.report import text
from dispatchdbg.report.console import Line, note_line
from dispatchdbg.store.paths import shown
from dispatchdbg.store.reader import Trace

_MOST_LINES = 15
_MOST_MODULES = 8
_MOST_GROWING = 8


def lines(trace: Trace) -> list[Line]:
    result: list[Line] = []
    for held in footprint.peaks(trace):
        result += [*_device(trace, held), []]
    if not result:
        return [[("the trace has no tensor that holds memory", "")]]
    if not trace.info.censuses:
        result.append(note_line("this trace has no census, so each tensor counts only until the last op that uses it"))
    return [*result, note_line("these are the tensors that recorded ops made or used, without workspaces and caches")]


def _device(trace: Trace, held: Footprint) -> list[Line]:
    size = f"{in_units(held.nbytes)} in {text.counted(len(held.births), 'tensor')}"
    when = "when it ran out" if footprint.ran_out_on(trace, held.device) else "at the peak"
    if op := next(matching(trace, kind=Kind.OP, before=held.event + 1, backward=True), None):
        when += f", in step {op.step}, at {op.name} ({op.place})"
    result: list[Line] = [[(held.device, "bold cyan"), (f": {'' if held.is_exact else 'at least '}{size} {when}", "")]]
    result += [[("by line", "bold")]]
    for holding in held.holdings[:_MOST_LINES]:
        result += _holding(trace, holding, f"{text.counted(len(holding.births), 'tensor')}, {holding.makers}")
    if rest := held.holdings[_MOST_LINES:]:
        result.append(_row(sum(one.nbytes for one in rest), f"from {text.counted(len(rest), 'other line')}"))
    if held.unattributed:
        result.append(_row(held.unattributed, "in tensors that no op of this trace has, as when segments were dropped"))
    if modules := footprint.bytes_by("module", held.births):
        result += [[("by module", "bold")], *(_row(size, name) for name, size in modules[:_MOST_MODULES])]
    if growing := [one for one in held.holdings if one.growth]:
        result.append([("what grew", "bold")])
        for holding in growing[:_MOST_GROWING]:
            result += _holding(trace, holding, str(holding.growth))
    return result


def _row(nbytes: int, what: str) -> Line:
    return [(f"{in_units(nbytes):>12}  ", "bold"), (what, "")]


def _holding(trace: Trace, holding: Holding, about: str) -> list[Line]:
    file, line = holding.births[0].file, holding.births[0].line
    where = f"{shown(file)}:{line}" if file else "an unknown line"
    source = (trace.info.source(file, line) or "").strip()
    return [[*_row(holding.nbytes, where), (f"  {source}", "dim")], [(" " * 14 + about, "")]]
