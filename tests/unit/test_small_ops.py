"""Queueing and screening small ops makes a replay quicker, and changes none of its conclusions."""

import pytest
import torch

import dispatchdbg
from tests import small_ops, support
from tests.bench.screen import compare


@pytest.mark.parametrize("options", [{}, {"autocast": True}, {"dtype": torch.float64}], ids=str)
def test_training_is_screened(path, options):
    found = small_ops.assert_training_is_screened(path, "cpu", **options)
    assert found.coverage.matched == found.coverage.total


def test_one_wrong_call_among_many(path):
    small_ops.assert_one_wrong_call_is_found(path, "cpu")


@pytest.mark.parametrize("options", [{}, {"autocast": True}], ids=str)
def test_the_screen_clears_no_fault_that_the_check_finds(options):
    counts = compare(lambda: small_ops.train("cpu", 1, **options), "cpu", faults=3)
    assert counts["found"] > 200 and counts["cleared"] > 200 and not counts["cleared, but found"], counts


FATAL = """
    import ctypes, torch

    library = torch.library.Library("aten", "IMPL")
    sin, cos = (torch.library.get_kernel(f"aten::{name}", "CPU") for name in ("sin", "cos"))
    library.impl("sin", lambda keys, x: sin.call_boxed(keys, x).add_(x.dtype == torch.float32), "CPU", with_keyset=True)

    def fatal(keys, x):
        return ctypes.string_at(0) if __name__ != "__main__" and x[0] == 5 else cos.call_boxed(keys, x)

    library.impl("cos", fatal, "CPU", with_keyset=True)
    if __name__ == "__main__":
        torch.ones(4).sin()  # culprit
        for number in range(9):
            torch.full((4,), float(number)).cos()  # fatal
"""


def test_an_op_that_kills_the_replay_is_named_and_those_before_it_are_judged(tmp_path):
    program = support.script(tmp_path, FATAL)
    report = dispatchdbg.bisect(support.record(tmp_path, program)[0], imports=[program])
    assert [(one.kind, one.line) for one in report.findings] == [("wrong-result", support.line_of(program))]
    line = support.line_of(program, "fatal")
    assert f"aten.cos (op 13 at program.py:{line}) ran in the recording, but ended the replay" in report.notes[0]
    assert report.coverage.checked == 13
