"""The options `shadow` and `spot_check`: checking ops against the reference as they run."""

import contextlib
import json
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import Backend, own_work
from dispatchdbg.devices.cuda import ratio
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.domains import domain_of
from dispatchdbg.model.events import GRAPH, Access, Event, Phase, Role
from dispatchdbg.model.findings import Conclusions, Finding, add_once
from dispatchdbg.model.patterns import names_module, names_op, words
from dispatchdbg.model.violation import Violation, is_echo
from dispatchdbg.ops import dispatch, domains, flags, kernels, stock, touched
from dispatchdbg.ops.arguments import Undecodable
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.check import Check, ReferenceDevices
from dispatchdbg.ops.registry import rule_for
from dispatchdbg.ops.tally import tally
from dispatchdbg.record.core import Observer, OpenEvent, Recorder
from dispatchdbg.record.observers.spot_check import SpotCheck
from dispatchdbg.regions.region import Region

if TYPE_CHECKING:
    from dispatchdbg.record.observers.region_shadow import RegionShadow


class Shadow(Observer):
    """Owns the checks of the ops that are running, and the findings and coverage so far."""

    def __init__(self, recorder: Recorder) -> None:
        stock.remember()
        self._recorder, self._session, self._conclusions = recorder, recorder.session, Conclusions()
        self._pending: dict[OpenEvent, tuple[Call, Check] | Violation | Reason] = {}
        self._spot_check = None if self._session.options.shadow else SpotCheck(recorder)
        self._check = partial(Check, devices=ReferenceDevices(), is_spot_check=self._spot_check is not None)

    @cached_property
    def _regions(self) -> "RegionShadow":
        from dispatchdbg.record.observers.region_shadow import RegionShadow

        return RegionShadow(self._recorder, self._conclusions)

    def device_opened(self, backend: Backend) -> None:
        """Loading a kernel may wait for the device, which a rank with a pending receive must not do later."""
        if backend.device.type == "cuda" and backend.marks:
            ratio.kernel_for(backend.device.index)

    def before(self, event: OpenEvent, inputs: list[torch.Tensor]) -> None:
        if self._spot_check and not self._spot_check.chooses(event, inputs, is_region=_is_region(event)):
            return
        if pending := self._prepare(event, inputs):
            self._pending[event] = pending

    def _wait(self, event: OpenEvent) -> None:
        """Under `shadow`, the recorder has. A racing stream would change what the check reads."""
        if self._spot_check and (backend := event.backend) and backend.device.type != "cpu":
            self._recorder.note_wait(backend.name, "to check an op")
            # A receive may be pending until this rank sends, so a job of several ranks waits for the op's stream alone.
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                backend.settle(event.stream)
            else:
                backend.synchronize()

    def _prepare(self, event: OpenEvent, inputs: list[torch.Tensor]) -> tuple[Call, Check] | Violation | Reason | None:
        op, device, only = event.plan.op, event.plan.device_type, words(self._session.options.only)
        if only and not any(
            names_op(word, event.work.name) or names_module(word, event.at.site.module) for word in only
        ):
            return Reason.LEFT_OUT
        if _is_region(event):
            return self._regions.prepare(event, inputs)
        if op is None:
            return self._prepare_kernel(event, inputs) or Reason.of_opaque(_as_row(event))
        if event.plan.role != Role.COMPUTE and not (op.role == Role.OPAQUE and rule_for(op).reference):
            return Reason.of_opaque(_as_row(event))
        call, settings = (
            Call(op, op.bind(event.args, event.kwargs)),
            flags.readers_of(device, op, self._recorder.autocast_inside).read(),
        )
        reruns = not torch_compat.mode_count()  # a mode below the recorder may change the op, and sees no second run
        try:
            with dispatch.unobserved(), own_work():
                self._wait(event)
                # A bad input gets no check, since the reference would stray outside its tensors as the op does.
                if violation := domains.violation(call):
                    return violation
                make = partial(self._check, flags=settings, device_type=device)
                check = touched.check_of(call, make, partial(make, exhaustive=True), rest_is_guarded=False)
                return call, check or make(call, reruns=reruns)
        except RuntimeError:  # the op is about to meet the same error, on the user's line
            return Reason.UNREADABLE

    def _prepare_kernel(self, event: OpenEvent, inputs: list[torch.Tensor]) -> tuple[Call, Check] | None:
        """For one that has a definition."""
        if (kernel := kernels.jit_function(getattr(event.work, "subject", None))) is None or event.outer:
            return None
        written = tuple(item.name for item in event.plan.inputs if item.access != Access.READ)
        with contextlib.suppress(Undecodable, RuntimeError), dispatch.unobserved(), own_work():
            if (launch := kernels.KernelLaunch.of(kernel, event.kwargs, written)).has_definition:
                self._wait(event)
                call = launch.call({item.name: tensor for item, tensor in zip(event.plan.inputs, inputs, strict=True)})
                return call, self._check(call, launch.settings, event.plan.device_type)
        return None

    def begun(self, event: OpenEvent) -> None:
        """A bad input is reported before the op runs, since the op may kill the context or the process."""
        if _is_region(event) and self._regions.start(event):
            return
        pending = self._pending.get(event, None if self._spot_check else Reason.NEVER_RAN)
        if not (event.plan.computes and pending) or isinstance(pending, tuple):
            return
        self._pending.pop(event, None)
        row = _as_row(event)
        if pending == Reason.IN_REGION and event.outer and _is_region(event.outer):  # it is checked with its region
            self._conclusions.coverage.checked += 1
            return
        self._conclusions.coverage.skip(pending if isinstance(pending, Reason) else Reason.BAD_INPUT, row)
        if isinstance(pending, Violation):
            finding = pending.finding_at(row)
            if not any(is_echo(finding, earlier) for earlier in self._conclusions.findings):
                # An op that is about to raise speaks for itself, and the program may mean to catch that.
                domain = domain_of(event.work.name)
                self._report(finding, aloud=not (domain and domain.enforced and event.plan.device_type == "cpu"))

    def ended(self, event: OpenEvent, result: Any, outputs: list[torch.Tensor]) -> None:
        if _is_region(event) and (region := self._regions.stop(event)):
            if finding := self._regions.judge(region, result, _as_row(event)):
                self._report(finding)
            return
        if not isinstance(pending := self._pending.pop(event, None), tuple):
            return
        call, check = pending
        with dispatch.unobserved(), own_work():
            with contextlib.suppress(RuntimeError):  # the op's fault is the program's to meet, and fails the check
                self._wait(event)
            judgement = check.judge(call.outputs(result))
        if judgement.divergence is not None:
            self._recorder.annotate(event, divergence=judgement.divergence)
        if finding := tally(judgement, _as_row(event), str(event.plan.device), self._conclusions):
            self._report(finding)

    def failed(self, event: OpenEvent, error: BaseException) -> None:
        if self._pending.pop(event, None) or (_is_region(event) and self._regions.stop(event)):
            self._conclusions.coverage.skip(Reason.RAISED, _as_row(event))

    def _report(self, finding: Finding, *, aloud: bool = True) -> None:
        if add_once(self._conclusions.findings, finding):
            self._save()
            if aloud:
                self._session.announce(finding)

    def close(self) -> None:
        self._save()

    def _save(self) -> None:
        self._session.journal.update_metadata(shadow=self._conclusions.to_json())


def _is_region(event: OpenEvent) -> bool:
    return isinstance(getattr(event.work, "subject", None), Region)


def _as_row(event: OpenEvent) -> Event:
    """As much of its row in the trace as a finding needs."""
    at, stack = event.at, event.at.site.stack
    row = Event(event.index, event.plan.columns["kind"], event.work.name, device=str(event.plan.device), stack=stack)
    row.file, row.line = stack[0][:2] if stack else (None, None)
    row.module, row.phase, row.step = at.site.module, list(Phase)[at.phase].value, at.step
    detail = {"within": event.outer.index} if event.outer and not event.plan.op else {}
    row.detail = json.dumps(detail | ({GRAPH: -1} if _is_region(event) else {}))
    return row
