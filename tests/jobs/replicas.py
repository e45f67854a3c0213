"""Data-parallel loops whose replicas part, or seem to. The faulty line of each function ends in its name."""

import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

device = os.environ.get("DEV", "cpu")


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.BatchNorm1d(16), nn.Linear(16, 4)).to(device)


def loss_of(model):
    return (model(batch := torch.randn(8, 8, device=device)) - batch[:, :4]).square().mean()


def broadcast(model):
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    return model


def average(tensors, group=None):
    for tensor in tensors:
        dist.all_reduce(tensor, group=group)
        tensor /= dist.get_world_size(group)


def bypassed(_, faulty):
    model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for _ in range(3):
        loss_of(model.module if faulty else model).backward()
        optimizer.step()  # bypassed
        optimizer.zero_grad(set_to_none=False)


def accumulated(_, faulty):
    model = DistributedDataParallel(network(), find_unused_parameters=True, broadcast_buffers=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in range(5 if faulty else 4):  # an epoch's last group of batches is short
        with contextlib.nullcontext() if batch % 2 else model.no_sync():
            loss_of(model).backward()
        if batch % 2 or batch == 4:
            optimizer.step()  # accumulated
            optimizer.zero_grad()


def skipped(rank, faulty, at=1):
    model = DistributedDataParallel(network())
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3):
        optimizer.zero_grad()
        loss_of(model).backward()
        if step != at or (faulty and rank != 1):
            optimizer.step()  # skipped


def skipped_last(rank, faulty):
    skipped(rank, faulty, at=2)


def scaled(rank, faulty):
    """One rank's gradient overflows. The scaler looks for that before the reduction, or after it."""
    model = broadcast(network())
    optimizer, scaler = torch.optim.Adam(model.parameters(), fused=True), torch.amp.GradScaler(device)
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(loss_of(model) * (1e38 if (rank, step) == (1, 1) else 1)).backward()
        if faulty:
            scaler.unscale_(optimizer)
        average([one.grad.nan_to_num_(0, 0, 0) if faulty else one.grad for one in model.parameters()])
        scaler.step(optimizer)  # scaled
        scaler.update()


def scheduled(rank, faulty):
    model = DistributedDataParallel(network())
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(3):
        loss_of(model).backward()
        optimizer.step()  # scheduled
        optimizer.zero_grad()
        if rank == 0 or not faulty:
            scheduler.step()


def fused(rank, faulty):
    """A fused step writes the gradients too, and here they are the bucket that the next step sends."""
    model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for step in range(4):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()  # fused
        if step == 1 and (rank == 1 or not faulty):
            optimizer.param_groups[0]["lr"] /= 10


def decayed(rank, faulty):
    """The gradients that are sent hold a multiple of the parameters."""
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        (loss_of(model) + sum((one * one).sum() for one in model.parameters()) / 100).backward()
        if not (faulty and rank == step == 1):
            optimizer.step()  # decayed


def renormalized(_, faulty):
    """The forward shortens the rows that each rank's own batch looks up."""
    model = DistributedDataParallel(nn.Embedding(50, 4, max_norm=1.0 if faulty else None, device=device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        batch = torch.randint(50, (5,), device=device)
        model(batch).sum().backward()  # renormalized
        optimizer.step()


def beside_the_wrapper(rank, faulty, head=nn.Linear):
    torch.manual_seed(0)
    body, head = network(), head(4, 4, device=device)
    torch.manual_seed(rank)
    model = nn.Sequential(DistributedDataParallel(body) if faulty else body, head)
    model = model if faulty else DistributedDataParallel(model)
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), 2)


def ones_beside_the_wrapper(rank, faulty):
    beside_the_wrapper(rank, faulty, nn.LayerNorm)


def clipped(rank, faulty):
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        loss_of(model).backward()
        if rank == 0 or not faulty:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # clipped
        optimizer.step()
        optimizer.zero_grad()


