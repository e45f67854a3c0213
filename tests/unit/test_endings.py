"""An op's error that ends the program counts, however the program passed it on."""

import contextlib
import sys
import threading
import types
import unittest
import warnings

import pytest
import torch

import dispatchdbg
from tests import support


def fail():
    torch.ones(2, 3) @ torch.ones(2, 3)  # culprit


def exits_in_the_handler():
    try:
        fail()
    except RuntimeError:
        torch.ones(4).sum()
        sys.exit(1)


def exits_later():
    with contextlib.suppress(RuntimeError):
        fail()
    sys.exit("training failed")


def raises_its_own():
    try:
        fail()
    except RuntimeError:
        raise ValueError("bad batch")  # noqa: B904


def saves_and_raises():
    try:
        fail()
    except RuntimeError:
        torch.ones(4).half()
        raise ValueError("step failed")  # noqa: B904


def hides_the_cause():
    try:
        fail()
    except RuntimeError:
        torch.ones(4).sum()
        raise ValueError("bad batch") from None


def keeps_the_text():
    try:
        fail()
    except RuntimeError as error:
        text = str(error)
    torch.ones(4).sum()
    raise ValueError(f"step 3: {text}")


def in_torchscript():
    with warnings.catch_warnings(action="ignore"):
        unit = torch.jit.CompilationUnit("def product(x):\n    return x @ x\n")
    unit.product(torch.ones(2, 3))


def in_a_thread():
    worker = threading.Thread(target=fail)
    worker.start()
    worker.join()


def falls_back_and_fails_otherwise():
    try:
        fail()
    except RuntimeError:
        torch.ones(4).sum()
        {}["key"]


def goes_on_and_exits():
    with contextlib.suppress(RuntimeError):
        fail()
    torch.ones(4).sum()
    sys.exit(3)


def fails_another_test():
    class Tests(unittest.TestCase):
        def test_a_value(self):
            assert torch.ones(2).sum() == 3

        def test_an_error(self):
            self.assertRaises(RuntimeError, fail)

    unittest.main(types.SimpleNamespace(Tests=Tests), argv=["tests"])


def loses_a_thread():
    worker = threading.Thread(target=lambda: {}[torch.ones(4).sum().item()])
    worker.start()
    worker.join()


def loses_a_thread_that_ran_no_op():
    torch.ones(4).sum()
    worker = threading.Thread(target=lambda: {}["key"])
    worker.start()
    worker.join()


def exits_with_success():
    with contextlib.suppress(RuntimeError):
        fail()
    sys.exit(0)


def report_of(path, program):
    recording = dispatchdbg.trace(path, shadow=True)
    with contextlib.suppress(Exception, SystemExit), recording:
        program()
    return recording.report


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    "program",
    [
        exits_in_the_handler,
        exits_later,
        raises_its_own,
        saves_and_raises,
        hides_the_cause,
        keeps_the_text,
        in_torchscript,
        in_a_thread,
    ],
)
def test_the_op_is_found(path, program):
    (finding,) = report_of(path, program).findings
    assert (finding.kind, finding.op) == ("op-error", "aten.mm.default")
    assert program is in_torchscript or finding.line == support.line_of(__file__)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    ("program", "verdict"),
    [
        (falls_back_and_fails_otherwise, "inconclusive"),
        (goes_on_and_exits, "inconclusive"),
        (fails_another_test, "inconclusive"),
        (loses_a_thread, "inconclusive"),
        (loses_a_thread_that_ran_no_op, "clean"),
        (exits_with_success, "clean"),
    ],
)
def test_an_error_that_the_program_got_over_is_not_blamed(path, program, verdict):
    assert report_of(path, program).verdict == verdict


LATE = """
    import logging, os, sys, threading, torch

    def serve():
        threading.main_thread().join()
        print(torch.ones(4).sub(0 if os.environ["HEALTHY"] else 9).log().sum().item())  # late

    threading.Thread(target=serve).start()
    try:
        sys.exit(2)
    except SystemExit:
        pass
    try:
        torch.nn.Embedding(4, 2)(torch.tensor([3 if os.environ["HEALTHY"] else 9]))  # logged
    except IndexError:
        logging.exception("training failed")
        sys.exit(1)
"""


@pytest.mark.parametrize(("flags", "healthy"), [((), False), (("--",), False), (("--",), True)])
def test_a_logged_error_and_a_thread_that_outlives_the_script(tmp_path, flags, healthy):
    program = support.script(tmp_path, LATE)
    trace, done = support.record(tmp_path, program, "--shadow", *flags, healthy=healthy)
    report = dispatchdbg.bisect(trace, replay=False)
    expected = [("bad-input", support.line_of(program, "logged")), ("non-finite", support.line_of(program, "late"))]
    assert [(finding.kind, finding.line) for finding in report.findings] == ([] if healthy else expected)
    assert (done.returncode, report.verdict) == ((0, "clean") if healthy else (1, "found"))
