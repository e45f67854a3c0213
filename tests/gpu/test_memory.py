"""Memory errors on a real device. Each test prints its report, which holds whatever the workers said."""

import time

import pytest
import torch

import dispatchdbg
from dispatchdbg.replay.memcheck import sanitizer
from tests import support, uninitialized
from tests.bench import models
from tests.replaying import initcheck_here

KERNELS = """
    import torch

    library = torch.library.Library("aten", "IMPL")
    real = torch.library.get_kernel("aten::histc", "CUDA")
    load = torch.cuda.jiterator._create_jit_fn("template <typename T> T load(T at) { return *(volatile int*)at; }")


    def histc(keys, values, *rest):
        result = real.call_boxed(keys, values, *rest)
        load(torch.full((1,), ADDRESS, device="cuda"))
        return result


    library.impl("histc", histc, "CUDA", with_keyset=True)
"""


def bisect_histogram(folder, path, address):
    values = torch.rand(3, 1000, device="cuda")
    with dispatchdbg.trace(path):
        (values * 2)[1].histc(24).sum().item()
    kernels = support.script(folder, KERNELS.replace("ADDRESS", address))
    report = dispatchdbg.bisect(path, memory=True, imports=[kernels])
    print(report)
    return report


def test_a_stray_before_a_view_is_named_with_its_kernel(tmp_path, path):
    (finding,) = bisect_histogram(tmp_path, path, "values.data_ptr() - 32").findings
    assert (finding.kind, finding.op) == ("out-of-bounds", "aten.histc.default")
    assert (finding.evidence["tensor"], finding.evidence["side"]) == ("self", "start")
    if sanitizer.find() and not any("not supported" in note for note in finding.notes):
        assert "load" in finding.evidence["kernel"]
        assert (finding.evidence["access"], finding.evidence["offset"]) == ("read", -32)


def test_a_stray_past_an_output_is_named(tmp_path, path, monkeypatch):
    monkeypatch.setattr(sanitizer, "find", lambda: None)
    (finding,) = bisect_histogram(tmp_path, path, "result.data_ptr() + result.nbytes").findings
    assert (finding.kind, finding.evidence["tensor"], finding.evidence["side"]) == ("out-of-bounds", "output", "end")


def test_a_wild_address_is_no_stray(tmp_path, path):
    report = bisect_histogram(tmp_path, path, "64")
    assert not report.findings
    assert any("also fails with padding" in note for note in report.notes)


@pytest.mark.parametrize(("name", "precision"), [("gpt2", "bfloat16"), ("resnet50", "bfloat16"), ("resnet50", "tf32")])
def test_a_training_step_does_not_stray(path, name, precision):
    pytest.importorskip("transformers")
    with models.training(name, "cuda", precision) as step, dispatchdbg.trace(path):
        step()
    began = time.monotonic()
    report = dispatchdbg.bisect(path, memory=True)
    print(report, f"\n{name} in {precision}: {time.monotonic() - began:.1f} s")
    assert report.verdict == "clean"
    assert f"{report.coverage.total:,} of {report.coverage.total:,} ops ran against guard pages" in str(report)


@pytest.mark.parametrize("name", [*uninitialized.FAULTY, *uninitialized.HEALTHY])
def test_unwritten_memory(path, name):
    work, origin, _ = uninitialized.FAULTY.get(name) or (uninitialized.HEALTHY[name], None, None)
    with dispatchdbg.trace(path):
        work("cuda")
    found = initcheck_here(path)
    print(found)
    expected = [("uninitialized-read", origin)] if origin else []
    assert ([(finding.kind, finding.op.split(".")[1]) for finding in found.findings], found.inconclusive_reasons) == (
        expected,
        [],
    )
