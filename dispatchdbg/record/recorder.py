"""What happens around each op. This is the hot path: it is dense because every microsecond here is paid per op."""

import contextlib
import sys
import threading
from collections.abc import Callable
from operator import call
from types import FrameType
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import NO_STREAM, Backend
from dispatchdbg.devices.cuda.plain import is_capturing_here
from dispatchdbg.devices.select import open_backend
from dispatchdbg.model.errors import describe
from dispatchdbg.model.events import START, Kind, Phase, Role, Source, Status
from dispatchdbg.ops import dispatch
from dispatchdbg.ops.operator import Operator
from dispatchdbg.record import allocations, launches, nesting, signatures
from dispatchdbg.record.collectives import Collectives, sent_from_outside
from dispatchdbg.record.errors import OpErrors
from dispatchdbg.record.extras import Extras
from dispatchdbg.record.ledger import Ledger, Position, scalar_detail
from dispatchdbg.record.ordering import Ordering
from dispatchdbg.record.origins import Origins, next_sequence_number
from dispatchdbg.record.peers import Peers
from dispatchdbg.record.segments import Segments
from dispatchdbg.record.session import Session
from dispatchdbg.record.shadow import Shadow
from dispatchdbg.record.signatures import Signature, is_pinned, scan
from dispatchdbg.record.sites import Site, Sites
from dispatchdbg.record.storages import Storages, StorageState, is_foreign

_FORWARD, _BACKWARD, _OPTIMIZER = map(list(Phase).index, (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER))
_current_node = torch_compat.current_autograd_node
_COMPUTE = Role.COMPUTE  # looking up an enum's member is slow
_get_ident = threading.get_ident
_NOWHERE = Site([], None)


