"""Checking the ops of a region's graph one at a time, as those of eager code are."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dispatchdbg import compiler_compat
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.events import Access, Role
from dispatchdbg.ops import flags
from dispatchdbg.ops.arguments import dtype_name
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.check import Check, Judgement
from dispatchdbg.ops.mismatch import output_label
from dispatchdbg.regions.call import RegionCall, copies
from dispatchdbg.regions.draws import DrawLog
from dispatchdbg.regions.eager import EagerRun, OpFailed, Place


class JudgedOp(NamedTuple):
    place: Place
    call: Call  # on copies of what it was given
    judgement: Judgement


def judged_ops(region: RegionCall, log: DrawLog | None, role: Role) -> list[JudgedOp]:
    """The first op of this role that is wrong or has a bad input, and then the first that could not be checked."""
    faulty: list[JudgedOp] = []
    unchecked: list[JudgedOp] = []

    def check_op(place: Place, call: Call, run: Callable[[], Any]) -> Any:
        if faulty or call.op.role != role or call.draws:
            return run()
        before = call.map(lambda name, tensor: tensor.clone() if call.access(name) == Access.UPDATE else tensor)
        check, result = Check(call, flags.current(region.device.type, call.op), region.device.type), run()
        judgement = check.judge(call.outputs(result))
        if judgement.mismatch or (judgement.unchecked and not unchecked):
            kept = before.map(lambda _, tensor: tensor.detach().clone())
            (faulty if judgement.mismatch else unchecked).append(JudgedOp(place, kept, judgement))
        return result

    try:
        EagerRun(region, log, check_op).evaluate()
    except OpFailed as failure:
        faulty += [JudgedOp(failure.place, failure.call, Judgement(Reason.BAD_INPUT))] if failure.call else []
    return faulty[:1] + unchecked


def custom_calls(region: RegionCall, log: DrawLog | None) -> list[tuple[Place, Call]]:
    """The first call of each node's custom ops, on copies of what it was given."""
    found: dict[tuple[int, str], tuple[Place, Call]] = {}

    def keep(place: Place, call: Call, run: Callable[[], Any]) -> Any:
        if call.op.role == Role.OPAQUE and (id(place.node), place.op) not in found:
            made: dict[Any, Any] = {}
            found[id(place.node), place.op] = place, call.map(lambda _, tensor: copies([tensor], made=made)[0])
        return run()

    EagerRun(region, log, keep).evaluate()
    return list(found.values())


def unlike_its_fake(call: Call) -> str | None:
    """How a custom op's result differs from what its fake function told the compiler."""
    mode = compiler_compat.new_fake_mode()
    fakes = call.map(lambda _, tensor: mode.from_tensor(tensor, static_shapes=True))
    with mode:
        promised = fakes.outputs(call.op.func(**fakes.arguments))
    for name, real in call.run().items():
        label, fake = output_label(name, len(promised) > 1), promised.get(name, real)
        # The stride of a dimension of size 1 is never used, and a size that depends on data is a symbol.
        steps = [
            [step for size, step in zip(real.shape, one.stride(), strict=False) if size > 1] for one in (real, fake)
        ]
        if real.dtype != fake.dtype:
            return f"its {label} is {dtype_name(real.dtype)}, and not {dtype_name(fake.dtype)}"
        if any(isinstance(size, torch.SymInt) for size in fake.shape):
            continue
        if real.shape != fake.shape:
            return f"its {label} has the shape {list(real.shape)}, and not {list(fake.shape)}"
        if real.numel() and steps[0] != steps[1]:
            return f"its {label} has the strides {list(real.stride())}, and not {list(fake.stride())}"
    return None


def first_faulty_op(region: RegionCall, log: DrawLog | None) -> JudgedOp | None:
    roles = (Role.COMPUTE, *[Role.OPAQUE] * (not region.graph.is_built_in))
    found = (one for role in roles for one in judged_ops(region, log, role))
    return next((one for one in found if one.judgement.mismatch or one.judgement.unchecked == Reason.BAD_INPUT), None)
