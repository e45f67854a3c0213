"""Which rows of a batch a `non-finite` finding is about. A digest has only counts, so that takes a replay."""

import contextlib

from dispatchdbg.model.errors import DispatchdbgError
from dispatchdbg.model.events import Event, TensorRef
from dispatchdbg.model.findings import Finding, FindingKind
from dispatchdbg.model.rows import rows_of
from dispatchdbg.replay.ipc.client import OutOfTime, Worker, WorkerDied
from dispatchdbg.store.reader import Trace

_MOST_FINDINGS = 3
_SECONDS = 60


def add_to(trace: Trace, findings: list[Finding], worker: Worker) -> None:
    wanted = [one for one in findings if one.kind == FindingKind.NON_FINITE and "tensor" in one.evidence]
    with contextlib.suppress(DispatchdbgError, OutOfTime, WorkerDied, KeyboardInterrupt):  # the finding stands without
        for finding in wanted[:_MOST_FINDINGS]:
            _add_own(trace, finding, worker)
            _add_start(trace, finding, worker)


def _add_own(trace: Trace, finding: Finding, worker: Worker) -> None:
    event, evidence = trace.event(finding.index or 0), finding.evidence
    side = "inputs" if evidence["cause"] in ("outside", "opaque") else "outputs"
    ref = next((ref for ref in getattr(event, side) if ref.name == evidence["tensor"]), None)
    is_everywhere = ref and ref.digest and ref.digest.nan + ref.digest.inf == ref.numel
    if ref and not is_everywhere and (rows := _rows(trace, worker, event, side, ref, None)):
        evidence["rows"] = rows
        finding.notes.insert(0, f"the {evidence['value']} is only in {rows_of(rows, ref.shape)} of {ref}")


def _add_start(trace: Trace, finding: Finding, worker: Worker) -> None:
    start = finding.evidence.get("start", {})
    place = next(
        (one for one in finding.related if one.role in ("jump", "start") and one.index == start.get("index")), None
    )
    if place and place.index is not None and start["output"] and not start["rows"]:
        event = trace.event(place.index)
        ref = next(ref for ref in event.outputs if ref.name == start["output"])
        if rows := _rows(trace, worker, event, "outputs", ref, start["limit"]):
            start["rows"] = rows
            place.message += f"; the large values are in {rows_of(rows, ref.shape)}"


def _rows(trace: Trace, worker: Worker, event: Event, side: str, ref: TensorRef, limit: float | None) -> list[int]:
    if not ref.shape or ref.shape[0] < 2:
        return []
    request = {"method": "rows", "run": trace.info.run, "index": event.index, "side": side, "name": ref.name}
    return list(worker.ask("values", request | {"limit": limit}, lambda _: None, _SECONDS)["rows"])
