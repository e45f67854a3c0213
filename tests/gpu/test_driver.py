"""What we take from the driver: pinned memory across a fork, and the digest kernel as PTX."""

import pytest
import torch

from dispatchdbg.devices.cuda import kernel, nvrtc
from dispatchdbg.devices.select import open_backend
from tests import support
from tests.gpu.test_digests import assert_same
from tests.tensors import DTYPES, VIEWS, digest, sample

FORKING = """
    import gc, numpy as np, torch, dispatchdbg

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, _):
            images = [np.ones(1 << 25, np.uint8) for _ in range(24)]  # some land where the rings were
            gc.collect()
            return sum(int(image[::4096].sum()) for image in images)

    def load():
        (total,) = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork")
        print(total.item())

    gc.disable()  # the ended recording is then still there, for the worker to collect
    with dispatchdbg.trace("trace.arrow"):
        torch.ones(2, device="cuda").sum().item()
        load()
        torch.ones(2, device="cuda").sum().item()
    load()
"""


def test_a_worker_forked_during_or_after_a_trace_keeps_its_memory(tmp_path):
    done = support.python(support.script(tmp_path, FORKING), cwd=tmp_path)
    assert (done.returncode, done.stdout.split()) == (0, [str(24 << 13)] * 2), done.stderr


def test_on_a_gpu_newer_than_nvrtc_the_kernel_agrees_with_the_host(tmp_path, monkeypatch, request):
    major, minor = torch.cuda.get_device_capability(0)
    known = nvrtc.known_architectures()
    if not (older := [architecture for architecture in known if architecture < 10 * major + minor]):
        pytest.skip("NVRTC knows no older GPU")
    monkeypatch.setattr(nvrtc, "known_architectures", lambda: older)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    kernel.load.cache_clear()
    request.addfinalizer(kernel.load.cache_clear)
    torch.zeros(1, device="cuda")
    backend = open_backend(torch.device("cuda", 0))
    request.addfinalizer(backend.close)
    (cached,) = (tmp_path / "dispatchdbg").iterdir()
    assert f".target sm_{max(older)}\n".encode() in cached.read_bytes()
    assert kernel.load(0) and backend.digests_freely  # the first raises with the driver's reason
    for dtype in DTYPES:
        for special in (False, True):
            values = sample(dtype, special)
            for view in VIEWS.values():
                assert_same(digest(view(values.cuda()), backend), digest(view(values)))