def clipped_by_own_norm(_, faulty):
    model = broadcast(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        loss_of(model).backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        before = nn.utils.get_total_norm(gradients)
        average(gradients)
        norm = before if faulty else nn.utils.get_total_norm(gradients)
        nn.utils.clip_grads_with_norm_(model.parameters(), 0.01, norm)  # clipped_by_own_norm
        optimizer.step()
        optimizer.zero_grad()


def seeded(rank, faulty):
    """No broadcast, no optimizer, and a loop that leaves a parameter out."""
    torch.manual_seed(0)
    model = network()
    torch.manual_seed(rank)
    for _ in range(2):
        model.zero_grad()
        (loss := loss_of(model)).backward()
        dist.all_gather_object([None] * dist.get_world_size(), loss.item())
        average([parameter.grad for parameter in model.parameters()][: -1 if faulty else None])
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad  # seeded


def subgroup(rank, faulty):
    model = broadcast(network())
    groups = [dist.new_group([0]), dist.new_group(list(range(1, dist.get_world_size())))]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        loss_of(model).backward()
        average([parameter.grad for parameter in model.parameters()], groups[rank > 0] if faulty else None)
        optimizer.step()  # subgroup
        optimizer.zero_grad()


def loaded(rank, faulty):
    checkpoint = {name: torch.full_like(tensor, 0.5) for name, tensor in network().named_parameters()}
    model = DistributedDataParallel(network())
    if rank == 0 or not faulty:
        model.module.load_state_dict(checkpoint, strict=False)  # loaded
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), 2)


def sparse(_, faulty):
    model = DistributedDataParallel(nn.Embedding(50, 4, sparse=True, device=device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (model.module if faulty else model)(torch.randint(50, (5,), device=device)).square().sum().backward()
        optimizer.step()  # sparse


def sparse_skipped(rank, faulty):
    model = DistributedDataParallel(nn.Embedding(50, 4, sparse=True, device=device))
    optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        model(torch.randint(50, (5,), device=device)).square().sum().backward()
        if not (faulty and rank == step == 1):
            optimizer.step()  # sparse_skipped


def sparse_scheduled(rank, faulty):
    model = DistributedDataParallel(nn.Embedding(50, 4, sparse=True, device=device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randint(50, (5,), device=device)).square().sum().backward()
        optimizer.step()  # sparse_scheduled
        if rank == 0 or not faulty:
            scheduler.step()


def sparse_by_hand(rank, faulty):
    """Two tables of one shape, whose gradients the loop reduces."""
    tables = broadcast(nn.ModuleList(nn.Embedding(50, 4, sparse=True, device=device) for _ in range(2)))
    optimizer = torch.optim.Adagrad(tables.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        users, items = torch.randint(50, (2, 5), device=device)
        (tables[0](users) * tables[1](items)).sum().backward()
        average([parameter.grad for parameter in tables.parameters()])
        if not (faulty and rank == step == 1):
            optimizer.step()  # sparse_by_hand


def average_in_two_halves(tensors, into_list=False):
    """An all_reduce, as a reduce_scatter and then an all_gather."""
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    shard = flat.new_empty(len(flat) // dist.get_world_size())
    dist.reduce_scatter_tensor(shard, flat)
    shard /= dist.get_world_size()
    if into_list:
        dist.all_gather(list(flat.chunk(dist.get_world_size())), shard)
    else:
        dist.all_gather_into_tensor(flat, shard)
    for tensor, piece in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(piece.view_as(tensor))


def halves_left_out(_, faulty):
    model = broadcast(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model).backward()
        average_in_two_halves([parameter.grad for parameter in model.parameters()][: -1 if faulty else None])
        optimizer.step()  # halves_left_out


def halves_skipped(rank, faulty):
    model = broadcast(network())
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(3):
        optimizer.zero_grad()
        loss_of(model).backward()
        average_in_two_halves([parameter.grad for parameter in model.parameters()], into_list=True)
        if not (faulty and rank == step == 1):
            optimizer.step()  # halves_skipped


def halves_scheduled(rank, faulty):
    torch.manual_seed(0)
    model = network()
    torch.manual_seed(rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model).backward()
        average_in_two_halves([parameter.grad for parameter in model.parameters()])
        optimizer.step()  # halves_scheduled
        if rank == 0 or not faulty:
            scheduler.step()


def train(model, optimizer, steps, after=lambda step: None):
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
        after(step)


def local_sgd(*_):
    model, averager = broadcast(network()), PeriodicModelAverager(period=3)
    train(
        model, torch.optim.SGD(model.parameters(), lr=0.1), 6, lambda _: averager.average_parameters(model.parameters())
    )


def outer_steps(*_):
    """Local SGD that reduces the change, and not the parameter."""
    model = broadcast(network())
    anchors = [parameter.detach().clone() for parameter in model.parameters()]

    @torch.no_grad()
    def outer(step):
        for anchor, parameter in zip(anchors, model.parameters(), strict=True) if step == 1 else ():
            average([change := parameter - anchor])
            parameter.copy_(anchor.add_(change, alpha=0.7))

    train(model, torch.optim.Adam(model.parameters()), 4, outer)


def zero_redundancy(*_):
    model = DistributedDataParallel(network())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam), 2)


def joined(rank, _):
    model = DistributedDataParallel(network())
    with model.join():
        train(model, torch.optim.SGD(model.parameters(), lr=0.1), 1 + rank)


def shards_from_one_seed(rank, _):
    """Tensor parallelism by hand. Each rank's rows begin as the others' do."""
    torch.manual_seed(0)
    model = nn.Linear(8, 16).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        partial = model(torch.randn(8, 8, device=device)) * (rank + 1)
        dist.all_reduce(total := partial.detach().clone())
        partial.backward(total)
        optimizer.step()


def slices_of_one_broadcast(rank, _):
    dist.broadcast(whole := torch.randn(dist.get_world_size(), 4, 8, device=device), 0)
    model = nn.Linear(8, 4, bias=False, device=device)
    model.weight.data = whole[rank]
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), 2)


def pipeline_stages(rank, _):
    """The last stage finds its shapes on unwritten memory, which deterministic mode fills with NaN."""
    torch.use_deterministic_algorithms(True)
    stage = pipelining.PipelineStage(nn.LayerNorm(4, device=device), rank, dist.get_world_size(), torch.device(device))
    batch = torch.randn(2, 4, device=device)
    pipelining.ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss).step(*[batch] * stage.is_first, target=batch)
    torch.use_deterministic_algorithms(False)


