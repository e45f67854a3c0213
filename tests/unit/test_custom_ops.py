"""Custom ops: against the user's reference, or with none against themselves."""

import pytest
import torch

import dispatchdbg
from tests import support
from tests.compiling import needs_the_compiler

NORM = """
    import os, torch, dispatchdbg

    @torch.library.custom_op("mine::norm", mutates_args=())
    def norm(x: torch.Tensor, eps: float) -> torch.Tensor:
        columns = x if os.environ["HEALTHY"] else x[:, :32]
        return x * (columns.square().mean(-1, keepdim=True) + eps).rsqrt()

    norm.register_fake(lambda x, eps: torch.empty_like(x))

    @dispatchdbg.reference(norm)
    def _(x, eps):
        return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()

    def model(x):
        return norm(x.sin(), 1e-6) + 1  # culprit

    if __name__ == "__main__":
        torch.manual_seed(0)
        {wrap}(model)(torch.randn(50, 40))
"""


def places(report):
    return [(one["kind"], one["op"], one["line"]) for one in report["findings"]]


@pytest.mark.parametrize("healthy", [False, True])
@pytest.mark.parametrize("wrap", ["", pytest.param("torch.compile", marks=needs_the_compiler)])
def test_an_op_is_judged_by_its_reference_shrunk_and_reproduced(tmp_path, wrap, healthy):
    program = support.script(tmp_path, NORM.format(wrap=wrap))
    trace, _ = support.record(tmp_path, program, healthy=healthy)
    report = support.bisect(trace, "--import", program, healthy=healthy)
    assert places(report) == [("wrong-result", "mine.norm.default", support.line_of(program))] * (not healthy)
    assert report["coverage"]["unchecked"] == {}
    if not healthy:
        done = support.cli("repro", trace, "--import", program, "-o", tmp_path / "repro", env={"HEALTHY": ""})
        assert (done.returncode, "float32[1, " in done.stdout + done.stderr) == (0, True), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("wrap", "healthy"), [("", False), ("", True), pytest.param("torch.compile", False, marks=needs_the_compiler)]
)
def test_the_shadow_uses_the_reference(tmp_path, wrap, healthy):
    program = support.script(tmp_path, NORM.format(wrap=wrap))
    report = support.bisect(support.record(tmp_path, program, "--shadow", healthy=healthy)[0], "--no-replay")
    assert places(report) == [("wrong-result", "mine.norm.default", support.line_of(program))] * (not healthy)
    assert report["coverage"]["unchecked"] == {}


UNDEFINED = """
    import os, torch

    @torch.library.custom_op("mine::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x.contiguous() * 2 if os.environ["HEALTHY"] else {body}

    double.register_fake(lambda x: x.new_empty(x.shape))

    if __name__ == "__main__":
        torch.manual_seed(0)
        {wrap}(lambda x: double(x.t()))(torch.randn(6, 4))  # culprit
"""


@pytest.mark.parametrize(
    ("body", "wrap", "kind"),
    [
        ("x.as_strided([x.numel()], [1]).view(x.shape) * 2", "", "wrong-result"),
        ("x.mul_(2).contiguous()", "", "corrupted-tensor"),
        pytest.param("x.mul_(2).contiguous()", "torch.compile", "corrupted-tensor", marks=needs_the_compiler),
    ],
)
def test_with_no_reference_an_op_must_agree_with_itself(tmp_path, body, wrap, kind):
    program = support.script(tmp_path, UNDEFINED.format(body=body, wrap=wrap))
    for healthy in (False, True):
        trace, _ = support.record(tmp_path, program, healthy=healthy)
        report = support.bisect(trace, "--import", program, healthy=healthy)
        assert places(report) == [(kind, "mine.double.default", support.line_of(program))] * (not healthy)


@needs_the_compiler
def test_a_fake_function_that_misleads_the_compiler(tmp_path):
    """Its healthy twin is that of the test above."""
    program = support.script(tmp_path, UNDEFINED.format(body="x * 2", wrap="torch.compile"))
    (finding,) = support.bisect(support.record(tmp_path, program)[0], "--import", program)["findings"]
    assert (finding["op"], finding["line"]) == ("mine.double.default", support.line_of(program))
    assert finding["message"].endswith("fake function says: its output has the strides [1, 4], and not [6, 1]")


@needs_the_compiler
def test_a_random_op_inside_a_region_is_not_accused_and_can_be_accepted(tmp_path):
    program = support.script(
        tmp_path, UNDEFINED.format(body="torch.randn(x.shape) + x.contiguous()", wrap="torch.compile")
    )
    trace, _ = support.record(tmp_path, program, "--shadow")
    assert support.bisect(trace, "--no-replay")["verdict"] == "inconclusive"
    for pattern in ("mine.double", "compiled_region"):
        report = support.bisect(trace, "--import", program, "--ignore", pattern)
        assert report["verdict"] == "clean", report


@pytest.mark.parametrize(
    ("target", "cause"), [("norm", "such as 'mylib::rmsnorm'"), (3, "type int"), (torch.ops.aten.sin, "torch's own")]
)
def test_a_reference_for_something_else_is_refused(target, cause):
    with pytest.raises(dispatchdbg.UsageError, match=cause):
        dispatchdbg.reference(target)
