import ctypes
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import dispatchdbg
from dispatchdbg.replay.numerics.checker import Checker
from dispatchdbg.replay.runtime.setup import Setup
from tests import support
from tests.replaying import replay_here


def assert_exact(path):
    found = replay_here(path)
    assert (found.verdict, found.notes, found.coverage.matched) == ("clean", [], found.coverage.total), found
    assert not found.coverage.unchecked


def views_and_in_place(_):
    grid = torch.arange(24.0).reshape(2, 3, 4)
    grid[:, 1].mul_(2).t_()
    grid.transpose(0, 2)[1:3] += torch.ones(3, 1).expand(2, 3, 2)
    grid.view(torch.int32).bitwise_and_(-2)
    grid.unfold(2, 2, 1).sum(-1).diagonal().zero_()
    pieces = torch.empty(4, 4)
    pieces[:, :2], pieces[:, 2:] = 1, 2
    (pieces.T @ pieces).resize_(2, 3).exp()


def out_arguments(_):
    x, grown, indices = torch.randn(5, 3), torch.empty(0), torch.empty(0, dtype=torch.long)
    torch.add(x, 1, out=grown)
    torch.mul(grown, grown, out=grown)
    torch.max(grown, 0, out=(torch.empty(6)[::2], indices))
    x[indices].sum()


def random_ops(_):
    own = torch.Generator().manual_seed(5)
    torch.randn(50, generator=own) + torch.rand(50)
    torch.manual_seed(1)
    nn.functional.dropout(torch.randn(40)[torch.randperm(40)], 0.3)
    torch.multinomial(torch.rand(3, 9), 2, generator=own).float().mean()


def complex_numbers(_):
    z = torch.randn(4, 4, dtype=torch.complex64)
    (z.mH @ z).conj().imag.exp()
    torch.fft.ifft(z.conj()).abs().sum().item()


def autocast(_):
    layer = nn.Linear(8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        layer(torch.randn(4, 8)).softmax(-1).float().square().sum().backward()


def inference_mode(_):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.LayerNorm(8))
    with torch.inference_mode():
        model(torch.randn(2, 3, 8)).transpose(0, 1).reshape(-1).to(torch.float64).max().item()


def optimizers(_):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    for kind, options in [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.Adam, {"foreach": True}),
        (torch.optim.AdamW, {"fused": True}),
    ]:
        optimizer = kind(model.parameters(), lr=0.1, **options)
        for _ in range(2):
            model(torch.randn(6, 4)).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def loaded_tensors(folder):
    for zipped, mapped in [(True, False), (True, True), (False, False)]:
        torch.save(
            {"weight": torch.randn(4, 4).T}, folder / f"{zipped}{mapped}.pt", _use_new_zipfile_serialization=zipped
        )
        torch.load(folder / f"{zipped}{mapped}.pt", mmap=mapped)["weight"].mul_(2).exp()


def shared_memory(_):
    array = np.ones(6, np.float32)
    whole, half, made = torch.from_numpy(array), torch.from_numpy(array[3:]), torch.zeros(6)
    lent, packed, raw = made.numpy(), torch.zeros(2), torch.zeros(2)
    through_dlpack, address = np.from_dlpack(packed), raw.data_ptr()
    if not through_dlpack.flags.writeable:  # as in older releases of numpy
        through_dlpack = np.ctypeslib.as_array((ctypes.c_float * 2).from_address(through_dlpack.ctypes.data))
    for value in (2, 3, 2):
        (whole + made).sum() + (packed + raw).sum()
        array[0] = lent[1] = through_dlpack[0] = ctypes.c_float.from_address(address).value = value
        half.add_(1)


def changed_flags(_):
    x = torch.randn(300_000)
    torch.set_default_dtype(torch.float64)
    threads = torch.get_num_threads()
    try:
        (torch.arange(5) / 3).sum()
        for count in (1, 2):
            torch.set_num_threads(count)
            x.sum()
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(threads)


def replaced_data(_):
    weight = nn.Parameter(torch.ones(4))
    weight.sum()
    weight.data = torch.full((4,), 3.0)
    weight.untyped_storage().resize_(0)
    weight.untyped_storage().resize_(16)
    weight.data.copy_(torch.tensor([1.0, 2, 3, 4]))
    weight.sum()


@pytest.mark.parametrize(
    "work",
    [views_and_in_place, out_arguments, random_ops, complex_numbers, autocast, inference_mode, optimizers,
     loaded_tensors, shared_memory, changed_flags, replaced_data],
)  # fmt: skip
def test_replays_bit_for_bit(path, work):
    with dispatchdbg.trace(path):
        work(path.parent)
    assert_exact(path)


def transformer_step():
    torch.manual_seed(0)
    embed, layer = nn.Embedding(50, 32), nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, batch_first=True)
    optimizer, tokens = torch.optim.AdamW([*embed.parameters(), *layer.parameters()]), torch.randint(50, (2, 9))

    def step():
        logits = layer(embed(tokens[:, :-1])) @ embed.weight.T
        nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def test_a_transformer_with_dropout_replays_with_every_digest_equal(path):
    step = transformer_step()
    with dispatchdbg.trace(path):
        for _ in range(3):
            step()
    report = dispatchdbg.bisect(path)
    assert (report.verdict, report.coverage.matched, report.coverage.checked) == ("clean", *[report.coverage.total] * 2)