class Recorder:
    def __init__(self, session: Session) -> None:
        self.session, self.run, self.journal = session, session.run, session.journal
        self.warn, self.abandon = session.warn, session.abandon
        options = session.options
        self._light, self.waits_after_ops = options.light, options.sync or options.shadow
        self.shadow = Shadow(session) if options.shadow else None
        self.storages, self.sites, self.origins = Storages(), Sites(session.add_sources), Origins()
        self.backends: dict[torch.device, Backend] = {}
        self.segments = Segments(session, self.storages, self.backend_of)
        self.extras = Extras(session, self.segments) if Extras.are_wanted(options) else None
        self.ordering = Ordering(self)
        self.collectives = Collectives(self.journal)
        self.step = 0
        self.captures: set[int] = set()  # the ids of the CUDA graphs that any thread is capturing
        self.optimizer: int | None = None  # identifies the optimizer step that is running
        self.errors = OpErrors()
        self._opening = threading.RLock()

    def backend_of(self, device: torch.device) -> Backend | None:
        if device.type == "meta" or (device.type == "cuda" and not _usable(device)):
            return None
        with self._opening:
            if device not in self.backends:
                backend = self.backends[device] = open_backend(device, self, light=self._light)
                self._drain(backend)
                if device.type == "cuda":
                    self.ordering.start(device)
                waits = device.type == "cuda" and self.ordering.heard
                able = {"marks": backend.marks, "waits": waits, "digests": self.wants_digests(backend)}
                self.journal.update_metadata(devices={backend.name: {**backend.describe(), **able}})
        return self.backends[device]

    def _drain(self, backend: Backend) -> None:
        """What was queued unrecorded must not race with our reads."""
        if backend.device.type != "cpu":
            self.waited(backend.name, START)
            backend.error()

    def waited(self, device: str, reason: str) -> None:
        at = Position(_NOWHERE, _FORWARD, -1, self.step)
        self.segments.ledger.note({"kind": Kind.WAIT, "device": device}, at, NO_STREAM, [], [], reason=reason)

    def next_step(self) -> None:
        self.step += 1
        self.pause_or_resume()
        self.segments.look()

    def is_capturing(self) -> bool:
        """Waiting for a device, or setting up its back end, would invalidate a CUDA graph that is being captured."""
        return bool(self.captures) or is_capturing_here()

    def pause_or_resume(self) -> None:
        """As `steps` asks. Recording resumes only once a capture is over; captured ops do not run anyway."""
        session = self.session
        with session.guarded():
            resumes = not session.recording
            session.pause(not session.options.records(self.step) or (resumes and self.is_capturing()))
            if session.recording and resumes:
                self.storages.forget_all()
                for backend in self.backends.values():
                    self._drain(backend)

    def position(self, frame: FrameType | None) -> Position:
        site = self.sites.locate(frame)[0]
        node = _current_node()
        if node is None:
            if not site.stack and torch_compat.current_backward_pass() >= 0:  # a callback at its end, as DDP has
                return Position(self.sites.backward_call(), _BACKWARD, -1, self.step)
            in_step = self.optimizer is not None and not torch.is_grad_enabled()  # a closure turns grad back on
            return Position(site, _OPTIMIZER if in_step else _FORWARD, -1, self.step)
        origin = self.origins.find(node)
        if not site.stack:  # no hook or custom backward of the user's is running
            site = origin.site if origin else self.sites.backward_call()
        return Position(site, _BACKWARD, origin.event if origin else -1, self.step)

    @nesting.records(Kind.OP)
    def record(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType | None) -> Any:
        check = None
        try:
            ledger, storages, thread = self.segments.ledger, self.storages, _get_ident()
            key: list[Any] = [op, thread]
            tensors: list[torch.Tensor] = []
            refs: list[int] = []
            # An optimizer passes other scalars at each step, and a signature of hundreds of tensors is slow to make.
            scan(args[:-1] if op.ends_with_scalars else args, key, tensors)
            if kwargs:
                key += kwargs
                scan(kwargs.values(), key, tensors)
            states = storages.observe(tensors, key, refs, False)
            if op.is_copy:
                key += map(is_pinned, tensors)
            whole_key = tuple(key)
            signature = ledger.signatures.get(whole_key) or ledger.remember(
                whole_key, Signature(op, op.bind(args, kwargs), tensors, states, self.backend_of, ledger.segment)
            )
            at, backend = self.position(frame), signature.backend
            stream = backend.stream() if backend else NO_STREAM
            # Work that goes into a CUDA graph does not run now, and nothing of ours may go in with it.
            runs = signature.computes and backend is not None and not (stream > 0 and backend.is_capturing(stream))
            if (peers := signature.peers) and peers.is_capturing():
                runs = False
            marked, flags = runs and signature.marked, -1
            if runs:
                values = tuple(map(call, signature.flag_getters))
                flags = signature.flag_entries.get(values, -1)
                if flags < 0:
                    flags = ledger.flags_entry(signature, values)
                if not self._light:
                    for number, start, stop in (
                        sent_from_outside(signature, states) if op.is_collective else signature.reads
                    ):
                        state = states[number]
                        if state.whole != state.place.epoch and state.lacks(start, stop):
                            self.segments.store(ledger, tensors[number], state, start, stop, at)
                    if signature.random:
                        ledger.store_generator(signature.device, op.bind(args, kwargs).get("generator"), at)
                if self.shadow:
                    check = self.shadow.prepare(signature, args, kwargs, at)
                if self.extras and backend:
                    self.extras.before_op(ledger, backend, stream, at, signature, tensors, states)
            site = at.site
            entry = site.entry if site.segment is ledger.segment else ledger.site_entry(site)
            index = ledger.next_index()
            head, pack, how = signature.head, signature.pack, signature.entry
            ledger.segment.put(
                pack(head, index, how, entry, flags, at.forward, stream, at.step, at.phase, marked, *refs, head)
            )
            if op.ends_with_scalars:
                ledger.segment.amend(index, args=signature.with_scalars(args[-1]))
            if op.is_collective:
                self.collectives.note(signature, op.bind(args, kwargs), states, ledger.segment, index)
            upcoming = next_sequence_number()
            if upcoming != self.origins.seen.get(thread, 0):
                self.origins.add(thread, upcoming, index, site, op.base, signature.device)
            newest = storages.newest
            if check and self.shadow:
                self.shadow.forewarn(check, index, at)
            if peers and runs:
                peers.begin(ledger.segment, index)
            if marked:
                backend.begin(index, stream)  # type: ignore[union-attr]
        except Exception as error:
            self.abandon(error)
            return dispatch.call_faithfully(op, *args, **kwargs)

        try:
            result = signature.run(*args, **kwargs)
            if self.waits_after_ops and runs:
                backend.synchronize()  # type: ignore[union-attr]
        except BaseException as error:
            if check and self.shadow:
                self.shadow.raised(check, index, at)
            self.failed(
                ledger, index, backend if marked else None, stream, [states[n] for n in signature.written], error
            )
            raise

        try:
            outputs = op.result_tensors(result)
            if signature.written:
                outputs = [tensors[number] for number in signature.written] + outputs
            key, refs = [], []
            made = storages.observe(outputs, key, refs, not signature.is_view)
            whole_key = tuple(key)
            outcome = signature.outcomes.get(whole_key)
            if outcome is None:
                outcome = signature.new_outcome(whole_key, result, outputs, made, self.wants_digests)
            if runs and outcome.digests:
                self._send_digests(ledger, signature, outcome, index, stream, tensors, states, outputs, made)
            elif marked:
                backend.end(index, stream)  # type: ignore[union-attr]
            ledger.segment.put(outcome.pack(outcome.head, index, outcome.entry, *refs, outcome.head))
            if not (signature.is_view or self._light):
                self._learn(signature, outcome, outputs, made, newest, runs and ledger is self.segments.ledger)
                if self.extras and runs and backend and not (signature.blocks or op.is_collective):
                    self.extras.after_op(ledger, backend, stream, at, list(zip(outputs, made, strict=True)))
            if not outputs and signature.computes and isinstance(result, int | float | complex):
                ledger.segment.amend(index, result=scalar_detail(result))
            if signature.computes and not runs:
                ledger.segment.amend(index, captured=True)
                if self.shadow:
                    self.shadow.pass_over(Kind.OP, op.name, index, at, ran=False)
            if op.leaves_unwritten and not self._light and allocations.is_direct(frame):
                ledger.segment.amend(index, direct=True)
            if check and self.shadow:
                self.shadow.judge(check, result, ledger.segment, index, at)
                if self.session.has_found:
                    self.segments.look_at = 0
        except Exception as error:
            self.abandon(error)
        if index >= self.segments.look_at:
            self.segments.look(index)
        return result

    def wants_digests(self, backend: Backend) -> bool:
        return not self._light and (backend.digests_freely or self.waits_after_ops)

    @staticmethod
    def _send_digests(
        ledger: Ledger, signature: Signature, outcome: signatures.Outcome, index: int, stream: int,
        inputs: list[torch.Tensor], read: list[StorageState], outputs: list[torch.Tensor], made: list[StorageState],
    ) -> None:  # fmt: skip
        own, ended = signature.backend, False
        assert own is not None
        for backend, plan, members in outcome.digests:
            if members is None:
                tensors, addresses = [inputs[signature.source]], [read[signature.source].address]
            else:
                tensors, addresses = (
                    [outputs[number] for number in members],
                    [made[number].address for number in members],
                )
            backend.digest(plan, ledger.segment, index, stream, tensors, addresses)
            ended = ended or backend is own
        if not ended:
            own.end(index, stream)
        elif signature.blocks:
            # The program may count on the stream being idle, so our read must not outlive the op's own wait.
            own.settle(stream)

    def _learn(
        self,
        signature: Signature,
        outcome: signatures.Outcome,
        outputs: list[torch.Tensor],
        made: list[StorageState],
        newest: int,
        ran: bool,
    ) -> None:
        """Note which bytes replay will get by running this op, and which it will not."""
        if ran and signature.role is _COMPUTE:
            for state in made:
                if state.id > newest:
                    state.whole = state.place.epoch
            for number, start, stop in outcome.written:
                if (state := made[number]).whole != state.place.epoch:
                    state.learn(start, stop)
            for number in outcome.steering:
                if made[number].id > newest:
                    made[number].forget(Source.RESULT)
            return
        for tensor, state in zip(outputs, made, strict=True):
            state.forget(Source.UNWRITTEN if signature.role == Role.ALLOCATE else Source.OPAQUE)
            if state.id > newest and is_foreign(tensor.untyped_storage()):  # such as a mapped file
                state.share()
            if state.tag[1] == "nested":  # its values may be a dense tensor that we know
                self.storages.state_of(tensor.values()).forget(Source.OPAQUE)

    def failed(
        self,
        ledger: Ledger,
        index: int,
        marks: Backend | None,
        stream: int,
        written: list[StorageState],
        error: BaseException,
    ) -> None:
        try:
            if marks:  # it may have queued work before it raised
                marks.end(index, stream)
                if fault := marks.fault(stream):
                    self.session.device_died(marks.name, fault)
            for state in written:
                state.forget(Source.OPAQUE)
            ledger.segment.amend(index, error=describe(error))
            ledger.end(index, Status.RAISED)
            self.errors.add(index, error, self.storages.newest, self.position(sys._getframe()).site.stack)
        except Exception as failure:
            self.abandon(failure)

    def launch(self, name: str, device: torch.device, named: launches.Named, work: Callable[[], Any]) -> Any:
        return launches.launch(self, name, device, named, work)

    def close(self) -> None:
        """Wait for each device, so that a fault still on its way is caught, and release it."""
        if self.extras:
            self.extras.close()
        stranded = []
        with self.session.guarded():
            gpus = Peers(backend for backend in self.backends.values() if backend.marks)
            stranded = list(gpus) if self.is_capturing() else gpus.stranded()
        for backend in self.backends.values():
            if backend.device.type != "cpu":
                with contextlib.suppress(OSError):
                    self.waited(backend.name, "at the end")
            with self.session.guarded():
                if backend not in stranded and (error := backend.error()):
                    self.session.device_died(backend.name, error)
            with self.session.guarded():
                backend.close(release=not stranded)  # freeing memory may wait for any GPU
        if self.shadow:
            with self.session.guarded():
                self.shadow.save()


def _usable(device: torch.device) -> bool:
    """If not, the op is about to raise."""
    return torch.cuda.is_initialized() and device.index < torch.cuda.device_count()
