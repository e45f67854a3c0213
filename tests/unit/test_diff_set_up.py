"""Runs that differ for a plain reason: their set-up, or what a checkpoint lost."""

import copy
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import dispatchdbg


def diff_of(folder, work, left, right):
    for name, argument in (("a", left), ("b", right)):
        torch.manual_seed(0)
        with dispatchdbg.trace(folder / f"{name}.arrow"):
            work(argument)
    return dispatchdbg.diff(folder / "a.arrow", folder / "b.arrow")


def test_the_dtype_is_named_before_anything_else(tmp_path):
    model, batch = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(4, 8)
    models = {dtype: copy.deepcopy(model).to(dtype) for dtype in (torch.float32, torch.bfloat16)}
    report = diff_of(tmp_path, lambda dtype: models[dtype](batch.to(dtype)), *models)
    assert report.environment["dtype of parameters"] == ["float32", "bfloat16"], report
    assert str(report).splitlines()[1].lstrip().startswith("dtype of parameters")
    assert "(0.bias) as float32 in A and as bfloat16 in B" in report.notes[0]
    assert "A computes in float32 and B in bfloat16" in report.notes[1]


@pytest.mark.parametrize("has_term", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_groups_the_terms_of_a_gradient_otherwise(tmp_path, dtype, has_term):
    def work(dtype):
        first = torch.randn(16, 16).to(dtype).requires_grad_()
        hidden = first * 2
        wide = hidden.float()
        variance = (wide if has_term or dtype == torch.float32 else wide.detach()).square().mean(-1, keepdim=True)
        out = hidden / 8 + (wide * variance.rsqrt()).to(dtype)
        out.float().square().sum().backward()

    report = diff_of(tmp_path, work, torch.float32, dtype)
    assert report.verdict == ("clean" if has_term else "found"), report


def test_only_one_run_casts_a_square_result_after_transposing_it(tmp_path):
    def work(dtype):
        (torch.randn(8, 8) * 2).t().to(dtype).tanh()

    report = diff_of(tmp_path, work, torch.float32, torch.bfloat16)
    assert report.verdict == "clean", report


def test_versions_seeds_and_variables(tmp_path, monkeypatch):
    def work(number):
        monkeypatch.setitem(sys.modules, "tokenizer", types.ModuleType("tokenizer"))
        sys.modules["tokenizer"].__version__ = f"{number}.0"
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", f":{number}:8")
        torch.manual_seed(number)
        torch.rand(2)

    assert diff_of(tmp_path, work, 4, 5).environment == {
        "tokenizer": ["4.0", "5.0"],
        "seed": ["4", "5"],
        "CUBLAS_WORKSPACE_CONFIG": [":4:8", ":5:8"],
    }


def test_two_calls_of_one_op_are_told_apart(tmp_path):
    def work(first):
        x = torch.arange(6.0)
        if first:
            x.cumsum(0)
        else:
            x[:3].cumsum(0)

    (finding,) = diff_of(tmp_path, work, True, False).findings
    assert finding.message.endswith("A runs aten.cumsum on float32[6] where B runs aten.cumsum on float32[3]")


def test_a_thread_pool_may_load_in_any_order(tmp_path):
    weights = torch.arange(12.0).view(4, 3)

    def work(order):
        with ThreadPoolExecutor(1) as pool:
            loaded = dict(pool.map(lambda row: (row, weights[row].clone()), order))
        torch.stack([loaded[row] for row in range(4)]).sum()

    report = diff_of(tmp_path, work, [0, 1, 2, 3], [1, 0, 3, 2])
    assert report.verdict == "clean", report


class Job:
    def __init__(self, optimizer):
        self.model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 2))
        self.optimizer = optimizer(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 / (1 + step))

    def train(self, steps, total):
        for _ in range(steps):
            self.optimizer.zero_grad()
            (loss := self.model(torch.randn(4, 8)).square().mean()).backward()
            total += loss.detach()
            self.optimizer.step()
            self.scheduler.step()

    def save(self, path):
        torch.save(
            {name: part.state_dict() for name, part in vars(self).items()} | {"rng": torch.get_rng_state()}, path
        )

    def load(self, path, lost):
        saved = torch.load(path)
        if lost == "buffers":
            del saved["model"]["2.running_mean"]
        self.model.load_state_dict(saved["model"], strict=False)
        for name in {"optimizer", "scheduler"} - {lost}:
            getattr(self, name).load_state_dict(saved[name])
        if lost != "rng":
            torch.set_rng_state(saved["rng"])


