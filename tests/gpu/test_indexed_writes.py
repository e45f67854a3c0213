"""The kernel that digests only what an indexed write touched."""

import pytest
import torch

import dispatchdbg
from tests import support
from tests.indexed import (
    _small_tensors_count_as_large,  # noqa: F401
    at,
    buffer,
    each_write,
    put_rows,
    recorded_part,
    written,
)
from tests.replaying import replay_here
from tests.tensors import DTYPES

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")


@each_write
def test_the_kernel_agrees_with_torch_and_with_the_replay(path, write):
    recorded_part(path, write, buffer("cuda"))
    found = replay_here(path)  # it hashes the same elements on the host
    assert found.verdict == "clean"
    adds_atomically = write.__name__ in ("index_add", "scatter_add", "put_impl", "put_by_indices_apart")
    assert adds_atomically or found.coverage.matched == found.coverage.checked


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if not str(dtype).startswith("torch.uint")], ids=str)
def test_the_kernel_agrees_with_the_host(path, dtype):
    parts = [recorded_part(path, put_rows, buffer(device, dtype)) for device in ("cuda", "cpu")]
    assert parts[0].digest.hash == parts[1].digest.hash


def test_many_blocks_and_special_values(path):
    rows = torch.randn(2000, 1024)
    rows.view(-1)[::5003], rows.view(-1)[7::9001] = torch.nan, -torch.inf

    def write(x):
        index = torch.arange(2000, device=x.device) * 32
        return x.index_copy_(0, index, rows.to(x.device))[index]

    parts = [recorded_part(path, write, torch.zeros(65_536, 1024, device=device)) for device in ("cuda", "cpu")]
    assert parts[0].digest[:5] == parts[1].digest[:5]


@pytest.mark.parametrize(("count", "in_part"), [(384, True), (385, False)])
def test_only_so_many_indices_on_the_host_fit_in_a_launch(path, count, in_part):
    x = torch.zeros(20_000, 8, device="cuda")
    with dispatchdbg.trace(path):
        x.index_put_((torch.arange(count) * 3,), torch.ones(8, device="cuda"))
    (ref,) = written(path)
    assert (bool(ref.part), ref.any_digest.sum) == (in_part, 8 * count)


def test_it_neither_waits_nor_takes_memory_from_torch(path):
    x = buffer("cuda")
    index = at(x, 1, 2)
    with dispatchdbg.trace(path):
        x.index_fill_(0, index, 0)  # its inputs are stored, and torch loads its kernel
        torch.cuda.synchronize()
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        torch.cuda._sleep(2_000_000_000)
        x.index_fill_(0, index, 1)
        assert not torch.cuda.current_stream().query()
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert [ref.part.digest.sum for ref in written(path)] == [0, 3600]
    assert {event.progress for event in dispatchdbg.load(path).events() if event.computes} == {"finished"}


@pytest.mark.parametrize("healthy", [False, True], ids=["faulty", "healthy"])
def test_an_index_out_of_range_is_blamed_on_the_op(tmp_path, healthy):
    program = support.script(
        tmp_path,
        """
        import os, torch
        buffer = torch.zeros(65_536, 1024, device="cuda")
        index = torch.tensor([3, -1 if os.environ["HEALTHY"] else 2**40], device="cuda")
        buffer[index] = torch.ones(2, 1024, device="cuda")  # culprit
        print(buffer[3].sum().item())
        """,
    )
    trace, _ = support.record(tmp_path, program, device="cuda", healthy=healthy)
    found = [(one["kind"], one["line"]) for one in support.bisect(trace, device="cuda", healthy=healthy)["findings"]]
    assert found == ([] if healthy else [("bad-input", support.line_of(program))])
