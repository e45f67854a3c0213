"""Triton kernels: their definitions, the checks that need none, and autotuners."""

import pytest

import dispatchdbg
from tests import support

HEAD = """
    import os, torch, triton, triton.language as tl
    import dispatchdbg
    HEALTHY = bool(os.environ["HEALTHY"])
    torch.manual_seed(0)
"""

SOFTMAX = """
    @triton.jit
    def softmax(source, target, width, LIMIT: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr = 128):
        column = tl.arange(0, BLOCK)
        at = tl.program_id(0) * width + column
        x = tl.load(source + at, mask=column < width, other=LIMIT).to(KIND)
        weights = tl.exp(x - tl.max(x))
        tl.store(target + at, weights / tl.sum(weights), mask=column < width)

    if not os.environ.get("UNDEFINED"):
        @dispatchdbg.reference(softmax)
        def _(source, target):
            target.copy_(source.softmax(1))

    if __name__ == "__main__":
        for dtype in (torch.float32, torch.bfloat16):
            x = torch.randn(16, 100, device="cuda", dtype=dtype)
            y = torch.empty_like(x)
            softmax[lambda meta: (len(x),)](x, y, 100, -1e30 if HEALTHY else 0.0, tl.float32)  # culprit
            print((y * x).sum().item())
"""

DOUBLE = """
    @triton.jit
    def double(source, target, count, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + at, 2 * tl.load(source + at, mask=at < count), mask=at < count)

    if __name__ == "__main__":
        x = {source}
        y = torch.empty(x.shape, device="cuda")
        double[(8,)](x, y, {count}, 64)  # culprit
        print(y.sum().item())
"""

TUNED = """
    configs = [triton.Config({{"BLOCK": 128}}), triton.Config({{"BLOCK": 256}})]

    @triton.autotune(configs, key=["count"], **({remedy} if HEALTHY else {{}}))
    @triton.jit
    def update(source, target, count, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(source + at, mask=at < count, other=0.0)
        {body}

    x, y = torch.randn(3000, device="cuda"), torch.{start}(3000, device="cuda")
    update[lambda meta: (triton.cdiv(3000, meta["BLOCK"]),)](x, y, 3000)  # culprit
    print(y.sum().item())
"""


ROWS = """
    @triton.jit
    def center(source, target, source_stride, target_stride, rows, width, BLOCK: tl.constexpr):
        row, column = tl.program_id(0), tl.arange(0, BLOCK)
        inside = (column < width) & (row < rows)
        x = tl.load(source + row * source_stride + column, mask=inside, other=0.0)
        tl.store(target + row * target_stride + column, x - tl.sum(x) / {divisor}, mask=inside)

    @dispatchdbg.reference(center)
    def _(source, target):
        target.copy_(source - source.mean(1, keepdim=True))

    if __name__ == "__main__":
        x = (torch.rand(48, 60, device="cuda") + 1)[:, :48]  # square, so each 48 could be either size
        y = torch.empty(48, 48, device="cuda")
        center[(48,)](x, y, x.stride(0), y.stride(0), 48, 48, 64)  # culprit
        print(y.sum().item())
"""

FLAT = """
    @triton.jit
    def double(source, target, count, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(source + {place}, mask=at < count)
        tl.store(target + at, 2 * {value}, mask={mask})

    @dispatchdbg.reference(double)
    def _(source, target):
        target.copy_(2 * source)

    if __name__ == "__main__":
        x = torch.rand(3000, device="cuda") + 1
        x[1700:1701].fill_(100)
        y = torch.empty_like(x)
        double[(triton.cdiv(3000, 256),)](x, y, 3000, 256)  # culprit
        print(y.sum().item())
"""

TOTAL = """
    @triton.jit
    def total(source, target, count, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(target, tl.sum(tl.load(source + at, mask=at < count, other=0.0)))

    @dispatchdbg.reference(total)
    def _(source, target):
        target.copy_(source.sum())

    if __name__ == "__main__":
        x, y = torch.rand(100, device="cuda") + 1, torch.empty(1, device="cuda")
        total[(1,)](x, y, 100, 64)  # culprit
        print(y.item())
"""


def flat(place="at", value="x", mask="at < count"):
    return FLAT.format(place=place, value=value, mask=mask)


def run(folder, source, healthy, *flags, env=None):
    program = support.script(folder, HEAD + source)
    trace, done = support.record(folder, program, *flags, device="cuda", healthy=healthy, env=env)
    assert done.returncode == 0, done.stderr
    return program, trace


def places(report):
    print(report)
    return [(one["kind"], one["line"]) for one in report["findings"]]


def test_a_kernel_that_agrees_with_its_reference_is_clean_and_its_launch_is_recorded(tmp_path):
    program, trace = run(tmp_path, SOFTMAX, True)
    launch = next(event for event in dispatchdbg.load(trace).events() if event.op == "triton.softmax")
    assert (launch.arguments["grid"], launch.arguments["width"], launch.arguments["BLOCK"]) == ([16], 100, 128)
    assert [(ref.name, ref.access) for ref in launch.inputs] == [("source", "read"), ("target", "write")]
    assert [ref.name for ref in launch.outputs if ref.digest] == ["target"]
    report = support.bisect(trace, "--import", program, device="cuda", healthy=True)
    assert (places(report), report["verdict"], report["coverage"]["unchecked"]) == ([], "clean", {})
    assert support.bisect(trace)["coverage"]["unchecked_ops"][0]["reason"] == "kernel"


