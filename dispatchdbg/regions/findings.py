"""Findings about a region, the same way for the shadow and the replay."""

from dataclasses import replace

from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.errors import describe
from dispatchdbg.model.events import Event, Phase, Role
from dispatchdbg.model.findings import Finding, FindingKind, Related
from dispatchdbg.model.graph import Graph
from dispatchdbg.regions.call import RegionCall
from dispatchdbg.regions.check import Judgement
from dispatchdbg.regions.draws import DrawLog
from dispatchdbg.regions.eager import OpFailed, Place
from dispatchdbg.regions.single_ops import judged_ops


def event_at(region: Event, graph: Graph, place: Place) -> Event:
    """A region's event, as if it were that of one op inside it."""
    site, outer = graph.sites[place.node.site], region.module
    stack = [*site.stack, *region.stack[1:]] if site.stack else region.stack
    # A root module goes by its class, and is no part of the paths below it.
    prefix = outer.removeprefix("_orig_mod").lstrip(".") if outer and not outer[0].isupper() else ""
    module = ".".join(filter(None, (prefix, site.module))) or outer
    file, line = stack[0][:2] if stack else (None, None)
    phase = Phase.BACKWARD if place.is_backward else Phase.FORWARD if region.phase == Phase.BACKWARD else region.phase
    return replace(region, op=place.op, file=file, line=line, stack=stack, module=module, phase=phase and str(phase))


def part_of(region: Event) -> Related:
    return Related.at(region, "region", "it is inside the compiled region that begins here")


def bad_input(region: Event, graph: Graph, failure: OpFailed) -> Finding:
    assert failure.violation is not None
    finding = failure.violation.finding_at(event_at(region, graph, failure.place))
    finding.related.append(part_of(region))
    return finding


def op_error(region: Event, graph: Graph, failure: OpFailed) -> Finding | None:
    """For a region that failed in the run too."""
    if failure.__cause__ is None:
        return None
    event = event_at(region, graph, failure.place)
    finding = Finding.at(event, FindingKind.OP_ERROR, f"{event.name} raised {describe(failure.__cause__)}")
    finding.related.append(part_of(region))
    finding.evidence["stage"] = "kernel"
    return finding


def of_custom_ops(region: Event, call: RegionCall, log: DrawLog | None) -> Finding | tuple[Reason, Event] | None:
    """The graph's definition takes a custom op at its word, so each is checked by itself. Gives one that is not."""
    for place, _, judgement in () if call.graph.is_built_in else judged_ops(call, log, Role.OPAQUE):
        if judgement.mismatch:
            return wrong_result(region, call.graph, Judgement(mismatch=judgement.mismatch, kernel=place), False)
        if judgement.unchecked:
            return judgement.unchecked, event_at(region, call.graph, place)
    return None


def wrong_result(region: Event, graph: Graph, judgement: Judgement, is_recorded: bool) -> Finding:
    """`is_recorded` says that the results that were judged have the very bits of the run."""
    found, kernel = judgement.mismatch, judgement.kernel
    assert found is not None
    event = event_at(region, graph, kernel) if kernel else region
    finding = Finding.at(event, FindingKind.WRONG_RESULT, f"{event.name} on {region.device} {found.headline}")
    finding.details, finding.notes, finding.help = found.details, found.notes, found.help
    finding.evidence = found.evidence | {"wrong_outputs": judgement.wrong, "as_recorded": is_recorded}
    finding.evidence["draws"] = sum(node.draws for node in graph.all_nodes())
    if kernel:
        finding.related.append(part_of(region))
        finding.notes.append("this op's kernel is as wrong without the compiler")
        finding.evidence["stage"] = "kernel"
    return finding
