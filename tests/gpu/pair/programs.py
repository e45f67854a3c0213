"""Programs on two GPUs, run by name. Each prints its results. With HEALTHY set, none has a fault."""

import os
import sys

import torch
import torch.nn.functional as F
from torch import nn

from dispatchdbg.record.hooks.front_end import FrontEnd

HEALTHY = bool(os.environ.get("HEALTHY"))
FIRST, SECOND = torch.device("cuda:0"), torch.device("cuda:1")
HALF_A_MINUTE = 60_000_000_000  # in cycles


def split(fault=None):
    """Half of a model on each GPU. The second is used first, which leaves its context current in torch's place."""
    head = nn.Linear(16, 5).to(SECOND)
    body = nn.Sequential(nn.Embedding(10, 16), nn.Linear(16, 16), nn.Dropout()).to(FIRST)
    parameters = [*body.parameters(), *head.parameters()]
    optimizer = torch.optim.Adam(parameters)
    for step in range(3):
        faulty = fault if step == 1 and not HEALTHY else None
        tokens, labels = torch.randint(0, 10, (32,)), torch.randint(0, 5, (32,))
        tokens[3], labels[7] = 10 if faulty == "token" else 9, 5 if faulty == "label" else 4
        labels = labels.to(SECOND)
        hidden = body(tokens.to(FIRST))  # token
        hidden = (hidden.abs() + (-1 if faulty == "nan" else 1)).sqrt()  # nan
        hidden = hidden.t().to(SECOND, non_blocking=True).t()
        with torch.cuda.device(SECOND):
            noise = torch.rand(32, 16, device="cuda")
        loss = F.cross_entropy(head((hidden + noise).tanh()), labels)  # label
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        print(loss.item())


def only_the_second():
    side = torch.cuda.Stream(SECOND)
    x = torch.ones(4, device=SECOND, requires_grad=True)
    (x * 2).sum().backward()
    side.wait_stream(torch.cuda.current_stream(SECOND))
    print(x.grad.tolist(), "the first has a context:", torch._C._cuda_hasPrimaryContext(0))


def wrong_kernel():
    x = torch.rand(8, 8)
    first = x.to(FIRST).cumsum(0)
    second = first.to(SECOND).cumsum(0)  # wrong-kernel
    print(second.to(FIRST).sum().item())


def _cumsum_that_is_wrong_on_the_second(keys, x, dim, **options):
    result = _real_cumsum.call_boxed(keys, x, dim, **options)
    return result * 1.5 if x.device == SECOND and not HEALTHY else result


def fault_before_a_copy(launch):
    """The first GPU has reached the copy, and waits for the second, when that one dies."""
    table, target = torch.ones(4, device=SECOND), torch.ones(1, device=FIRST)
    for last in (False, True):  # loading a kernel would wait
        faulty = launch if last and not HEALTHY else None
        index, other = (torch.full((1,), 4 * (faulty == name), device=SECOND) for name in ("op", "unseen"))
        with torch.cuda.device(SECOND):
            torch.cuda._sleep(400_000_000)
        picked = table.gather(0, index)  # gather
        with torch.utils._python_dispatch._disable_current_modes():
            table.gather(0, other)
        print(target.copy_(picked).neg().item())  # copy-after-fault


def stuck(launch):
    import torch._dynamo  # or a custom op's first call does, and on a busy machine that outlasts the timeout

    @torch.library.custom_op("demo::slow", mutates_args=())
    def slow(x: torch.Tensor, cycles: int) -> torch.Tensor:
        with torch.cuda.device(x.device):
            torch.cuda._sleep(cycles)
        return x.clone()

    x = torch.ones(1, device=SECOND)
    for cycles in (1, 1 if HEALTHY else HALF_A_MINUTE):
        y = slow(x, cycles if launch == "op" else 1)  # slow
        with torch.cuda.device(SECOND):
            torch.cuda._sleep(cycles if launch == "unseen" else 1)
        print(y.to(FIRST).neg().item())  # copy-after-hang


def race(kind):
    x, y, staging = torch.ones(64, device=FIRST), torch.ones(64, device=SECOND), torch.empty(64).pin_memory()
    first, second = torch.cuda.current_stream(FIRST), torch.cuda.current_stream(SECOND)
    side = torch.cuda.Stream(SECOND if kind == "target" else FIRST)
    for device in (FIRST, SECOND):
        torch.cuda.synchronize(device)
    if kind == "staging":
        staging.copy_(x, non_blocking=True)  # staging-first
        if HEALTHY:
            second.wait_stream(first)
        y.copy_(staging, non_blocking=True)  # staging-then
    elif kind == "source":
        with torch.cuda.stream(side):
            x.mul_(2)  # source-first
        if HEALTHY:
            first.wait_stream(side)
        y.copy_(x)  # source-then
    elif kind == "target":
        y.copy_(x)  # target-first
        if HEALTHY:
            side.wait_stream(first)  # the copy runs on that one
        with torch.cuda.stream(side):
            y.mul_(2)  # target-then
    else:  # the wait that a copy makes passes from one GPU to the other
        with torch.cuda.stream(side):
            x.mul_(2)  # relayed-first
            if HEALTHY:
                y.copy_(x)
        torch.ones(1, device=FIRST).copy_(y[:1])
        x.add_(1)  # relayed-then
    for device in (FIRST, SECOND):
        torch.cuda.synchronize(device)
    print(x.sum().item(), y.sum().item())


