"""Compiled regions that go wrong: the finding is on the op and the line inside."""

import pytest

import dispatchdbg
from tests import support
from tests.compiling import miscompiled, needs_the_compiler

pytestmark = needs_the_compiler

MODEL = """

    class Block(torch.nn.Module):
        def forward(self, x):
            return x.sin()  # culprit


    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.block = torch.nn.Linear(4, 4), Block()

        def forward(self, x):
            hidden = self.block(self.linear(x))
            return hidden.exp() + 1


    if __name__ == "__main__":
        torch.manual_seed(0)
        torch.compile(Net())(torch.randn(3, 4)).sum().backward()
"""


def place(finding):
    return finding["kind"], finding["op"], finding["line"]


@pytest.mark.parametrize(("right", "phase"), [("sin.default", "forward"), ("cos.default", "backward")])
def test_a_wrong_op_is_narrowed_down_and_reproduced(tmp_path, right, phase):
    program = miscompiled(tmp_path, right, "tanh.default", MODEL)
    trace, _ = support.record(tmp_path, program)
    (finding,) = support.bisect(trace, "--import", program)["findings"]
    assert place(finding) == ("wrong-result", "aten.sin.default", support.line_of(program))
    assert (finding["phase"], finding["module"].removeprefix("_orig_mod.")) == (phase, "block")
    assert (finding["evidence"]["nodes"], finding["evidence"]["stage"]) == (["aten.sin"], "inductor")
    assert finding["help"][0] == 'this region is right with torch.compile(backend="aot_eager")'

    env = {"HEALTHY": ""}
    done = support.cli("repro", trace, "--import", program, "-o", tmp_path / "repro", env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    script = tmp_path / "repro" / "repro.py"
    assert len(script.read_text().splitlines()) < 60
    assert [support.python(script, program, env={"HEALTHY": healthy}).returncode for healthy in ("", "1")] == [1, 0]


TWO_GRADIENTS = """

    @torch.compile
    def model(x, y):
        left = x.sin()  # culprit
        right = y.exp()
        return left + right


    torch.manual_seed(0)
    model(torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True)).sum().backward()
"""


def test_without_the_faulty_pass_the_recorded_digests_still_show_it(tmp_path):
    program = miscompiled(tmp_path, "cos.default", "tanh.default", TWO_GRADIENTS)
    (finding,) = support.bisect(support.record(tmp_path, program)[0])["findings"]
    assert place(finding) == ("wrong-result", "aten.sin.default", support.line_of(program))
    assert any("--import" in line for line in finding["help"])
    assert support.bisect(support.record(tmp_path, program, healthy=True)[0])["verdict"] == "clean"


TWICE = """

    @torch.compile
    def first(x):
        return x.sin() + 1  # first


    @torch.compile
    def second(x):
        return x.sin() * 3  # second


    if __name__ == "__main__":
        torch.manual_seed(0)
        first(torch.randn(3, 4))
        first(torch.randn(3, 4))
        second(torch.randn(3, 4))
"""


@pytest.mark.parametrize("healthy", [False, True])
def test_miscompiles_of_one_op_are_a_finding_for_each_line(tmp_path, healthy):
    program = miscompiled(tmp_path, "sin.default", "tanh.default", TWICE)
    trace, _ = support.record(tmp_path, program, healthy=healthy)
    report = support.bisect(trace, "--import", program, healthy=healthy)
    wanted = [("wrong-result", "aten.sin.default", support.line_of(program, one)) for one in ("first", "second")]
    assert list(map(place, report["findings"])) == wanted * (not healthy)
    assert report["verdict"] == ("clean" if healthy else "found")


FAILING = """
    import os, torch

    table = torch.nn.Embedding(10, 4)

    def logarithm(x):
        return x.log()  # logarithm

    @torch.compile
    def model(tokens, shift):
        rows = table(tokens)  # index
        torch._assert_async(shift < 5, "the shift is too large")  # assertion
        logs = torch.cond(shift < 2, logarithm, lambda x: x.sin(), (rows.abs() + shift,))
        root = (rows - rows.detach() + shift.abs()).sqrt()  # root
        return (logs + root).sum()

    model(torch.tensor([1, {token}]), torch.tensor({shift})).backward()
    print(table.weight.grad.sum().item())
"""


@pytest.mark.parametrize(
    ("token", "shift", "kind", "marker"),
    [
        (10, 1.0, "bad-input", "index"),
        (2, 9.0, "bad-input", "assertion"),
        (2, -9.0, "non-finite", "logarithm"),
        (2, 0.0, "non-finite", "root"),
        (2, 1.0, None, None),
    ],
)
def test_a_failure_inside_is_placed_on_its_line(tmp_path, token, shift, kind, marker):
    program = support.script(tmp_path, FAILING.format(token=token, shift=shift))
    report = support.bisect(trace := support.record(tmp_path, program)[0])
    places = [(one["kind"], one["line"]) for one in report["findings"]]
    assert places == ([(kind, support.line_of(program, marker))] if kind else []), report
    if marker in ("index", "root"):
        done = support.cli("repro", trace, "-o", tmp_path / "repro")
        assert done.returncode == 0, done.stdout + done.stderr


RANDOM_INDEX = """
    import os, torch

    torch.manual_seed(0)
    table = torch.nn.Embedding(50, 4)

    @torch.compile
    def sample():
        chosen = torch.randint(0, 50 if os.environ["HEALTHY"] else 51, [2])
        return table(chosen).sum()  # culprit

    with torch.no_grad():
        for _ in range(200):
            sample()
"""


def test_a_bad_random_index_is_not_blamed_on_the_compiler(tmp_path):
    program = support.script(tmp_path, RANDOM_INDEX)
    (finding,) = support.bisect(support.record(tmp_path, program)[0])["findings"]
    assert place(finding) == ("bad-input", "aten.embedding.default", support.line_of(program))


CRASHING = """
    import os
    import torch._inductor.config

    def unchecked(graph):
        for node in graph.nodes:
            if node.target is torch.ops.aten.add.Tensor:
                node.args = (node.args[0], 2**40)

    torch._inductor.config.assert_indirect_indexing = False
    if not os.environ["HEALTHY"]:
        torch._inductor.config.post_grad_custom_post_pass = unchecked

    @torch.compile
    def model(table, tokens):
        scaled = table.exp()
        following = tokens + 1  # culprit
        return scaled[following].sum()

    if __name__ == "__main__":
        print(model(torch.ones(9, 4), torch.tensor([1, 2])))
"""


def test_a_crash_of_generated_code_is_placed_on_its_line(tmp_path):
    program = support.script(tmp_path, CRASHING)
    trace, done = support.record(tmp_path, program)
    assert done.returncode != 0
    (finding,) = support.bisect(trace, "--import", program)["findings"]
    assert (finding["kind"], finding["line"]) == ("crash", support.line_of(program))


STALE = """
    import os, torch

    SCALE = [2.0]
    calls = []

    @torch.compiler.assume_constant_result
    def scale():
        return SCALE[0]

    @torch.compile
    def model(x):
        hidden = x.sin()
        return hidden * scale()  # culprit

    @torch.compile
    def counting(x):
        calls.append(1)
        return x.cos()

    x = torch.randn(4)
    model(x), counting(x)
    SCALE[0] = 2.0 if os.environ["HEALTHY"] else 3.0
    model(x)
    print(len(calls))
"""


@pytest.mark.parametrize("healthy", [False, True])
def test_the_shadow_sees_a_stale_constant_and_repeats_no_side_effect(tmp_path, healthy):
    program = support.script(tmp_path, STALE)
    trace, done = support.record(tmp_path, program, "--shadow", healthy=healthy)
    assert done.stdout == "1\n"
    report = dispatchdbg.bisect(trace, replay=False)
    places = [(one.kind, one.line, one.evidence["stage"]) for one in report.findings]
    assert places == [("wrong-result", support.line_of(program), "capture")] * (not healthy)
    assert any("was not run as Python" in note and "side effects" in note for note in report.notes)


IDLE_DROPOUT = """
    import os, torch

    def block(x):
        hidden = x if os.environ["HEALTHY"] else torch.nn.functional.dropout(x, training=False)
        hidden += 1
        return hidden.tanh()

    x = torch.zeros(8)
    torch.compile(block)(x)
    print(int(x[0]))
"""


@pytest.mark.parametrize("healthy", ["", "1"])
def test_a_write_that_only_eager_mode_makes(tmp_path, healthy):
    program = support.script(tmp_path, IDLE_DROPOUT)
    written = support.cli("run", "-o", tmp_path / "trace.arrow", program, env={"HEALTHY": healthy}).stdout.strip()
    messages = [finding["message"] for finding in support.bisect(tmp_path / "trace.arrow")["findings"]]
    assert ["8 of 8 elements of input[0]" in message for message in messages] == [True] * (written == "0"), messages
    assert written == "1" or not healthy
