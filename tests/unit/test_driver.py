"""The CUDA layer's own logic, over a driver that only returns statuses."""

from types import SimpleNamespace

import pytest

from dispatchdbg.devices.cuda import driver, nvrtc
from tests import support

FORKING = """
    import gc, mmap, os, pathlib, sys
    from unittest import mock
    sys.modules["torch"] = mock.Mock()  # it is slow to import, and not used here
    from dispatchdbg.devices.cuda.mapped import MappedMemory

    def is_mapped(address):
        spans = (line.split()[0].split("-") for line in pathlib.Path("/proc/self/maps").read_text().splitlines())
        return any(int(start, 16) <= address < int(stop, 16) for start, stop in spans)

    SIZE = 64 << 20
    for path, closed in (None, True), (None, False), (pathlib.Path("marker_buffer"), False):
        memory = MappedMemory(mock.Mock(), SIZE, path)
        memory.cycle, address = memory, memory.host
        if closed:
            memory.close()
        if not os.fork():
            given = [mmap.mmap(-1, SIZE // 4) for _ in range(16)]  # some land where the memory was
            assert is_mapped(address + SIZE // 2)
            del memory
            gc.collect()
            sys.exit(sum(block[0] + block[-1] for block in given))
        print(os.wait()[1], end=" ", flush=True)
        del memory
        gc.collect()
        assert not is_mapped(address + SIZE // 2)
"""


def test_a_forked_child_does_not_unmap_what_it_did_not_inherit(tmp_path):
    done = support.python(support.script(tmp_path, FORKING), cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("0 0 0 ", "")


@pytest.mark.parametrize("status", [226, 700, 810, 911])
def test_a_sticky_error_is_a_dead_device(monkeypatch, status):
    def query(_):
        return status

    calls = dict.fromkeys(("cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuGetErrorString"), lambda *_: 0)
    monkeypatch.setattr(driver, "library", lambda: SimpleNamespace(cuStreamQuery=query, **calls))
    context = driver.Context(0)
    context.alone = True
    assert context.is_dead(0) and context.fault == f"error {status}"


@pytest.mark.parametrize(("gpu", "target"), [(90, "sm_90"), (130, "compute_120"), (103, "compute_100"), (70, "sm_70")])
def test_a_gpu_that_nvrtc_does_not_know_gets_ptx(gpu, target):
    assert nvrtc.target_for(gpu, [75, 90, 100, 120]) == target
