"""Checking each op against the reference as it runs."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from dispatchdbg.devices.base import own_work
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
    violation: Violation | None = None  # until it is reported


class Shadow:
    def __init__(self, session: Session) -> None:
        stock.remember()
        self._session = session
        self._conclusions = Conclusions()
        self._unchecked: Counter[str] = self._conclusions.coverage.unchecked

    def prepare(
        self, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any], at: Position
    ) -> Pending | None:
        op, device, only = signature.op, signature.device.type, words(self._session.options.only)
        if only and not any(names_op(word, op.name) or names_module(word, at.site.module) for word in only):
            self._unchecked["left out by `only`"] += 1
            return None
        if signature.role != Role.COMPUTE:
            self._unchecked["opaque"] += 1
            return None
        call = Call(op, op.bind(args, kwargs))
        try:
            with dispatch.unobserved(), own_work():
                if violation := domains.violation(call):
                    return Pending(signature, call, violation=violation)
                return Pending(signature, call, Check(call, flags.current(device, op.uses_libraries), device))
        except RuntimeError:  # the op is about to meet the same error, on the user's line
            self._unchecked["its inputs could not be read"] += 1
            return None

    def pass_over(self, ran: bool) -> None:
        """Count a launch, or an op that only went into a graph."""
        self._unchecked["opaque" if ran else "that never ran"] += 1

    def forewarn(self, pending: Pending, index: int, at: Position) -> None:
        """Report a bad input before the op runs, since the op may kill the context or the process."""
        violation, pending.violation = pending.violation, None
        if violation is None:
            return
        self._unchecked["with a bad input"] += 1
        finding = violation.finding_at(_event(pending.signature, index, at))
        if not any(is_echo(finding, earlier) for earlier in self._conclusions.findings):
            # An op that is about to raise speaks for itself, and the program may mean to catch that.
            domain = domain_of(pending.call.op.name)
            self._report(finding, aloud=not (domain and domain.enforced and pending.signature.device.type == "cpu"))

    def judge(self, pending: Pending, result: Any, segment: Segment, index: int, at: Position) -> None:
        if pending.check is None:
            self.forewarn(pending, index, at)
            return
        with dispatch.unobserved(), own_work():
            judgement = pending.check.judge(pending.call.outputs(result))
        if judgement.divergence is not None:
            segment.amend(index, divergence=judgement.divergence)
        signature = pending.signature
        if finding := tally(judgement, _event(signature, index, at), str(signature.device), self._conclusions):
            self._report(finding)

    def _report(self, finding: Finding, *, aloud: bool = True) -> None:
        if add_once(self._conclusions.findings, finding):
            self.save()
            if aloud:
                self._session.announce(finding)

    def save(self) -> None:
        self._session.journal.tell(shadow=self._conclusions.to_json())


def _event(signature: Signature, index: int, at: Position) -> Event:
    stack = at.site.stack
    event = Event(index, Kind.OP, signature.op.name, device=str(signature.device), stack=stack, module=at.site.module)
    event.file, event.line = stack[0][:2] if stack else (None, None)
    event.phase, event.step = list(Phase)[at.phase].value, at.step
    return event
