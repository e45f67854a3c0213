"""Each step's loss, parameters, gradients and module outputs; what they show; and the start of a failure."""

import base64
import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dispatchdbg
from dispatchdbg.record import session
from dispatchdbg.store import container, schema, step_summaries
from tests import training
from tests.support import ROOT, in_process
from tests.training import batches, fit, mlp, rows_of


def notes_of(path):
    report = dispatchdbg.bisect(path, replay=False)
    assert not report.findings
    return [note for note in report.notes if "loss scaling" not in note]


def line_at(path, place):
    return dispatchdbg.load(path).info.source(place.file, place.line)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True, "scaled": True}], ids=str)
def test_the_history_is_what_the_program_saw(path, options):
    training.assert_history_is_what_the_program_saw(path, "cpu", **options)
    names = dispatchdbg.load(path).history().column_names
    assert names == ["step", "name", "role", "min", "max", "abs_mean", "nan", "inf"]


def test_a_module_with_ops_of_its_own_and_one_that_is_called_twice(path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.gate = nn.Sequential(nn.Identity(), nn.LayerNorm(2)), nn.ReLU()

        def forward(self, x):
            return self.gate(self.block(self.gate(x) * 100) - 0.5)

    with dispatchdbg.trace(path):
        Net()(torch.tensor([[1.0, 3.0]]))
    ranges = {name: (row["min"], row["max"]) for (_, role, name), row in rows_of(path).items() if role == "activation"}
    expected = {"block.1": (-1, 1), "block": (-1, 1), "gate": (0, 3), "Net": (0, 0.5)}
    assert ranges == {name: pytest.approx(pair, abs=1e-4) for name, pair in expected.items()}


def test_a_modules_output_need_not_be_its_last_result(path):
    class Gate(nn.Module):
        def forward(self, x):
            y = x.tanh()
            self.penalty = y.square().sum() + 100
            return y

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.lstm, self.gate = nn.MultiheadAttention(4, 2), nn.LSTM(4, 4), Gate()

        def forward(self, x):
            return self.gate(self.lstm(self.attention(x, x, x)[0])[0]).sum() + self.gate.penalty

    model, seen = Net(), []
    for name, module in model.named_children():
        module.register_forward_hook(
            lambda _, __, out, name=name: seen.append((name, (out[0] if isinstance(out, tuple) else out).detach()))
        )
    with dispatchdbg.trace(path):
        for length in (3, 5, 2):
            model(torch.randn(length, 2, 4)).backward()
    rows = rows_of(path)
    for at, (name, output) in enumerate(seen):
        assert rows[at // 3, "activation", name]["max"] == output.max().item(), name


def test_the_parts_of_a_model_that_is_not_called_itself_go_by_their_paths(path):
    model = nn.ModuleDict({"body": mlp(), "act": nn.Tanh(), "head": nn.Sequential(nn.Linear(1, 1))})
    with dispatchdbg.trace(path):
        model.head(model.act(model.body(torch.randn(8, 6))))
    names = [name for _, role, name in rows_of(path) if role == "activation"]
    assert names == ["body.0", "body.1", "body.2", "body", "act", "head.0", "head"]


def test_with_no_optimizer_each_backward_pass_is_a_step(path):
    weight = torch.ones(1, requires_grad=True)
    with dispatchdbg.trace(path):
        for _ in range(3):
            weight.square().sum().backward()
            weight.data -= weight.grad / 4
            weight.grad.zero_()
    rows = rows_of(path)
    assert [rows[step, "loss", "loss"]["max"] for step in range(3)] == [1, 1 / 4, 1 / 16]
    assert [rows[step, "gradient", "weight"]["max"] for step in range(3)] == [2, 1, 1 / 2]
    assert [rows[step, "parameter", "weight"]["max"] for step in range(3)] == [1 / 2, 1 / 4, 1 / 8]
    assert (len(rows), notes_of(path)) == (9, [])


def test_a_value_holds_until_a_write_that_has_no_digest_of_it(path):
    with dispatchdbg.trace(path):
        model = mlp()
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model[2].parameters(), 0.1)
        fit(model, optimizer, batches(2))
        model[0].weight[0] = 7
        fit(model, optimizer, batches(2))
    steps = {
        name: [key[0] for key in rows_of(path) if key[1:] == ("parameter", name)] for name in ("0.weight", "0.bias")
    }
    assert steps == {"0.weight": [0, 1], "0.bias": [0, 1, 2, 3]}


def _detached(model):
    model[0].register_forward_hook(lambda _, __, output: output.detach())
    fit(model, torch.optim.Adam(model.parameters()), batches(4))


def _left_out(model):
    fit(model, torch.optim.Adam(model[0].parameters()), batches(4))


def _in_a_plain_list(model):
    model.shortcuts, model.extra = [model[2]], [nn.Linear(1, 1)]
    fit(lambda x: model.extra[0](model(x)), torch.optim.Adam(model.parameters()), batches(4))


def _dead(model):
    nn.init.constant_(model[0].bias, -100)
    fit(model, torch.optim.SGD(model.parameters(), 0.1), batches(4))


def _never_cleared(model):
    fit(model, torch.optim.SGD(model.parameters(), 0.01), batches(4), clears=False)


def _rounded_away(model):
    model[1] = nn.LayerNorm(16, bias=False)
    fit(model.bfloat16(), torch.optim.Adam(model.parameters(), 1e-3), batches(5, dtype=torch.bfloat16))


def _no_learning_rate(model):
    fit(model, torch.optim.SGD(model.parameters(), 0.0), batches(5))


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (_detached, "0.weight and 0.bias never got a gradient"),
        (_left_out, "2.weight and 2.bias got gradients but never changed: no optimizer that took a step has them"),
        (_in_a_plain_list, "extra[0].weight and extra[0].bias got gradients but never changed: no optimizer"),
        (_dead, "the gradient of 0.weight, 0.bias and 2.weight was exactly 0"),
        (_never_cleared, "the gradient of 0.weight, 0.bias, 2.weight and 2.bias was never cleared"),
        (_rounded_away, "1.weight kept every bit through an update with a gradient that is not 0 (in 4 of 4 steps)"),
        (_no_learning_rate, "the learning rate is 0"),
    ],
)
def test_a_fact_is_a_note(path, work, words):
    model = mlp()
    with dispatchdbg.trace(path):
        work(model)
    (note,) = notes_of(path)
    assert words in note