def best_loaded_by_one(rank, _):
    model = DistributedDataParallel(network())
    first = {name: tensor + 1 for name, tensor in model.module.state_dict().items()}
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), 2)
    if rank == 0:
        model.module.load_state_dict(first)


def sharded_update(rank, _):
    """ZeRO by hand: the same two collectives, with the update of each rank's shard between them."""
    model, size = broadcast(network()), dist.get_world_size()
    shard = nn.Parameter(nn.utils.parameters_to_vector(model.parameters()).detach().chunk(size)[rank].clone())
    optimizer = torch.optim.SGD([shard], lr=0.1 * (1 + rank))
    for step in range(3):
        model.zero_grad()
        loss_of(model).backward()
        flat, shard.grad = torch.cat([one.grad.flatten() for one in model.parameters()]), torch.empty_like(shard)
        dist.reduce_scatter_tensor(shard.grad, flat)
        optimizer.step()
        dist.all_gather_into_tensor(flat, shard.detach())
        for one, piece in zip(model.parameters(), flat.split([p.numel() for p in model.parameters()]), strict=True):
            if step < 2 or rank == 0:  # only the rank that saves the model needs the last weights
                one.data.copy_(piece.view_as(one))


def local_sgd_in_halves(*_):
    model = broadcast(network())

    def after(step):
        if step % 2:
            average_in_two_halves([parameter.data for parameter in model.parameters()])

    train(model, torch.optim.SGD(model.parameters(), lr=0.1), 5, after)


def pieces_of_one_gather(rank, _):
    """Shards from one seed. Each takes its own piece of the gathered gradient."""
    torch.manual_seed(0)
    model, size = nn.Linear(8, 4, bias=False, device=device), dist.get_world_size()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        dist.reduce_scatter_tensor(shard := torch.empty(4, 8, device=device), torch.randn(4 * size, 8, device=device))
        dist.all_gather(pieces := [torch.empty_like(shard) for _ in range(size)], shard)
        model.weight.grad = pieces[rank]
        optimizer.step()


def sparse_table_for_each_rank(rank, _):
    """Model-parallel embeddings from one seed, beside a replicated table of the same shape."""
    torch.manual_seed(0)
    shared, own = (nn.Embedding(50, 4, sparse=True, device=device) for _ in range(2))
    torch.manual_seed(rank)
    tables = nn.ModuleList([DistributedDataParallel(shared), own])
    optimizer = torch.optim.SGD(tables.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        batch = torch.randint(50, (5,), device=device)
        (tables[0](batch) * tables[1](batch)).sum().backward()
        optimizer.step()
