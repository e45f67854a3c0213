"""A write beyond the indexed rows, in a buffer so large that the reference sees only slices of it."""

import pytest

import dispatchdbg
from tests.gpu.anywhere import DEVICE, _needs_a_gpu  # noqa: F401
from tests.support import PROGRAMS, cli, record


@pytest.mark.parametrize("healthy", [False, True], ids=["faulty", "healthy"])
def test_repro_shows_it(tmp_path, healthy):
    program, env = PROGRAMS / "spilled_row.py", {"DEV": DEVICE, "HEALTHY": "1" * healthy}
    trace, _ = record(tmp_path, program, device=DEVICE, healthy=healthy)
    write = next(event for event in dispatchdbg.load(trace).events() if "index_copy" in (event.op or ""))
    assert write.outputs[0].part
    done = cli("repro", trace, "--op", write.index, "-o", tmp_path / "repro", "--import", program, env=env)
    assert ("PASSED" if healthy else "FAILED") in done.stdout, done.stdout