def _with_a_teacher(model):
    teacher, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
    fit(model, optimizer, ((x, teacher(x + 1).detach()) for x, _ in batches(5)))


def _accumulating(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, (x, y) in enumerate(batches(10)):
        nn.functional.mse_loss(model(x), y).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


def _bias_before_batch_norm(model):
    model[1] = nn.BatchNorm1d(16)
    fit(model, torch.optim.SGD(model.parameters(), 1e-3), batches(6))


def _noisy(model):
    fit(model, torch.optim.SGD(model.parameters(), 0.02), ((x[:1], y[:1]) for x, y in batches(150)))


@pytest.mark.parametrize("work", [_with_a_teacher, _accumulating, _bias_before_batch_norm, _noisy])
def test_healthy_training_has_no_note(path, work):
    model = mlp()
    with dispatchdbg.trace(path):
        work(model)
    assert notes_of(path) == []


def test_a_failure_goes_back_to_a_sentinel(path):
    training.assert_sentinel_is_found(path, "cpu")


@pytest.mark.parametrize("from_numpy", [False, True])
def test_a_failure_goes_back_to_a_sample_of_a_data_set(path, from_numpy):
    model, table = mlp(), np.random.default_rng(0).standard_normal((240, 6), np.float32)
    with dispatchdbg.trace(path) as recording:
        if from_numpy:
            table[137, 2] = 65535
            x = torch.from_numpy(table)  # source
        else:
            x = torch.randn(240, 6)
            x[137, 2] = 65535  # source
        fit(model, torch.optim.SGD(model.parameters(), 0.05), DataLoader(TensorDataset(x, x[:, :1].clone()), 20))
    start = recording.report.findings[0].related[0]
    assert line_at(path, start).endswith("# source")
    assert all(words in start.message for words in ("step 6", "65535", "sample 137 of the 240", "row 17 of its result"))


def test_a_failure_goes_back_to_a_learning_rate(path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with dispatchdbg.trace(path) as recording:
        fit(model, optimizer, batches(8))
        optimizer.param_groups[0]["lr"] = 50.0
        fit(model, optimizer, batches(8))
    finding = recording.report.findings[0]
    assert finding.evidence["start"]["step"] == 8
    assert line_at(path, finding.related[0]).strip() == "optimizer.step()"
    assert "its `alpha` is -50, and was -0.01" in finding.related[0].message
    assert "lower the learning rate" in finding.help[0]


def test_a_failure_goes_back_to_a_parameter_that_its_op_reads(path):
    scale = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([scale], 0.01, maximize=True)
    with dispatchdbg.trace(path) as recording:
        for step in range(10):
            optimizer.param_groups[0]["lr"] = 100.0 if step == 8 else 0.01
            scale.exp().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    finding = recording.report.findings[0]
    assert (finding.op, finding.step, finding.evidence["start"]["step"]) == ("aten.exp.default", 9, 8)


def test_a_failure_goes_back_past_an_evaluation_to_data_that_was_computed(path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    with dispatchdbg.trace(path) as recording:
        for step, (x, y) in enumerate(batches(16)):
            if step == 7:
                model(x * 300)
            nn.functional.mse_loss(model(x), y).backward()
            x = x.masked_fill(torch.eye(8, 6, dtype=torch.bool) & (step == 8), -9999)  # source
            fit(model, optimizer, [(x, y)], clears=False)
            optimizer.zero_grad()
    finding = recording.report.findings[0]
    assert line_at(path, finding.related[0]).endswith("# source")
    assert "in step 8: aten.masked_fill.Scalar gave float32[8, 6] with -9999" in finding.related[0].message
    assert finding.help[0].startswith("look at the data of step 8")


def test_the_replay_says_which_rows(path):
    model = mlp()

    def data():
        for step, (x, y) in enumerate(batches(6)):
            yield x / (1 - (torch.arange(8) % 4 == 1) * (step == 5) * 0.9999)[:, None], y

    with dispatchdbg.trace(path):
        fit(lambda x: model(x.abs().exp() / 50), torch.optim.SGD(model.parameters(), 0.01), data())
    finding = dispatchdbg.bisect(path).findings[0]
    assert (finding.evidence["rows"], finding.evidence["start"]["rows"]) == ([1, 5], [1, 5])
    assert finding.notes[0] == "the Inf is only in rows 1 and 5 of float32[8, 6]"


def _with_outliers(count, step):
    for at, (x, y) in enumerate(batches(count)):
        yield x, torch.from_numpy(y.numpy() + np.float32([[0], [0], [500], [500], [0], [0], [0], [0]]) * (at == step))


def test_a_spike_is_a_note_and_is_not_blamed_for_a_later_nan(path):
    for steps, fails in ((20, False), (20, True), (13, True)):
        model = mlp()
        with dispatchdbg.trace(path) as recording:
            fit(model, torch.optim.Adam(model.parameters()), _with_outliers(steps, 12))
            if fails:
                model(torch.ones(1, 6)).abs().neg().sqrt().backward()
        if fails:
            assert "start" not in recording.report.findings[0].evidence
        else:
            (note,) = notes_of(path)
            assert all(words in note for words in ("the loss jumped", "in step 12", "rows 2-3", "test_history.py"))


@pytest.mark.parametrize("has_watcher", [True, False])
def test_a_summary_of_each_step_outlives_its_segment(path, monkeypatch, has_watcher):
    def refuse(*_, **__):
        raise BlockingIOError(11, "Resource temporarily unavailable")

    if not has_watcher:
        monkeypatch.setattr(session, "Watcher", refuse)
    model, losses = mlp(), []
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    with dispatchdbg.trace(path, max_size="16MB"):
        for x, y in _with_outliers(60, 12):
            torch.from_numpy(np.zeros(1 << 15)).sum()
            optimizer.zero_grad()
            (loss := nn.functional.mse_loss(model(x), y)).backward()
            optimizer.step()
            losses.append(loss.item())
    assert next(dispatchdbg.load(path).events()).step > 12
    rows = rows_of(path)
    assert [rows[step, "loss", "loss"]["max"] for step in range(60)] == losses
    assert {key[1:] for key in rows if key[0] == 0} == {("loss", "loss")} | {
        (role, "(all)") for role in ("parameter", "gradient", "activation")
    }
    assert any("in step 12" in note and "that step were dropped" in note for note in notes_of(path))


def test_too_many_summaries_are_thinned_and_a_spike_stays(tmp_path):
    (segment := tmp_path / "000000").mkdir()
    for first in range(0, 100_000, 10_000):
        rows = np.zeros(10_000, step_summaries.ROW)
        rows["step"] = np.arange(first, first + 10_000)
        rows["max"] = 1 + (rows["step"] == 4321)
        step_summaries.add(segment, rows, 1 << 20)
    kept = step_summaries.from_text(step_summaries.as_text(tmp_path, 1 << 20))
    assert 500 < len(kept) < 1500
    assert (kept["step"][kept["max"] == 2].tolist(), np.diff(kept["step"]).max() < 500) == ([4321], True)


@pytest.fixture(scope="module")
def spiked(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("history") / "trace.arrow", mlp()
    with dispatchdbg.trace(path):
        fit(model, torch.optim.Adam(model.parameters()), _with_outliers(16, 12))
    return path


def test_show(spiked):
    status, out, _ = in_process("show", spiked, "--history")
    loss = out.splitlines()[1].split()
    assert (status, loss[0], loss[1].index("█"), loss[-1]) == (0, "loss", 12, "12")
    assert "note: the loss jumped" in out
    assert in_process("show", "--history", spiked)[1] == out

    def names(*words):
        lines = in_process("show", spiked, "--history", *words)[1].splitlines()
        return [line.split()[0] for line in lines if line and "first" not in line and not line.startswith("note")]

    assert names("2") == ["2.weight", "2.bias"] * 2 + ["2"]
    assert names("0.bias.grad") == ["0.bias"]
    assert names("gradients") == ["(all)", "0.weight", "0.bias", "2.weight", "2.bias"]
    assert "steps 3-5" in in_process("show", spiked, "--history", "loss", "--step", "3-5")[1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--history", "0.wieght"], "did you mean 0.weight?"),
        (["--history", "--op", "3"], "--history takes only"),
        (["--history", "--step", "99"], "ends with step 15"),
    ],
)
def test_show_refuses(spiked, words, cause):
    status, _, err = in_process("show", spiked, *words)
    assert (status, cause in err) == (2, True), err


def test_traces_with_little_to_give(path):
    old = dispatchdbg.load(ROOT / "traces" / "healthy_training.arrow").history()
    assert set(old["role"].to_pylist()) == {"loss", "activation"}
    for light in (False, True):
        model = mlp()
        with dispatchdbg.trace(path, light=light):
            fit(model, torch.optim.Adam(model.parameters()), batches(4 * light))
        assert len(dispatchdbg.load(path).history()) == 0
    assert "record again without --light" in in_process("show", path, "--history")[2]


@pytest.mark.parametrize(
    "damage",
    [
        {"names": [["parameter", 3]]},
        {"step_summaries": "?"},
        {"step_summaries": base64.b64encode(b"\xff" * 29).decode()},
    ],
)
def test_damaged_metadata_is_refused(spiked, path, damage):
    trace = dispatchdbg.load(spiked)
    container.write_file(path, "events", schema.EVENTS, trace.info.to_json() | damage, trace.table.to_batches(), None)
    with pytest.raises(dispatchdbg.TraceError, match="corrupt"):
        dispatchdbg.load(path).history()
