"""Recording work that runs outside the dispatcher: a Triton kernel, a compiled region, a graph."""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from dispatchdbg.devices.base import NO_STREAM
from dispatchdbg.model.events import Access, Kind, Role, Source, Status
from dispatchdbg.ops import sparse
from dispatchdbg.record import nesting
from dispatchdbg.record.origins import next_sequence_number
from dispatchdbg.record.peers import Peers
from dispatchdbg.record.regions import Results, undigested
from dispatchdbg.record.signatures import describe

if TYPE_CHECKING:
    from dispatchdbg.record.recorder import Recorder

Named = dict[str, tuple[torch.Tensor, Access]]


@nesting.records(Kind.LAUNCH)
def launch(
    recorder: "Recorder",
    name: str,
    device: torch.device,
    named: Named,
    work: Callable[[], Any],
    results: Results | None = None,
    others: Sequence[torch.device] = (),
) -> Any:
    """`named` is emptied, so that it keeps no tensor alive. `others` are GPUs that the work runs on too."""
    try:
        within = nesting.enclosing()[0]
        ledger, refs = recorder.segments.ledger, list[int]()
        labels = [(part, how) for label, (tensor, how) in named.items() for part, _ in sparse.with_parts(label, tensor)]
        tensors = [tensor for tensor, _ in named.values()]
        named.clear()
        states = recorder.storages.observe(tensors, [], refs, False)
        inputs = [describe(*label, tensor, state) for label, tensor, state in zip(labels, tensors, states, strict=True)]
        written = [state for state, item in zip(states, inputs, strict=True) if item.access != Access.READ]
        # A kernel inside a compiled region is called from generated code, so it gets the region's line.
        at, backend = recorder.position(nesting.launch_frame() or sys._getframe()), recorder.backend_of(device)
        stream = backend.stream() if backend else NO_STREAM
        peers = Peers.among(others, recorder.backend_of)
        runs = backend is not None and not (stream > 0 and backend.is_capturing(stream))
        if peers and peers.is_capturing():
            runs = False
        marks = backend if backend and backend.marks and runs else None
        if recorder.extras and backend and runs:
            recorder.extras.before(ledger, backend, stream, at, name, list(zip(inputs, tensors, states, strict=True)))
        if results and runs and not recorder.session.options.light:
            for number, start, stop in undigested(inputs, states):
                recorder.segments.store(ledger, tensors[number], states[number], start, stop, at)
        tensors.clear()  # `del` would leave them in the frame's copy of its locals, and CUDA graph trees count on this
        columns = {"kind": Kind.LAUNCH, "op": name, "role": Role.OPAQUE, "device": str(device)}
        index = ledger.begin(columns, at, stream, inputs, refs, marks is not None)
        # Autograd made the node of a compiled or custom function just before the call.
        if results and (upcoming := next_sequence_number()) != recorder.origins.seen.get(threading.get_ident(), 0):
            recorder.origins.add(threading.get_ident(), upcoming, index, at.site, "", device)
        if within is not None:
            ledger.segment.amend(index, within=within)
        if recorder.shadow:
            recorder.shadow.pass_over(Kind.LAUNCH, name, index, at, ran=runs, within=within)
        if not runs:
            peers.clear()
        if peers:
            peers.begin(ledger.segment, index)
        if marks:
            marks.begin(index, stream)
    except Exception as error:
        recorder.abandon(error)
        return work()
    try:
        result = work()
        if recorder.waits_after_ops and backend and runs:
            backend.synchronize()
    except BaseException as error:
        with recorder.session.guarded():
            peers.end(index)
        recorder.failed(ledger, index, marks, stream, written, error)
        raise
    with recorder.session.guarded():
        if marks:
            marks.end(index, stream)
        peers.end(index)
        for state in written:
            state.forget(Source.OPAQUE)
        if not runs:
            ledger.segment.amend(index, captured=True)
        if results:
            digesting = [one for one in (backend, *peers) if one and runs and recorder.wants_digests(one)]
            results.end(ledger, index, digesting, result)
        else:
            ledger.end(index, Status.RETURNED)
    if index >= recorder.segments.look_at:
        recorder.segments.look(index)
    return result
