"""Working out an output spec: how a call's outputs are described, digested and kept."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dispatchdbg.model.events import Access, is_dense, is_floating
from dispatchdbg.ops import sparse
from dispatchdbg.ops.operator import leaves
from dispatchdbg.record.core import indexed
from dispatchdbg.record.core.devices import Devices
from dispatchdbg.record.core.events import OpenEvent
from dispatchdbg.record.core.plans import CallPlan, Digests, Launch, OutputSpec, Results
from dispatchdbg.record.core.storages import Storages, StorageState
from dispatchdbg.record.core.tensors import TensorMetadata, is_pinned
from dispatchdbg.store.journal import Record, shape_of_record

SMALL_RESULT_BYTES = 16 << 10  # integer results up to this size are stored
CPU = torch.device("cpu")

Label = tuple[str, str]  # an output's name and access


def outputs_of_launch(event: OpenEvent, launch: Launch, result: Any, storages: Storages) -> dict[Label, torch.Tensor]:
    if launch.results == Results.UNKNOWN:
        return {}
    inputs = event.plan.inputs
    mutated = zip(event.plan.written, event.mutated, strict=True)
    named = {inputs[at][:2]: tensor for at, tensor in mutated if event.states[at].id}  # 0 is no plain memory
    results = {name: value for name, value in leaves("0", result) if isinstance(value, torch.Tensor)}
    ids, read = storages.ids_of(list(results.values())), set[int]()
    if launch.results != Results.ANYWHERE and any(storage <= event.newest_storage for storage in ids):
        read = {state.id for item, state in zip(inputs, event.states, strict=True) if item.access == Access.READ}
    for (name, value), storage in zip(results.items(), ids, strict=True):
        if storage and not (storage in read and launch.results == Results.NEW):
            named[name, Access.NONE if storage in read else Access.WRITE] = value
    return named


def labels_of_op(plan: CallPlan, result: Any, outputs: list[torch.Tensor]) -> list[Label]:
    """A sparse output is followed by its parts."""
    assert plan.op
    access = Access.WRITE if plan.computes else Access.NONE
    whole = [plan.inputs[at][:2] for at in plan.written]
    whole += [(name, access) for name, value in plan.op.results(result) if torch.is_tensor(value)]
    labels: list[Label] = []
    for name, how in whole:
        labels += [(part, how) for part, _ in sparse.with_parts(name, outputs[len(labels)])]
    return labels


def specify(
    plan: CallPlan, labels: list[Label], outputs: list[torch.Tensor], states: Sequence[StorageState], devices: Devices
) -> OutputSpec:
    described = TensorMetadata.of_each(labels, outputs, states)
    pinned = is_pinned(outputs[0]) if plan.columns.get("direction") == "device_to_host" else None
    spec = OutputSpec(described, pinned, *shape_of_record(Record.END, 2 + 3 * len(described)))
    if not plan.computes or (plan.op and plan.op.is_collective):  # a collective's results are not there yet
        return spec
    spec.digests = list((_at_the_source if plan.is_async_download else _on_each_device)(plan, described, devices))
    for at, (item, tensor, state) in enumerate(zip(described, outputs, states, strict=True)):
        is_new = is_result(item)
        if state.id and is_new and 0 < tensor.nbytes <= stored_up_to(plan, tensor):
            spec.small_results.append(at)
        # A launch may put its results in memory that it keeps from call to call.
        is_placed = state.id and item.access != Access.NONE and not (is_new and plan.op)
        if is_placed and (item.access == Access.UPDATE or is_new or is_dense(item.shape, item.stride)):
            spec.replayable.append((at, *item.extent))
    return spec


def _at_the_source(plan: CallPlan, outputs: list[TensorMetadata], devices: Devices) -> Iterator[Digests]:
    """The host's copy is not there yet. If the download converts nothing, the device's has the same digest."""
    source, backend = plan.inputs[-1], devices.digesting(plan.device)
    alike = [(one.dtype, one.shape) for one in outputs] == [(source.dtype, source.shape)]
    if backend and alike and source.traits in ("", "shared") and "conj" not in outputs[0].traits:
        yield Digests(plan.device, backend.plan([source.layout(0)]), None)


def _on_each_device(plan: CallPlan, outputs: list[TensorMetadata], devices: Devices) -> Iterator[Digests]:
    for device in dict.fromkeys((plan.device, *([CPU] if plan.op else plan.other_devices))):
        members = [at for at, item in enumerate(outputs) if item.device == str(device) and item.has_memory]
        if members and (backend := devices.digesting(device)):
            if devices.digests_in_part and (part := indexed.plan_digest(plan, backend)):
                yield Digests(device, part, None)
            else:
                yield Digests(device, backend.plan([outputs[at].layout(at) for at in members]), members)


def is_result(output: TensorMetadata) -> bool:
    """And not a mutated argument."""
    return output.name[0].isdigit()


def stored_up_to(plan: CallPlan, result: torch.Tensor) -> int:
    """The bytes up to which a result may steer the program, and a replay might round it otherwise."""
    if not ((plan.op and plan.op.random) or any(is_floating(item.dtype) for item in plan.inputs)):
        return 0
    if result.is_floating_point() or result.is_complex():  # a loss or a norm, but not an activation of a batch of one
        return result.itemsize if result.dim() <= 1 else 0
    return SMALL_RESULT_BYTES
