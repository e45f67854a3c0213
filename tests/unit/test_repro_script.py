"""Many kinds of call, shrunk, written and run in this process, since a child costs seconds."""

import contextlib
import runpy
from dataclasses import asdict

import pytest
import torch
import torch.nn.functional as F

import dispatchdbg
from dispatchdbg.ops import flags
from dispatchdbg.ops.operator import operator_of
from dispatchdbg.replay.isolate.messages import Symptom
from dispatchdbg.replay.isolate.worker import IsolateWorker
from dispatchdbg.replay.repro import script, settings
from dispatchdbg.replay.repro.shrink import Shrinker
from dispatchdbg.replay.runtime.setup import Setup

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:Warning only once")


@pytest.fixture(autouse=True)
def _settings_are_restored():
    before = flags.current("cpu") | flags.current("cuda")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield
    flags.apply(before)


@contextlib.contextmanager
def planted(name, spoil):
    """A CPU kernel whose result `spoil` changes, except in float64."""
    real = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys, first, *args, **kwargs):
        result = real.call_boxed(keys, first, *args, **kwargs)
        if (first[0] if isinstance(first, list) else first).dtype != torch.float64:
            spoil(result, first, *args)
        return result

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, kernel, "CPU", with_keyset=True)
        yield


class Written:
    """The repro of the last op that a function runs."""

    def __init__(self, folder, program, shrink=True):
        folder.mkdir(exist_ok=True)
        with contextlib.suppress(RuntimeError, IndexError), dispatchdbg.trace(folder / "trace.arrow"):
            self.recorded = program()
        trace = dispatchdbg.load(folder / "trace.arrow")
        index = [event.index for event in trace.events() if event.computes][-1]
        for _ in range(2):  # the second worker reads what the first one saved
            isolated = IsolateWorker(trace, lambda **_: None)
            axes = isolated.load(Setup(trace.info, None, []), index, str(folder)).axes
        self.symptom = Symptom(**isolated.attempt(None, None, True))
        shrinker = Shrinker(axes, lambda windows: Symptom(**isolated.attempt(windows, None, True)) == self.symptom)
        if shrink and self.symptom.kind:
            shrinker.run()
        windows = shrinker.windows if shrinker.shrunk else None
        self.inputs = script.write(isolated, windows, asdict(self.symptom), str(folder), [])
        self.path = folder / "repro.py"
        self.text = self.path.read_text()

    def failure(self):
        try:
            runpy.run_path(str(self.path))
        except SystemExit as stop:
            return stop.code
        return None

    def arguments(self):
        names = {"__file__": str(self.path)}
        exec(self.text[: self.text.index("\n\n", self.text.index("arguments = {"))], names)
        return names["arguments"]


def layout(tensor):
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.rand(9, 12)[2:, 1::3].T,
        lambda: torch.rand(3, 1).expand(3, 50),
        lambda: torch.rand(2, 3, 4, 5).bfloat16().contiguous(memory_format=torch.channels_last),
        lambda: torch.rand(5, dtype=torch.complex64).conj(),
        lambda: torch.rand(50, dtype=torch.complex64).conj().imag,
        lambda: torch.tensor([0.1, -0.0, torch.inf, torch.nan, 1e-42]),
        lambda: torch.tensor(2**62 + 1),
        lambda: torch.rand(0, 3),
        lambda: torch.rand(90).to(torch.float8_e4m3fn),
        lambda: torch.rand(90) > 0.5,
        lambda: torch.ones(20, 20),
    ],
)
def test_inputs_keep_their_layout_and_values(tmp_path, make):
    tensor = make()
    written = Written(tmp_path, tensor.clone)
    again = written.arguments()["self"]
    assert layout(again) == layout(tensor)
    assert repr(again.tolist()) == repr(tensor.tolist())
    assert written.failure() is None


def test_views_of_one_storage_still_share_it(tmp_path):
    values = torch.rand(100)
    arguments = Written(tmp_path, lambda: values[1:] + values.view(torch.int32)[:-1]).arguments()
    assert arguments["self"].data_ptr() == arguments["other"].data_ptr() + 4
    assert torch.equal(arguments["other"], values.view(torch.int32)[:-1])


def test_a_random_op_draws_the_recorded_numbers(tmp_path):
    written = Written(tmp_path, lambda: torch.randn(7))
    torch.manual_seed(99)
    assert torch.equal(aten.randn(**written.arguments()), written.recorded)


def test_every_setting_is_restored():
    defaults = flags.current("cpu") | flags.current("cuda")
    changed = {name: not value for name, value in defaults.items() if isinstance(value, bool)}
    changed |= {name: "ieee" for name in defaults if name.endswith("_precision")}
    changed |= {"default_dtype": "float64", "fp16_reduction": [False, True], "bf16_reduction": [False, True]}
    op = operator_of(aten._native_multi_head_attention.default)  # it obeys them all
    for device in ("cpu", "cuda"):
        lines = settings.lines_for(changed, device, op, defaults)
        wanted = flags.current(device)
        flags.apply(defaults)
        exec("\n".join(lines), {"torch": torch})
        assert flags.current(device) == wanted


def off_at_the_end(result, *_):
    result[..., -1] *= 1.01


