"""Small programs that reach each path of the recorder. Their line numbers are in the rows, so add new ones last."""

import contextlib
import functools
import os
import threading

import numpy as np
import torch
import torch.distributed as dist
from torch import nn


def training(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).to(device)
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    for _ in range(2):
        with torch.autocast(device):
            loss = model(torch.randn(6, 4).to(device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    loss.item()


def changing_numbers(device):
    x = torch.ones(3, device=device)
    for factor in (*(1 + step / 7 for step in range(12)), 1, True, -0.0, 0.0, float("nan"), float("inf"), 1.0):
        torch._foreach_mul_([x.mul(factor)], [float(factor)])


def views_and_buffers(device):
    grid = torch.empty(4, 4, device=device)
    grid[:, :2], grid[:, 2:] = 1, 2
    torch.add(grid.T, 1, out=torch.empty(0, device=device)).argmax().item()
    with torch.inference_mode():
        nn.functional.linear(grid, grid).reshape(-1).conj().to(torch.complex64).conj().exp()
    with contextlib.suppress(RuntimeError):
        grid @ grid[1:]


def host_access(device):
    array = np.ones(4, np.float32)
    shared, made = torch.from_numpy(array), torch.zeros(4, device=device)
    for value in (2, 3):
        array[0] = value
        made.add_(shared.to(device)).tolist()
        made.data_ptr()
    repr(made.cpu().numpy())


@torch.library.custom_op("rows::scale", mutates_args=("total",))
def scale(x: torch.Tensor, total: torch.Tensor, factor: float) -> torch.Tensor:
    total += factor
    return x * factor


def unusual_work(device):
    dense = torch.eye(3, device=device)
    (dense.to_sparse() * 2).to_dense()
    torch.nested.nested_tensor([dense[0], dense[1, :2]]).sin()
    torch.ones(2, device="meta").exp()
    scale(dense, torch.zeros((), device=device), 0.5).sum()


def in_a_thread(device):
    worker = threading.Thread(target=lambda: torch.rand(3, device=device).sum(), name="worker")
    worker.start()
    worker.join()


def collectives(device):
    if not dist.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    sent = torch.from_numpy(np.ones(3, np.float32))
    work = dist.all_reduce(sent, async_op=True)
    sent.sum()
    work.wait()
    sent.sum()
    dist.barrier()


@functools.cache
def _compiled(device):
    # On the CPU it is made of library calls, so that there is no C++ to build.
    return torch.compile(torch.mm if device == "cpu" else lambda x, y: (x.add_(1) @ y.detach()).sin() * y)


def compiled(device):
    x, weight = torch.ones(4, 4, device=device), torch.ones(4, 4, device=device, requires_grad=True)
    _compiled(device)(_compiled(device)(x, weight).detach(), weight).sum().backward()


def streams_and_graphs(device):
    side, graph, pinned = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.ones(8).pin_memory()
    x = pinned.to(device, non_blocking=True)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        host = x.exp().to("cpu", non_blocking=True)
        x.record_stream(side)
    side.record_event().synchronize()
    host.tolist()
    with torch.cuda.graph(graph):
        x.mul_(2)
    graph.replay()
    x.sum().item()
    torch.cuda.nccl.all_reduce([x])


def triton_kernel(device):
    from tests.rows.kernel import add_one

    source, target = torch.ones(8, device=device), torch.empty(8, device=device)
    add_one[(1,)](source, target, 8)
    target.sum().item()


def higher_order(device):
    """One event under the mode. With none, torch runs the op's body, and the native front end sees that."""
    start = torch.eye(3, device=device)
    torch.ops.higher_order.while_loop(lambda x: x.sum() < 9, lambda x: (x + 1,), (start,), ())[0].sum()


def changing_shapes(device):
    cache = torch.zeros(2, 0, 4, device=device)
    for length in range(1, 5):
        cache = torch.cat([cache, torch.full((2, 1, 4), length / 3, device=device)], 1)
        (cache[:, length // 2 :: 1 + length % 2].mT * 10.0**-length).softmax(-1).sum(length % 2).max().item()
    many = list(torch.ones(12, 2, device=device).unbind())
    for step in range(12):
        torch._foreach_mul_(many, [1 + 10.0 ** (step - 6)] * 11 + [1e17 * step])


def backward_pass(device):
    weight = torch.ones(3, 3, device=device, requires_grad=True)
    hidden = (torch.ones(2, 3, device=device) @ weight).tanh()
    hidden.register_hook(lambda gradient: gradient * 2)
    torch.utils.checkpoint.checkpoint(lambda x: x.exp().relu(), hidden, use_reentrant=True).sum().backward()


def for_device(device):
    """By name, each program and the options that it is recorded with."""
    plain = [
        training,
        changing_numbers,
        views_and_buffers,
        host_access,
        unusual_work,
        in_a_thread,
        collectives,
        compiled,
        higher_order,
        changing_shapes,
        backward_pass,
    ]
    plain += [streams_and_graphs, triton_kernel] * (device == "cuda")
    return {program.__name__: (program, {}) for program in plain} | {
        "light": (host_access, {"light": True}),
        "shadow": (unusual_work, {"shadow": True}),
        "check_inputs": (views_and_buffers, {"check_inputs": True}),
        "checked_region": (compiled, {"check_inputs": True, "sync": True}),
        "one_step": (training, {"steps": 1, "capture": "1:addmm"}),
    }
