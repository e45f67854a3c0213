"""The source line and module of a node of dynamo's graph, which it keeps as text."""

import re
from typing import Any

from dispatchdbg.model.graph import Site
from dispatchdbg.record.callsite import frames

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_ROOT = re.compile(r"^(getattr\()*[LG]\['[^']*'\]")
_STEP = re.compile(r"\['([^']*)'\]|\[(\d+)\]|\.(\w+)|, '([^']*)'\)")


def site_of(node: Any) -> Site:
    found = reversed(_FRAME.findall(node.meta.get("stack_trace") or ""))
    stack = [frames.frame_at(file, int(line), name) for file, line, name in found if not frames.is_internal(file)]
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return Site(frames.shorten(stack), _module_path(paths[-1]) if paths else None)


def _module_path(source: str) -> str | None:
    """`layers.0` for `L['self']._modules['layers'][0]`."""
    steps = ("".join(groups) for groups in _STEP.findall(_ROOT.sub("", source)))
    return ".".join(step for step in steps if step not in ("_modules", "_orig_mod")) or None
