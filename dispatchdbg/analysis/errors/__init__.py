"""The exception that ended a program, with what torch's message leaves out."""

from dispatchdbg.analysis.errors import mismatch, out_of_memory, stale_save
from dispatchdbg.analysis.progress import describe_inputs
from dispatchdbg.model.errors import is_out_of_memory, is_stale_save
from dispatchdbg.model.events import Event, project_frame
from dispatchdbg.model.findings import Finding, FindingKind, Related
from dispatchdbg.model.run import Failure
from dispatchdbg.store.reader import Trace


def explain(trace: Trace, failure: Failure, event: Event | None) -> Finding | None:
    """`event` is the op that raised. With none, there is a finding only if the trace shows the cause."""
    if is_stale_save(failure.error) and (found := stale_save.explain(trace, failure)):
        return found
    error = str(event.details.get("error")) if event else failure.error
    finding = _at_op(event, error) if event else _at_line(failure)
    if is_out_of_memory(error):
        is_explained = out_of_memory.add_to(finding, trace, failure, event, error)
    else:
        is_explained = mismatch.add_to(finding, trace, failure, event, error)
    return finding if event or is_explained else None


def _at_op(event: Event, error: str) -> Finding:
    return Finding.at(event, FindingKind.OP_ERROR, f"{event.name} raised {error}", details=describe_inputs(event))


def _at_line(failure: Failure) -> Finding:
    """torch checks many arguments in Python, or in a composite op, before any op of the trace begins."""
    finding = Finding(FindingKind.OP_ERROR.value, f"torch raised {failure.error}")
    if failure.stack:
        finding.file, finding.line, *_ = failure.stack[0]
    if caller := project_frame(failure.stack):
        finding.related.append(Related("caller", "called from your code", file=caller.file, line=caller.line))
    return finding
