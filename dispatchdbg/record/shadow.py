"""Checking each op against the reference as it runs."""

import json
from dataclasses import dataclass
from typing import Any

from dispatchdbg.devices.base import own_work
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.domains import domain_of
from dispatchdbg.model.events import Event, Kind, Phase, Role
from dispatchdbg.model.findings import Conclusions, Finding, add_once
from dispatchdbg.model.patterns import names_module, names_op, words
from dispatchdbg.model.violation import Violation, is_echo
from dispatchdbg.ops import dispatch, domains, flags, stock
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.check import Check
from dispatchdbg.ops.tally import tally
from dispatchdbg.record.ledger import Position
from dispatchdbg.record.session import Session
from dispatchdbg.record.signatures import Signature
from dispatchdbg.store.journal import Segment


@dataclass
class Pending:
    signature: Signature
    call: Call
    check: Check | None = None  # a bad input gets none: the reference would stray as the op does
    violation: Violation | None = None
    skipped: Reason | None = None


class Shadow:
    def __init__(self, session: Session) -> None:
        stock.remember()
        self._session = session
        self._conclusions = Conclusions()
        self._coverage = self._conclusions.coverage

    def prepare(self, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any], at: Position) -> Pending:
        op, device = signature.op, signature.device.type
        call = Call(op, op.bind(args, kwargs))
        if self._is_left_out(op.name, at):
            return Pending(signature, call, skipped=Reason.LEFT_OUT)
        if signature.role != Role.COMPUTE:
            return Pending(signature, call, skipped=Reason.of_opaque(_event(Kind.OP, op.name, 0, at)))
        settings = flags.read(signature.flags)
        try:
            with dispatch.unobserved(), own_work():
                if violation := domains.violation(call):
                    return Pending(signature, call, violation=violation)
                return Pending(signature, call, Check(call, settings, device))
        except RuntimeError:  # the op is about to meet the same error, on the user's line
            return Pending(signature, call, skipped=Reason.UNREADABLE)

    def _is_left_out(self, name: str, at: Position) -> bool:
        only = words(self._session.options.only)
        return bool(only) and not any(names_op(word, name) or names_module(word, at.site.module) for word in only)

    def pass_over(
        self, kind: Kind, name: str, index: int, at: Position, *, ran: bool, within: int | None = None
    ) -> None:
        """Count a launch, or an op that only went into a graph."""
        event = _event(kind, name, index, at)
        event.detail = None if within is None else json.dumps({"within": within})
        unchecked = Reason.LEFT_OUT if self._is_left_out(name, at) else Reason.of_opaque(event)
        self._coverage.skip(unchecked if ran else Reason.NEVER_RAN, event)

    def forewarn(self, pending: Pending, index: int, at: Position) -> None:
        """Report a bad input before the op runs, since the op may kill the context or the process."""
        event = _event(Kind.OP, pending.call.op.name, index, at, pending.signature.device)
        if pending.skipped:
            self._coverage.skip(pending.skipped, event)
        if (violation := pending.violation) is None:
            return
        self._coverage.skip(Reason.BAD_INPUT, event)
        finding = violation.finding_at(event)
        if not any(is_echo(finding, earlier) for earlier in self._conclusions.findings):
            # An op that is about to raise speaks for itself, and the program may mean to catch that.
            domain = domain_of(pending.call.op.name)
            self._report(finding, aloud=not (domain and domain.enforced and pending.signature.device.type == "cpu"))

    def raised(self, pending: Pending, index: int, at: Position) -> None:
        if pending.check:
            self._coverage.skip(Reason.RAISED, _event(Kind.OP, pending.call.op.name, index, at))

    def judge(self, pending: Pending, result: Any, segment: Segment, index: int, at: Position) -> None:
        if pending.check is None:
            return
        with dispatch.unobserved(), own_work():
            judgement = pending.check.judge(pending.call.outputs(result))
        if judgement.divergence is not None:
            segment.amend(index, divergence=judgement.divergence)
        event = _event(Kind.OP, pending.call.op.name, index, at, pending.signature.device)
        if finding := tally(judgement, event, str(event.device), self._conclusions):
            self._report(finding)

    def _report(self, finding: Finding, *, aloud: bool = True) -> None:
        if add_once(self._conclusions.findings, finding):
            self.save()
            if aloud:
                self._session.announce(finding)

    def save(self) -> None:
        self._session.journal.update_metadata(shadow=self._conclusions.to_json())


def _event(kind: Kind, name: str, index: int, at: Position, device: object = None) -> Event:
    stack = at.site.stack
    event = Event(index, kind, name, device=str(device), stack=stack, module=at.site.module)
    event.file, event.line = stack[0][:2] if stack else (None, None)
    event.phase, event.step = list(Phase)[at.phase].value, at.step
    return event
