import os
import subprocess
import sys
from pathlib import Path

import pytest

import dispatchdbg
from tests import support

STUCK = """
    import time

    import torch
    import torch._dynamo  # or a custom op's first call does, and on a busy machine that outlasts the timeout

    @torch.library.custom_op("demo::stuck", mutates_args=())
    def stuck(x: torch.Tensor) -> torch.Tensor:
        torch.cuda._sleep(cycles)
        time.sleep(seconds)
        return x.clone()

    cycles, seconds, x = 1, 0, torch.ones(1, device="cuda")
    stuck(x).neg().item()
    cycles = 60_000_000_000  # half a minute
    x += 1  # after
    {}
    x.neg().item()  # waits
"""
UNSEEN = "torch.cuda._sleep(cycles)"


def hung(tmp_path, launch):
    """The program, the finding, and what `show` said while it hung."""
    program = support.script(tmp_path, STUCK.replace("    {}\n", f"    {launch}\n"))
    command = [sys.executable, "-m", "dispatchdbg", "run", "--hang-timeout", "8", program]
    env = {**os.environ, "PYTHONPATH": str(support.ROOT)}
    with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            live = next(line for line in process.stderr if line.startswith("error[hang]"))
            shown = support.cli("show", tmp_path / "trace.arrow").stdout
        finally:
            process.kill()
        print(live, shown, process.stderr.read())
    report = dispatchdbg.bisect(tmp_path / "trace.arrow", replay=False)
    (finding,) = report.findings
    return program, finding, shown


@pytest.mark.parametrize("launch", ["stuck(x)  # culprit", UNSEEN], ids=["op", "unseen"])
def test_a_stuck_kernel_is_located_while_the_host_is_blocked(tmp_path, launch):
    program, finding, shown = hung(tmp_path, launch)
    lines = {place.role: place.line for place in finding.related}
    assert (finding.kind, lines["surfaced"]) == ("hang", support.line_of(program, "waits"))
    if launch == UNSEEN:
        assert (finding.op, lines["after"]) == (None, support.line_of(program, "after"))
    else:
        assert (finding.op, finding.line) == ("demo.stuck.default", support.line_of(program))
        assert finding.message == "demo.stuck did not finish in 8 s on cuda:0"
        assert "cuda:0 stream 0x0: in demo.stuck" in shown
    assert not list(Path("/dev/shm").glob(f"dispatchdbg-{dispatchdbg.load(tmp_path / 'trace.arrow').info.run}*"))


def test_an_op_that_is_stuck_on_the_host_is_not_said_to_be_on_the_device(tmp_path):
    program, finding, _ = hung(tmp_path, "cycles, seconds = 1, 60; stuck(x)  # culprit")
    assert (finding.message, finding.line) == ("demo.stuck did not finish in 8 s", support.line_of(program))
