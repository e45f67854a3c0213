"""From the core's plan for one call to a native plan, which holds for the same call at any size."""

from collections.abc import Collection
from typing import Any

import torch

from dispatchdbg.devices.layout import ELEMENTS
from dispatchdbg.model.events import Access, Role, Status
from dispatchdbg.ops import flags
from dispatchdbg.ops.registry import uses_libraries
from dispatchdbg.record.core import TensorMetadata, indexed, outputs
from dispatchdbg.record.core.devices import Devices
from dispatchdbg.record.core.plans import CallPlan
from dispatchdbg.record.native import templates

_MOST_REPEATED = 8  # tensors of a call over lists whose entry is written again for other numbers


def needs_python(plan: CallPlan) -> bool:
    """Whether the call needs more than its records, marks and digests."""
    assert plan.op
    is_lent = any(item.device == "cpu" and "shared" in item.traits for item in plan.inputs)  # it has fingerprints
    crosses_devices = plan.columns.get("direction") in ("host_to_device", "device_to_host") or plan.other_devices
    has_own_rules = plan.role == Role.OPAQUE or plan.op.calls_ops or plan.device_type not in ("cpu", "cuda")
    return bool(has_own_rules or crosses_devices or (is_lent and plan.computes))


def fill_in(
    native: Any, plan: CallPlan, arguments: dict[str, Any], with_holes: Collection[str], *, light: bool
) -> None:
    op = plan.op
    assert op
    columns = {name: value for name, value in plan.columns.items() if name != "inputs"}
    args = templates.arguments(arguments, with_holes)
    if len(plan.inputs) > _MOST_REPEATED and any("[" in item.name for item in plan.inputs):
        native.amendment, args = f'"args": {args}', "null"
    native.entry = templates.entry(columns, inputs=templates.tensors(plan.inputs), args=args, thread="")
    native.device, native.written, native.fresh = plan.device, plan.written, op.fresh
    native.computes, native.allocates = plan.computes, plan.role == Role.ALLOCATE
    native.settings, native.reads_precision = hash(tuple(flags.flags_for(plan.device_type, op))), uses_libraries(op)
    native.draws = op.random and plan.computes
    if not light:
        if indexed.may_digest_in_part(op):
            native.most_written = indexed.LEAST_BYTES_TO_DIGEST_IN_PART[plan.device_type] - 1
        native.may_be_direct = op.leaves_unwritten
        native.reads = [at for at, item in enumerate(plan.inputs) if item.access in (Access.READ, Access.UPDATE)]


def output_spec(
    module: Any, plan: CallPlan, described: list[TensorMetadata], tensors: list[torch.Tensor], devices: Devices
) -> Any:
    plans = []
    for item, tensor in zip(described, tensors, strict=True):
        is_digested = plan.computes and tensor.device in (plan.device, outputs.CPU) and devices.digesting(tensor.device)
        element = ELEMENTS.index(item.layout(0).element) if is_digested else -1
        covers = {Access.UPDATE: module.Covers.EXTENT, Access.WRITE: module.Covers.EXTENT_IF_DENSE}
        is_result = outputs.is_result(item)
        plans.append(
            module.OutputPlan(
                element,
                tensor.is_complex(),
                module.Covers.NOTHING if is_result else covers[Access(item.access)],
                outputs.stored_up_to(plan, tensor) if is_result else 0,
            )
        )
    entry = templates.entry({"status": Status.RETURNED, "pinned": None}, outputs=templates.tensors(described))
    return module.OutputSpec(entry + "}", plans)
