"""What a machine with no GPU can tell of a GPU's trace."""

import zipfile

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dispatchdbg
from dispatchdbg.devices.host import digest_memory
from dispatchdbg.devices.layout import layout_of
from dispatchdbg.export.writing import export
from dispatchdbg.replay.repro import confirmation
from tests import small_ops, support


class OtherDevice(TorchDispatchMode):
    """Its products round otherwise than the CPU's, and its tanh may be wrong."""

    def __init__(self, error):
        super().__init__()
        self.error = error

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default:
            return func(*(tensor.double() for tensor in args)).float()
        result = func(*args, **(kwargs or {}))
        return result.mul_(1 + self.error) if func is torch.ops.aten.tanh.default else result


def stand_in(checker):
    checker.setup.cpu_fallback, checker.setup.differences = {"cpu"}, {"cpu": "another device"}


@pytest.mark.parametrize("error", [0, 1e-3, 0.2])
def test_ops_after_a_difference_in_rounding_are_still_cleared_but_never_blamed(path, error):
    torch.manual_seed(0)
    x, weight = torch.randn(8, 64), torch.randn(64, 64) / 8
    with OtherDevice(error), dispatchdbg.trace(path, recorder="python"):
        for _ in range(4):
            x = (x @ weight).relu().tanh()
    found = small_ops.replayed(path, prepare=stand_in)[0].conclusions
    assert (found.findings, found.coverage.matched) == ([], 0)
    assert found.coverage.checked == (2 if error else 12)
    assert [note.split()[0] for note in found.notes if "suspect this op" in note] == ["aten.tanh"] * (error > 0.1)


def test_the_zip_confirms_a_wrong_gpu_kernel_with_torch_alone(tmp_path):
    export([str(support.ROOT / "traces/pool_gradient.arrow")], tmp_path / "bug.zip", "cpu", True, [])
    with zipfile.ZipFile(tmp_path / "bug.zip") as archive:
        assert "cpu/repro.py confirms the finding" in archive.read("DISCLOSED.txt").decode()
        assert "import dispatchdbg" not in archive.read("cpu/repro.py").decode()


def test_the_scripts_digest_is_the_recorders():
    tensor, names = torch.randn(50, 300), {"torch": torch}
    tensor[3, 4] = torch.inf
    exec(confirmation.DIGEST, names)
    recorded = digest_memory(tensor.data_ptr(), layout_of(0, "float32", 4, (50, 300), (300, 1), 0))
    computed = {name: float(value) for name, value in names["digest"](tensor).items()}
    assert computed == pytest.approx({name: getattr(recorded, name) for name in computed})
