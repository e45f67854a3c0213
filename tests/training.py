"""Small training runs, and what their histories must say. The tests on the CPU and on the GPU share them."""

import pytest
import torch
from torch import nn

import dispatchdbg


def mlp(device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1)).to(device)


def batches(count, device="cpu", dtype=torch.float32):
    for _ in range(count):
        x = torch.randn(8, 6, device=device, dtype=dtype)
        yield x, x[:, :2].sum(1, keepdim=True)


def fit(model, optimizer, data, *, clears=True):
    for x, y in data:
        if clears:
            optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()


def rows_of(path):
    return {(row["step"], row["role"], row["name"]): row for row in dispatchdbg.load(path).history().to_pylist()}


def assert_history_is_what_the_program_saw(path, device, *, scaled=False, **options):
    model, seen, steps = mlp(device), {}, 3
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    scaler = torch.amp.GradScaler(device, init_scale=64, growth_interval=1, enabled=scaled)
    hooks = [
        module.register_forward_hook(
            lambda _, __, output, name=name or "Sequential": seen.update({(step, "activation", name): output.detach()})
        )
        for name, module in model.named_modules()
    ]
    with dispatchdbg.trace(path):
        for step, (x, y) in enumerate(batches(steps, device)):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16, enabled=scaled):
                seen[step, "loss", "loss"] = loss = nn.functional.mse_loss(model(x), y)
            scaler.scale(loss).backward()
            seen |= {(step, "gradient", name): one.grad / scaler.get_scale() for name, one in model.named_parameters()}
            scaler.step(optimizer)
            scaler.update()
            seen |= {(step, "parameter", name): one.detach().clone() for name, one in model.named_parameters()}
    for hook in hooks:
        hook.remove()
    rows = rows_of(path)
    assert rows.keys() == seen.keys()
    for key, tensor in seen.items():
        wanted = [
            float(one) for one in (tensor.detach().min(), tensor.detach().max(), tensor.detach().double().abs().mean())
        ]
        assert [rows[key][name] for name in ("min", "max", "abs_mean", "nan", "inf")] == pytest.approx(
            [*wanted, 0, 0], 1e-5
        ), key


def assert_sentinel_is_found(path, device):
    """A batch is made on the host, and one of its values marks a missing one."""
    model = mlp(device)

    def data():
        for step, (x, y) in enumerate(batches(14)):
            if step == 8:
                x[5, 4] = -9999.0  # sentinel
            yield x.to(device), y.to(device)

    with dispatchdbg.trace(path) as recording:
        fit(model, torch.optim.SGD(model.parameters(), 0.05), data())
    (finding,) = recording.report.findings
    start = finding.related[0]
    assert (finding.kind, start.role, finding.evidence["start"]["step"]) == ("non-finite", "start", 8)
    assert finding.step > 8
    assert dispatchdbg.load(path).info.source(start.file, start.line).endswith("# sentinel")
    assert "-9999 in row 5" in start.message
    assert "learning rate" not in str(recording.report)
    assert "into a parameter (0.weight)" in str(recording.report)