def long_sums(result, left, _):
    result += left.shape[1] >= 19


def channels_last_only(result, _, values, *rest):
    result += not values.is_contiguous() and values.shape[2] >= 6


def pool_backward():
    values = torch.rand(4, 8, 12, 12).contiguous(memory_format=torch.channels_last).requires_grad_()
    torch.autograd.grad(F.avg_pool2d(values, 2), values, torch.rand(4, 8, 6, 6))


def spoil_sevens(_, tensors, *rest):
    for tensor in tensors:
        tensor[tensor > 7] = 0


FAULTS = {
    "matrix product": (
        ("mm", long_sums, lambda: torch.rand(32, 32) @ torch.rand(32, 32).T),
        ["self float32[1, 19]", "mat2 float32[19, 1]"],
    ),
    "layout and stride": (
        ("avg_pool2d_backward", channels_last_only, pool_backward),
        ["grad_output float32[1, 2, 3, 1]", "self float32[1, 2, 6, 2]"],
    ),
    "in place": (("tanh_", off_at_the_end, lambda: torch.rand(9, 9).tanh_()), ["self float32[1, 1]"]),
    "list": (
        (
            "_foreach_add_.Scalar",
            spoil_sevens,
            lambda: torch._foreach_add_([torch.rand(n + 2) + 7 * (n == 3) for n in range(6)], 1.0),
        ),
        ["self[0] float32[1]"],
    ),
    "size argument": (
        (
            "native_layer_norm",
            lambda result, values, *_: result[0].add_(values.shape[1] >= 5),
            lambda: F.layer_norm(torch.rand(6, 40), [40], torch.rand(40)),
        ),
        ["input float32[1, 5]", "weight float32[5]"],
    ),
    "booleans": (
        ("signbit", lambda result, *_: result.logical_not_(), lambda: torch.rand(30).signbit()),
        ["self float32[1]"],
    ),
    "shape": (
        ("tanh", lambda result, _: result.unsqueeze_(0), lambda: torch.rand(30).tanh()),
        ["self float32[1]"],
    ),
    "many right answers": (
        ("_linalg_eigh", lambda result, *_: result[1].mul_(1.5), lambda: aten._linalg_eigh(torch.rand(6, 6))),
        ["A float32[1, 1]"],
    ),
}


@pytest.mark.parametrize(("fault", "smallest"), FAULTS.values(), ids=FAULTS)
def test_a_wrong_result_is_minimal_and_passes_once_the_kernel_is_fixed(tmp_path, fault, smallest):
    name, spoil, program = fault
    with planted(name, spoil):
        written = Written(tmp_path, program)
        assert (written.symptom.kind, written.inputs) == ("wrong-result", smallest)
        assert written.failure().startswith("FAILED")
    assert written.failure() is None


def test_an_error_in_a_small_element_is_not_hidden_by_a_large_ones_tolerance(tmp_path):
    values = torch.tensor([1e9] * 40 + [1e-9])
    with planted("sqrt", off_at_the_end):
        written = Written(tmp_path, values.sqrt, shrink=False)
        assert written.failure() == "FAILED: 1 of 41 elements are wrong"
    assert written.failure() is None


def test_an_error_stays_the_same_error(tmp_path):
    written = Written(tmp_path, lambda: torch.rand(30, 40) @ torch.rand(50, 60))
    assert written.symptom.kind == "op-error"
    assert "shapes cannot be multiplied (1x1 and 2x1)" in written.failure().replace("1x2 and 1x1", "1x1 and 2x1")


def test_a_nan_shrinks_to_the_element_that_makes_it(tmp_path):
    values = torch.rand(20, 30) + 1
    values[7, 11] = -2.5
    written = Written(tmp_path, values.log)
    assert (written.symptom.kind, written.arguments()["self"].tolist()) == ("non-finite", [[-2.5]])
    assert written.failure().startswith("FAILED: NaN in 1 of 1")
    assert Written(tmp_path / "twin", lambda: values.masked_fill(values < 0, -torch.inf)).symptom.kind is None


def shift_in_place():
    cache = torch.rand(8, 6, 16)
    cache[:, 1:] = cache[:, :-1]


def test_an_overlap_survives_shrinking(tmp_path):
    written = Written(tmp_path, shift_in_place)
    assert (written.symptom.kind, written.inputs) == ("bad-input", ["self float32[1, 2, 1]", "src float32[1, 2, 1]"])
    assert written.failure() == "FAILED: the op accepted the bad input without an error"


def test_a_table_keeps_the_rows_that_an_index_is_past(tmp_path):
    written = Written(tmp_path, lambda: F.embedding(torch.arange(130), torch.rand(128, 16)))
    assert written.inputs == ["weight float32[128, 1]", "indices int64[1]"]
    assert written.arguments()["indices"].tolist() == [128]
    assert written.failure().startswith("FAILED: IndexError")


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("form", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_input_is_rebuilt_from_its_parts(tmp_path, form):
    matrix, dense = torch.randn(12, 9).relu().to_sparse(layout=form), torch.rand(9, 4)
    written = Written(tmp_path, lambda: aten.mm(matrix, dense))
    again = written.arguments()["self"]
    assert again.layout == form and torch.equal(again.to_dense(), matrix.to_dense())
    assert written.failure() is None