def resumed(folder, lost, optimizer=torch.optim.AdamW, further=(3, 3)):
    def work(is_resumed):
        job, total = Job(optimizer), torch.zeros(())
        if is_resumed:
            job.load(folder / "checkpoint.pt", lost)
        else:
            job.train(2, total)
            job.save(folder / "checkpoint.pt")
        job.train(further[is_resumed], total)

    return diff_of(folder, work, False, True)


@pytest.mark.parametrize("further", [(3, 3), (1, 3), (3, 2)])
def test_a_faithful_resume_is_clean(tmp_path, further):
    report = resumed(tmp_path, None, further=further)
    assert report.verdict == "clean" and report.notes[0].startswith("B resumes A at step 2"), report
    assert report.coverage.matched > 50 and "no update depends on it" in report.notes[1]


@pytest.mark.parametrize(
    ("optimizer", "further", "key"),
    [
        (torch.optim.AdamW, (3, 3), "exp_avg"),
        (lambda parameters: torch.optim.Adam(parameters, foreach=True), (0, 1), "exp_avg"),
        (lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9), (2, 2), "momentum_buffer"),
    ],
)
def test_lost_optimizer_state_is_named(tmp_path, optimizer, further, key):
    (finding,) = resumed(tmp_path, "optimizer", optimizer, further).findings
    assert finding.message == f"B resumes A at step 2, but with other optimizer state: {key} of 0.weight starts anew"
    (swapped,) = dispatchdbg.diff(tmp_path / "b.arrow", tmp_path / "a.arrow").findings
    assert swapped.evidence["resumed"] == {"run": "a", "step": 2}


@pytest.mark.parametrize(
    ("lost", "kind", "word"),
    [
        ("buffers", "different-data", "2.running_mean"),
        ("scheduler", "different-arguments", "scheduler"),
        ("rng", "different-random-state", "get_rng_state"),
    ],
)
def test_whatever_else_a_checkpoint_lost(tmp_path, lost, kind, word):
    (finding,) = resumed(tmp_path, lost).findings
    assert finding.kind == kind and word in finding.message + finding.help[0], finding


@pytest.mark.parametrize("is_lost", [False, True])
@pytest.mark.parametrize(
    "blend", [lambda old, new: old.lerp_(new, 0.1), lambda old, new: old.copy_(0.9 * old + 0.1 * new)]
)
def test_an_average_of_the_weights_is_state(tmp_path, blend, is_lost):
    def work(is_resumed):
        job, total = Job(torch.optim.AdamW), torch.zeros(())
        if is_resumed:
            job.load(tmp_path / "checkpoint.pt", None)
        weights = [one.detach() for one in job.model.parameters()]
        start, average = [one.clone() for one in weights], [torch.empty_like(one).copy_(one) for one in weights]
        if is_resumed and not is_lost:
            average = torch.load(tmp_path / "average.pt")
        for step in range(2 * is_resumed, 5):
            job.train(1, total)
            for old, new, first in zip(average, weights, start, strict=True):
                blend(old, new)
                (new - first).mul_(2).norm()  # rightly begins anew
            if step == 1:
                job.save(tmp_path / "checkpoint.pt")
                torch.save(average, tmp_path / "average.pt")

    report = diff_of(tmp_path, work, False, True)
    assert report.verdict == ("found" if is_lost else "clean"), report