class Saboteur(TorchDispatchMode):
    """Sits below the recorder, as a faulty kernel would, and spoils one element of one op's output."""

    def __init__(self, target, chooser):
        super().__init__()
        self.target, self.chooser, self.calls = target, chooser, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.detach.default:  # in some releases of torch, each mode adds calls of it
            return result
        if self.calls == self.target:
            output = result[0] if isinstance(result, tuple) else result
            output[tuple(self.chooser.randrange(size) for size in output.shape)] += 0.01 * (1 + output.abs().max())
        self.calls += 1
        return result


def test_a_fault_at_a_random_op_is_found_at_exactly_that_op(path):
    def ops(target, chooser):
        step = transformer_step()
        recording = dispatchdbg.trace(path)
        with Saboteur(target, chooser) as saboteur, recording:
            saboteur.calls = 0
            step()
        events = dispatchdbg.load(path).events()
        return [event for event in events if event.kind == "op" and event.op != "aten.detach.default"]

    healthy = ops(None, None)
    targets = [
        n for n, event in enumerate(healthy) if event.computes and event.outputs and event.outputs[0].dtype == "float32"
    ]
    for seed in range(50):
        chooser = random.Random(seed)
        target = chooser.choice(targets)
        planted = ops(target, chooser)[target]
        assert [finding.index for finding in replay_here(path).findings] == [planted.index], (seed, planted.op)


CUSTOM = """
    import os, torch

    @torch.library.custom_op("demo::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x * (0.5 if os.environ["HEALTHY"] or x.dtype == torch.float64 else 0.51)

    if __name__ == "__main__":
        print(halve(torch.randn(9)).exp().sum())  # culprit
"""


@pytest.mark.parametrize("healthy", [True, False])
def test_a_custom_op_takes_its_stored_output_or_runs_after_import(tmp_path, healthy):
    program = support.script(tmp_path, CUSTOM)
    trace, _ = support.record(tmp_path, program, healthy=healthy)
    stored = support.bisect(trace)
    assert (stored["verdict"], stored["coverage"]["unchecked"], stored["coverage"]["matched"]) == (
        "inconclusive",
        {"opaque": 1},
        3,
    )
    ran = support.bisect(trace, "--import", program, healthy=healthy)
    assert ran["coverage"]["unchecked"] == {}
    assert [finding["op"] for finding in ran["findings"]] == ([] if healthy else ["demo.halve.default"])


def test_a_file_is_never_touched_by_replay(path):
    source = path.parent / "data.bin"
    np.arange(4, dtype=np.float32).tofile(source)
    with dispatchdbg.trace(path):
        torch.from_file(str(source), shared=True, size=4).exp()
    source.unlink()
    assert replay_here(path).coverage.matched == 1
    assert not source.exists()
    setup = Setup(dispatchdbg.load(path).info, None, [])
    names = [
        "aten.from_file.default",
        "aten.save.default",
        "c10d.allreduce_.default",
        "os.system.default",
        "aten.__class__.x",
    ]
    assert [setup.operator(name) for name in names] == [None] * 5


def test_without_the_values_file_it_does_what_it_can(path):
    weights = torch.randn(4)
    with dispatchdbg.trace(path):
        (torch.ones(4).exp() * weights).sum()
    path.with_name("trace.values.arrow").unlink()
    report = dispatchdbg.bisect(path)
    assert (report.verdict, report.coverage.checked) == ("inconclusive", 2)
    assert "trace.values.arrow is missing" in str(report)


def test_a_write_that_a_native_extension_may_have_made_is_no_finding(path):
    with dispatchdbg.trace(path):
        x = torch.zeros(4)
        ctypes.c_float.from_address(torch._C.TensorBase.data_ptr(x)).value = 5
        x.exp()
    trace = dispatchdbg.load(path)
    trace.info.extensions = ["fused_kernels"]
    checker = Checker(trace, Setup(trace.info, None, []), lambda *_: None)
    with torch.no_grad():
        checker.run()
    assert checker.conclusions.verdict == "inconclusive"
    assert "fused_kernels" in checker.conclusions.notes[0]


SYMPTOM = """
    import torch
    library = torch.library.Library("aten", "IMPL")
    library.impl("abs", lambda x: x.square().sqrt() * (1 if x.dtype == torch.float64 else 100), "CPU")
    if __name__ == "__main__":
        position = torch.tensor([-2.0]).abs().long()  # culprit
        torch.ones(5).index_select(0, position)  # symptom
"""


def test_a_failure_downstream_of_a_wrong_result_is_its_symptom(tmp_path):
    program = support.script(tmp_path, SYMPTOM)
    trace, _ = support.record(tmp_path, program)
    (finding,) = support.bisect(trace, "--import", program)["findings"]
    assert (finding["kind"], finding["line"]) == ("wrong-result", support.line_of(program))
    assert [(place["role"], place["line"]) for place in finding["related"]] == [
        ("symptom", support.line_of(program, "symptom"))
    ]


def test_reports_render_as_text_everywhere(tmp_path):
    program = support.script(tmp_path, "import torch\ntorch.ones(2) + torch.ones(3)  # <b>\x1b[2J")
    report = dispatchdbg.bisect(support.record(tmp_path, program)[0], replay=False)
    assert "# <b>\\x1b[2J" in str(report)
    assert "# &lt;b&gt;\\x1b[2J" in report._repr_html_()
    assert report.__rich__().plain.strip() == str(report)
