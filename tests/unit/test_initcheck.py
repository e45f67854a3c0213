import random

import pytest
import torch

import dispatchdbg
from dispatchdbg.record import attachment
from dispatchdbg.replay.initcheck import allocations
from dispatchdbg.replay.runtime.setup import Setup
from tests import uninitialized, workloads
from tests.replaying import initcheck_here


def followed(path, work):
    torch.manual_seed(0)
    with dispatchdbg.trace(path):
        work("cpu")
    return initcheck_here(path)


def base(op):
    return op.split(".")[1]


@pytest.mark.parametrize("name", uninitialized.FAULTY)
def test_the_allocation_and_the_first_read_are_named(path, name):
    work, origin, reader = uninitialized.FAULTY[name]
    (finding,) = followed(path, work).findings
    read = next(place for place in finding.related if place.role == "read")
    assert (finding.kind, base(finding.op), base(read.op)) == ("uninitialized-read", origin, reader)


@pytest.mark.parametrize("name", uninitialized.HEALTHY)
def test_healthy_uses_are_quiet(path, name):
    found = followed(path, uninitialized.HEALTHY[name])
    assert (found.findings, found.inconclusive_reasons, [note for note in found.notes if "left unwritten" in note]) == (
        [],
        [],
        [],
    )


def test_the_report_says_which_elements(path):
    (finding,) = followed(path, uninitialized.FAULTY["last_row_missed"][0]).findings
    assert finding.evidence == {"argument": "self", "unwritten": 3, "first": [3, 0]}


def test_a_part_that_an_op_leaves_unwritten_by_contract(path):
    (finding,) = followed(path, lambda device: uninitialized.alignments(device).exp().sum().item()).findings
    assert (finding.kind, base(finding.op)) == ("uninitialized-read", "_ctc_loss")


def test_a_nan_from_unwritten_memory_is_this_finding(path):
    def work(device):
        weight = torch.ones(3, requires_grad=True)
        (uninitialized.rows(3, device) * weight).sum().backward()

    torch._C._set_deterministic_algorithms(True)  # empty() is then full of NaN
    try:
        found = followed(path, work)
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert [finding.kind for finding in found.findings] == ["uninitialized-read"]


def test_an_unwritten_index_is_a_bad_input_with_its_origin(path):
    def work(device):
        indices = torch.empty(2, dtype=torch.long)
        indices[0] = 1
        torch.ones(3).index_select(0, indices)

    torch._C._set_deterministic_algorithms(True)  # and of the largest integer
    try:
        with pytest.raises(IndexError):
            followed(path, work)
    finally:
        torch._C._set_deterministic_algorithms(False)
    (finding,) = initcheck_here(path).findings
    assert (finding.kind, [base(place.op) for place in finding.related]) == ("bad-input", ["empty"])


def test_a_result_that_nothing_uses_is_a_note(path):
    found = followed(path, lambda device: (torch.empty(1, 8).relu().shape, uninitialized.go_on(device)))
    assert (found.findings, found.inconclusive_reasons) == ([], [])
    assert "no op uses the result" in found.notes[0]


def test_opaque_work_on_a_dependent_value_is_inconclusive(path):
    found = followed(path, lambda device: uninitialized.fill_undeclared(torch.empty(3) * 0 + 1))
    assert not found.findings
    assert "could not be followed" in found.inconclusive_reasons[0]


def test_a_native_extension_may_be_the_writer(path, monkeypatch):
    monkeypatch.setattr(attachment, "_native_extensions", lambda: ["fused_kernels"])
    found = followed(path, lambda device: torch.empty(3).sum().item())
    assert (found.findings, found.inconclusive_reasons) == ([], [])
    assert "either a native extension (fused_kernels) wrote it" in found.notes[0]


def test_what_torch_allocates_and_fills_through_a_pointer_is_not_tracked(path):
    with dispatchdbg.trace(path):
        workloads.ctc("cpu")
        workloads.spatial_transformer("cpu")
        torch.LongTensor([1, 2]).sum()
    trace = dispatchdbg.load(path)
    assert allocations.find(trace, Setup(trace.info, None, [])) == []


def test_random_fills_agree_with_a_mask_of_what_was_written(path):
    chance, outcomes = random.Random(0), set()

    def region():
        if chance.random() < 0.3:
            return torch.tensor(chance.sample(range(4), 2))
        return tuple(slice(chance.randrange(2), None, chance.choice((1, 1, 2))) for _ in range(2))

    for _ in range(12):
        *writes, read = (region() for _ in range(chance.randint(2, 5)))
        written = torch.zeros(4, 4, dtype=torch.bool)
        for where in writes:
            written[where] = True
        with dispatchdbg.trace(path):
            buffer = torch.empty(4, 4)
            for where in writes:
                buffer[where] = 1.0
            buffer[read].sum().item()
        outcomes.add(is_faulty := not written[read].all())
        assert bool(initcheck_here(path).findings) == is_faulty, (writes, read)
    assert outcomes == {True, False}
