import pytest
import torch

import dispatchdbg
from tests.bench import models
from tests.replaying import replay_here


def gpt2():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, vocab_size=4096)).cuda()
    tokens = torch.randint(4096, (2, 128), device="cuda")
    return torch.optim.AdamW(model.parameters()), lambda: model(tokens, labels=tokens).loss


def resnet():
    model = pytest.importorskip("torchvision").models.resnet18(num_classes=10).cuda()
    images, labels = torch.randn(8, 3, 64, 64, device="cuda"), torch.randint(10, (8,), device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return optimizer, lambda: torch.nn.functional.cross_entropy(model(images), labels)


@pytest.mark.parametrize("build", [gpt2, resnet])
def test_three_steps_replay_to_the_last_op(path, build):
    torch.manual_seed(0)
    optimizer, loss = build()
    with dispatchdbg.trace(path):
        for _ in range(3):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()
    report = dispatchdbg.bisect(path)
    print(report)
    assert report.verdict == "clean", report
    assert report.coverage.checked == report.coverage.total, report
    # Backward kernels that use atomics part a replay from its recording, so only the first forward pass must match.
    first = [event for event in dispatchdbg.load(path).events() if event.computes and event.step == 0]
    assert report.coverage.matched >= sum(event.phase == "forward" for event in first), report


@pytest.mark.parametrize("precision", models.PRECISIONS)
@pytest.mark.parametrize("name", models.MODELS)
def test_no_false_alarm_on_a_training_step(path, name, precision):
    pytest.importorskip("transformers")
    with models.training(name, "cuda", precision) as step, dispatchdbg.trace(path) as recording:
        step()
        step()
    found = replay_here(path)
    print(name, precision, found.coverage, found.notes)
    assert (recording.report.findings, found.findings, found.inconclusive_reasons) == ([], [], [])
    assert found.coverage.checked >= 0.99 * found.coverage.total