def graph():
    """Captured on the second GPU, and replayed while the first is current."""
    x, total, index = torch.ones(4, device=SECOND), torch.zeros(4, device=SECOND), torch.arange(4, device=SECOND)
    other, side = torch.ones(4, device=FIRST), torch.cuda.Stream(SECOND)
    total += x.gather(0, index)
    with torch.cuda.device(SECOND), torch.cuda.graph(captured := torch.cuda.CUDAGraph(), stream=side):
        total += x.gather(0, index)  # graph
        with torch.cuda.device(FIRST):
            total += x
    for step in range(3):
        index[0] = 4 if step == 2 and not HEALTHY else 0
        captured.replay()
        print((total.to(FIRST) + other).sum().item())


class Replica(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm, self.outer = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)
        self.register_buffer("floor", torch.full((8,), -torch.inf))

    def forward(self, x, scale):
        hidden = self.norm(self.inner(x)).maximum(self.floor)  # inner
        hidden = (hidden.abs() * scale).sqrt()  # root
        return self.outer(hidden)  # outer


def data_parallel():
    """The NaN is made in backward, by the second replica alone."""
    model = nn.DataParallel(Replica().to(FIRST), [0, 1])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        scale = torch.ones(8, 1)
        scale[7] = 0 if step == 1 and not HEALTHY else 1
        predicted = model(torch.randn(8, 8), scale.to(FIRST))  # replicas
        loss = predicted.sin().cos().exp().mean()  # loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item())


def transformer():
    """Under DataParallel and autocast, with tied weights and a mask."""
    import transformers

    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)  # or its losses differ from run to run, traced or not
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    model = nn.DataParallel(transformers.GPT2LMHeadModel(config).to(FIRST), [0, 1])
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        tokens = torch.randint(0, 50, (4, 8))
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss.mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item())


def nccl_by_hand():
    parts = [torch.full((4,), 2.0, device=FIRST), torch.full((4,), 3.0, device=SECOND)]
    torch.cuda.nccl.all_reduce(parts)
    parts[0].add_(parts[1].to(FIRST))
    torch.cuda.comm.broadcast(parts[0], out=parts[1:])
    parts[1].mul_(2)
    torch.cuda.nccl.broadcast(parts, root=1)
    streams = [torch.cuda.Stream(part.device) for part in parts]
    for stream, part in zip(streams, parts, strict=True):
        stream.wait_stream(torch.cuda.current_stream(part.device))
        with torch.cuda.stream(stream):
            part.add_(1)
    torch.cuda.nccl.all_reduce(parts, streams=streams)
    for stream in streams:
        stream.synchronize()
    print([part.sum().item() for part in parts])


def exchange_after_a_fault():
    """The first GPU has reached the broadcast, which the second never will."""
    parts = [torch.ones(4, device=FIRST), torch.ones(4, device=SECOND)]
    for index in (0, 0 if HEALTHY else 4):
        parts[1].gather(0, torch.full((1,), index, device=SECOND))  # before-exchange
        torch.cuda.nccl.broadcast(parts)
    print(parts[1].sum().item())


def stranded():
    """Two contexts on one GPU die together, so the death of the second alone is pretended."""
    x = torch.ones(4, device=SECOND).to(FIRST).neg()
    torch.cuda.synchronize(FIRST)
    torch.cuda._sleep(HALF_A_MINUTE)
    x.neg()
    recorder = FrontEnd.current.recorder
    recorder._devices.backends[SECOND].context.fault = "pretended"


def compiled():
    pick = torch.compile(lambda table, index: table[index].sin() + 1)  # compiled
    table = torch.ones(8, device=FIRST).to(SECOND)
    for step in range(2):
        index = torch.full((4,), 8 if step == 1 and not HEALTHY else 7, device=SECOND)
        picked = pick(table, index)
        print(picked.to(FIRST).sum().item())


if sys.argv[1:2] == ["wrong_kernel"] or __name__ != "__main__":  # bisect imports this file for the kernel
    _real_cumsum, _library = torch.library.get_kernel("aten::cumsum", "CUDA"), torch.library.Library("aten", "IMPL")
    _library.impl("cumsum", _cumsum_that_is_wrong_on_the_second, "CUDA", with_keyset=True)
if __name__ == "__main__":
    import torch.cuda.comm

    torch.manual_seed(0)
    globals()[sys.argv[1]](*sys.argv[2:])
