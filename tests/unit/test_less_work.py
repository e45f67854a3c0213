"""What makes a replay quicker changes none of its conclusions."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dispatchdbg
from dispatchdbg.devices.host import digest_memory, hash_memory
from dispatchdbg.devices.layout import layout_of
from dispatchdbg.ops.check import Check
from tests import lookups, small_ops, support
from tests.bench.screen import compare
from tests.replaying import replay_here


@pytest.mark.parametrize("options", [{}, {"autocast": True}, {"dtype": torch.float64}], ids=str)
def test_training_is_screened(path, options):
    found = small_ops.assert_training_is_screened(path, "cpu", **options)
    assert found.coverage.matched == found.coverage.total


def test_an_op_in_place_that_cancels_is_screened(path):
    torch.manual_seed(0)
    with dispatchdbg.trace(path):
        for _ in range(50):
            torch.randn(4096).lerp_(torch.randn(4096), 0.1)
    with mock.patch.object(Check, "judge", autospec=True, side_effect=Check.judge) as judge:
        assert not replay_here(path).findings
    assert judge.call_count < 10


def test_one_wrong_call_among_many(path):
    small_ops.assert_one_wrong_call_is_found(path, "cpu")


@pytest.mark.parametrize("options", [{}, {"autocast": True}], ids=str)
def test_the_screen_clears_no_fault_that_the_check_finds(options):
    counts = compare(lambda: small_ops.train("cpu", 1, **options), "cpu", faults=3)
    assert counts["found"] > 200 and counts["cleared"] > 200 and not counts["cleared, but found"], counts


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
@pytest.mark.parametrize("count", [1, 2**13, 2**13 + 1, 2**20 + 2**13 + 5])
def test_the_hash_alone_is_that_of_the_digest(dtype, count):
    tensor = (torch.arange(count) % 251 + 1).to(getattr(torch, dtype))
    layout = layout_of(0, dtype, tensor.itemsize, (count,), (1,), 0)
    assert hash_memory(tensor.data_ptr(), layout) == digest_memory(tensor.data_ptr(), layout).hash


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


def test_a_lookup_is_checked_on_its_rows(path):
    lookups.assert_only_the_rows_are_widened(path, "cpu")


@pytest.mark.parametrize(
    ("name", "elsewhere"),
    [("index", False), ("embedding_dense_backward", True), *((one, False) for one in lookups.BACKWARDS)],
)
def test_a_wrong_lookup_is_placed(path, name, elsewhere):
    lookups.assert_faults_are_placed(path, "cpu", name, elsewhere=elsewhere)


class Stale(TorchDispatchMode):
    """A cast that gives its first result again, whatever its input."""

    first = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default and (args[0].dtype, result.dtype) == (torch.float32, torch.float16):
            self.first = result if self.first is None else self.first
            return self.first.clone()
        return result


def test_a_repeated_call_is_checked_once_but_not_if_only_its_result_repeats(path):
    weight = torch.rand(512, 512)
    with Stale(), dispatchdbg.trace(path, recorder="python"):
        for _ in range(5):
            weight.half()
        weight.add_(1).half()
    checker, counts = small_ops.replayed(path, mode=Stale())
    (finding,) = checker.conclusions.findings
    assert (counts["checks"], checker.conclusions.coverage.checked) == (3, 7)
    assert finding.index == max(event.index for event in dispatchdbg.load(path).events() if event.computes)


@pytest.mark.parametrize("fault", [None, 20_000, 99_999], ids=["healthy", "in an updated row", "in another row"])
def test_the_shadow_of_a_sparse_update(path, fault):
    lookups.assert_the_shadow_widens_only_the_rows(path, "cpu", fault)


def test_the_shadow_goes_on_after_a_malformed_lookup_in_a_large_table(path):
    table, rows = torch.zeros(140_000, 32), torch.tensor([3, 5])
    with dispatchdbg.trace(path, shadow=True) as recording:
        for malformed in (
            lambda: table.index_select(2, rows),
            lambda: torch.ops.aten.index(table, [rows, rows, rows]),
            lambda: table.index_add_(-3, rows, table[:2].clone()),
            lambda: table.index_add_(0, rows, torch.ones(3, 7)),
            lambda: table.gather(0, rows),
            lambda: torch.add(0, table.to_sparse(1)),
        ):
            with pytest.raises((IndexError, RuntimeError)):
                malformed()
        checked = table[rows].neg()
    assert not checked.any() and not recording.report.findings
    assert dispatchdbg.load(path).table["op"].to_pylist()[-1] == "aten.neg.default"


def test_one_tensor_may_index_two_dimensions_of_a_large_table(path):
    table, places = torch.randn(1024, 1024), torch.arange(100, 164)
    with dispatchdbg.trace(path, shadow=True) as recording:
        diagonal = table[places, places]
    assert recording.report.verdict == "clean" and torch.equal(diagonal, table.diagonal()[100:164])
