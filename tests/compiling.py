"""What the tests of compiled code share."""

import pytest
import torch

import dispatchdbg
from dispatchdbg.model.version import OLDEST_TORCH
from tests import support

needs_the_compiler = pytest.mark.skipif(
    torch.__version__ < OLDEST_TORCH, reason="this torch cannot compile while recorded"
)

# It stands for a fault in Inductor, so that no test rests on a bug that a release of torch may fix.
FAULTY_PASS = """
import os

import torch

aten = torch.ops.aten


def swap(graph):
    for node in graph.nodes:
        if node.target is aten.{right}:
            node.target = aten.{wrong}


if not os.environ["HEALTHY"]:
    torch._inductor.config.post_grad_custom_post_pass = swap
"""


def miscompiled(folder, right, wrong, source):
    """A script in which Inductor runs one op in the place of another."""
    head = FAULTY_PASS.format(right=right, wrong=wrong).replace("import torch\n", "import torch._inductor.config\n")
    program = support.script(folder, source)
    program.write_text(head + program.read_text())
    return program


def regions(path):
    return [event for event in dispatchdbg.load(path).events() if event.op == "inductor.compiled_region"]


def assert_clean(path, **options):
    report = dispatchdbg.bisect(path, **options)
    assert (report.verdict, dict(report.coverage.unchecked)) == ("clean", {}), str(report)
    assert report.coverage.graph_nodes_checked == report.coverage.graph_nodes > 0
    return report
