"""Which ops replay may run. Op names come from the trace file, so they are untrusted."""

import re

from dispatchdbg.model.events import Access, Event, Role
from dispatchdbg.model.traits import TOUCHES_FILES
from dispatchdbg.ops.operator import Operator

_BUILT_IN = ("aten", "prims")
# These act on the process: cuFFT's cache, autograd's graph, another back end.
_CHANGES_STATE = re.compile(r"_cufft_\w+|_backward|_propagate_xla_data|_sleep|_foobar|_test_\w+")
# An import brings in the ops of every library that it uses, such as torchvision's `image::write_file`.
_OUTSIDE = re.compile(
    r"(^|_)(file\w*|\w*path|dir|directory|folder|ur[il]|host|socket|command|cmd|save|load|dump|print|io)(_|$)", re.I
)


def may_run(op: Operator) -> bool:
    if op.is_collective or op.base in TOUCHES_FILES:
        return False
    if op.namespace in _BUILT_IN:
        return not _CHANGES_STATE.fullmatch(op.base)
    texts = [name for name in op.parameters if _takes_text(op, name)]
    return not (texts and any(map(_OUTSIDE.search, [op.base, *texts])))


def is_plausible(op: Operator, event: Event) -> bool:
    # View ops do not validate strides, so one that the trace labels as computing could point anywhere.
    if event.computes and op.role == Role.VIEW:
        return False
    touched = (ref for ref in (*event.inputs, *event.outputs) if ref.storage and ref.access != Access.NONE)
    if any(ref.extent[1] > ref.nbytes for ref in touched):
        return False
    # torch parses a string given for a device argument, and imports that device's module.
    texts = (name for name, value in event.arguments.items() if isinstance(value, str) and name in op.parameters)
    return all(_takes_text(op, name) for name in texts)


def _takes_text(op: Operator, name: str) -> bool:
    return "str" in str(op.parameters[name].type)