def test_a_kernel_that_differs_from_its_reference_is_found_and_reproduced(tmp_path):
    program, trace = run(tmp_path, SOFTMAX, False)
    report = support.bisect(trace, "--import", program, device="cuda")
    assert places(report) == [("wrong-result", support.line_of(program))]
    done = support.cli("repro", trace, "--import", program, "-o", tmp_path / "repro", env={"HEALTHY": ""})
    assert "reproduced" in done.stdout + done.stderr and done.returncode == 0, done.stdout + done.stderr


def repro(folder, source):
    """What the command says, and the script that it writes, and that script's process."""
    program, trace = run(folder, source, False)
    launch = next(event for event in dispatchdbg.load(trace).events() if (event.op or "").startswith("triton."))
    env, script = {"HEALTHY": ""}, folder / "repro" / "repro.py"
    options = ("--op", launch.index, "--import", program, "-o", script.parent, "--budget", 240)
    done = support.cli("repro", trace, *options, env=env)
    print(said := done.stdout + done.stderr)
    return " ".join(said.split()), script, support.python(script, program, env=env)


@pytest.mark.parametrize(
    ("faulty", "healthy", "shape", "launch"),
    [
        pytest.param(
            ROWS.format(divisor="BLOCK"),
            ROWS.format(divisor="width"),
            "[1, 48]",
            "kernel[(1,)], source_stride=60, target_stride=48, rows=1, width=48, BLOCK=64",
            id="rows",
        ),
        pytest.param(flat(value="tl.minimum(x, 50.0)"), flat(), "[2]", "kernel[(1,)], count=2, BLOCK=256", id="flat"),
        pytest.param(flat(place="at % 2048"), flat(), "[2049]", "kernel[(9,)], count=2049,", id="needs its size"),
        # A grid that is too small would leave these elements unwritten too.
        pytest.param(
            flat(mask="at < tl.minimum(count, 2048)"), flat(), "[2049]", "kernel[(9,)], count=2049,", id="unwritten"
        ),
    ],
)
def test_a_wrong_kernel_is_shrunk_with_its_grid_and_scalars(tmp_path, faulty, healthy, shape, launch):
    said, script, done = repro(tmp_path, faulty)
    assert said.startswith("reproduced") and f"source float32{shape}, target float32{shape}" in said
    assert "shrunk, with its grid and scalars" in said and launch in script.read_text()
    assert done.returncode == 1 and "elements are wrong" in done.stderr, done.stderr
    # The smaller launch is a valid one: the mended kernel passes it.
    mended = support.python(script, support.script(tmp_path, HEAD + healthy, "mended.py"), env={"HEALTHY": "1"})
    assert mended.returncode == 0 and "PASSED" in mended.stdout, mended.stderr


def test_a_kernel_whose_result_needs_every_element_is_not_shrunk_and_repro_says_so(tmp_path):
    said, _, done = repro(tmp_path, TOTAL)
    assert said.startswith("reproduced") and "source float32[100]" in said and "not shrunk: no smaller launch" in said
    assert done.returncode == 1 and "elements are wrong" in done.stderr, done.stderr


def test_a_healthy_kernel_does_not_reproduce(tmp_path):
    said, _, done = repro(tmp_path, flat())
    assert said.startswith("did not reproduce") and "source float32[3000]" in said
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("healthy", [False, True])
def test_the_shadow_checks_a_kernel_against_its_reference(tmp_path, healthy):
    program, trace = run(tmp_path, SOFTMAX, healthy, "--shadow")
    report = support.bisect(trace, "--no-replay")
    assert places(report) == [("wrong-result", support.line_of(program))] * (not healthy)
    assert report["verdict"] == ("clean" if healthy else "found")


@pytest.mark.parametrize(
    ("source", "count", "kind"),
    [
        ('torch.randn(16, 24, device="cuda")', 384, None),
        ('torch.randn(24, 16, device="cuda").t()', 384, "wrong-result"),
        ('torch.randn(16, 48, device="cuda")[:, :24]', 384, "wrong-result"),
        ('torch.randn(500, device="cuda")[:300]', 340, "out-of-bounds"),
    ],
)
def test_a_kernel_with_no_reference_must_agree_with_itself(tmp_path, source, count, kind):
    program, trace = run(tmp_path, DOUBLE.format(source=source, count=count), True)
    report = support.bisect(trace, "--import", program, device="cuda")
    assert places(report) == [(kind, support.line_of(program))] * bool(kind)
    if not kind:
        assert [one["reason"] for one in report["coverage"]["unchecked_ops"]] == ["undefined"]


@pytest.mark.parametrize("healthy", [False, True])
@pytest.mark.parametrize(
    ("body", "start", "remedy"),
    [
        ("tl.atomic_add(target, tl.sum(x))", "zeros", {"reset_to_zero": ["target"]}),
        (
            "tl.store(target + at, tl.load(target + at, at < count) - 0.01 * x, at < count)",
            "randn",
            {"restore_value": ["target"]},
        ),
    ],
)
def test_an_autotuner_whose_trials_stay_in_the_result(tmp_path, body, start, remedy, healthy):
    program, trace = run(tmp_path, TUNED.format(body=body, start=start, remedy=remedy), healthy)
    assert dispatchdbg.load(trace).table["op"].to_pylist().count("triton.update") == 3
    assert places(support.bisect(trace)) == [("wrong-result", support.line_of(program))] * (not healthy)


SPARSE = """
    weights = torch.randn(64, 64, device="cuda", dtype=torch.float16).to_sparse_bsr(16)
    print((weights @ torch.randn(64, 32, device="cuda", dtype=torch.float16)).float().sum().item())
"""


def test_a_kernel_that_torch_launches_is_checked_with_its_op(tmp_path):
    report = support.bisect(run(tmp_path, SPARSE, True)[1])
    assert (places(report), report["verdict"]) == ([], "clean")
