"""Trying a newly built native front end before any program gets it. It runs in a process of its own."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from dispatchdbg.devices.host import digest_memory
from dispatchdbg.devices.layout import layout_of
from dispatchdbg.model.options import Options
from dispatchdbg.record.native import library
from dispatchdbg.record.recording import Recording
from dispatchdbg.store.reader import Trace

# This file's own frames are hidden, as all of the package's are.
_PROGRAM = """\
layers = torch.nn.ModuleList([torch.nn.Tanh(), torch.nn.Tanh()])
layers.forward = lambda x: [layer(x) for layer in layers][1]
given = torch.randn(37, 129, requires_grad=True)
layers(given.T).sum().backward()
result = given.grad * 0.5
"""


def main(path: str) -> None:
    library.use(Path(path))
    names = {"torch": torch}
    with tempfile.TemporaryDirectory() as folder:
        with Recording(Options(os.fspath(Path(folder, "test.arrow")), recorder="native")) as recording:
            exec(compile(_PROGRAM, "program", "exec"), names)
        ops = [event for event in Trace(recording.path).events() if event.op and event.computes]
    result: torch.Tensor = names["result"]  # type: ignore[assignment]
    layout = layout_of(0, "float32", 4, tuple(result.shape), result.stride(), 0)
    by_name = {event.op: event for event in ops}
    checks: dict[str, Callable[[], bool]] = {
        "lines": lambda: (ops[0].line, ops[-1].line) == (3, 5),
        "modules": lambda: [event.module for event in ops if event.op == "aten.tanh.default"] == ["0", "1"],
        "backward links": lambda: by_name["aten.tanh_backward.default"].forward == by_name["aten.tanh.default"].index,
        "arguments": lambda: ops[-1].arguments["other"] == 0.5,
        "digests": lambda: (
            getattr(ops[-1].outputs[0].digest, "hash", 0) == digest_memory(result.data_ptr(), layout).hash
        ),
    }
    if wrong := [name for name, check in checks.items() if not check()]:
        sys.exit(f"it recorded the wrong {' and '.join(wrong)}")
