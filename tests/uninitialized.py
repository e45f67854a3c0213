"""Programs that use memory from `empty`: faulty ones, each with its first reader, and healthy ones."""

import copy
import io

import torch
from torch import nn
from torch.nn import functional as F

FAULTY, HEALTHY = {}, {}


def faulty(origin, reader):
    return lambda work: FAULTY.setdefault(work.__name__, (work, origin, reader))


def healthy(work):
    return HEALTHY.setdefault(work.__name__, work)


def rows(count, device):
    buffer = torch.empty(4, 3, device=device)
    for row in range(count):
        buffer[row] = row
    return buffer


def columns(starts, device):
    buffer = torch.empty(4, 6, device=device)
    for start in starts:
        buffer[:, start::3] = 1
    return buffer


def scattered(indices, device):
    buffer = torch.empty(4, device=device)
    buffer[torch.tensor(indices, device=device)] = 2.0
    return buffer


def alignments(device):
    scores, targets = torch.randn(6, 2, 5, device=device).log_softmax(2), torch.ones(2, 2, device=device).long()
    return torch._ctc_loss(scores, targets, [6, 3], [2, 1])[1]


def go_on(device):
    torch.ones(2, device=device).sum().item()


@faulty("empty", "sum")
def last_row_missed(device):
    rows(3, device).clone().half().sum().item()


@faulty("empty", "mean")
def column_missed(device):
    columns((0, 1), device).mean().item()


@faulty("empty", "sum")
def index_missed(device):
    scattered([0, 1, 3], device).sum().item()


@faulty("empty", "index_add_")
def accumulated_into(device):
    torch.empty(3, device=device).index_add_(0, torch.arange(3, device=device), torch.ones(3, device=device))


@faulty("empty", "index_put_")
def accumulated_by_index(device):
    torch.empty(3, device=device).index_put_((torch.arange(3, device=device),), torch.ones(3, device=device), True)


@faulty("empty", "mul_")
def cleared_by_multiplying(device):
    torch.empty(5, device=device).mul_(0).sum().item()


@faulty("empty", "_local_scalar_dense")
def read_as_a_number(device):
    rows(3, device)[3, 1].item()


@faulty("empty", "lt")
def only_compared(device):
    (rows(2, device) < 0).any().item()


@faulty("empty", "nonzero")
def decides_a_shape(device):
    torch.empty(6, dtype=torch.bool, device=device).nonzero()
    go_on(device)


@faulty("empty", "add")
def integer_counter(device):
    (torch.empty((), dtype=torch.int32, device=device) + 1).item()


@faulty("empty", "sum")
def legacy_constructor(device):
    torch.Tensor(2, 3).to(device).sum().item()


@faulty("empty", "add")
def under_a_default_device(device):
    with torch.device(device):
        (torch.ops.aten.empty.memory_format([3], device=torch.ones(1).device).add(0, alpha=1).sum().item())


@faulty("empty_like", "addmm")
def bias_never_initialized(device):
    layer = nn.Linear(3, 3, device="meta").to_empty(device=device)
    nn.init.eye_(layer.weight)
    layer(torch.ones(2, 3, device=device)).sum().item()


@faulty("resize_", "sum")
def grown(device):
    torch.ones(3, device=device).resize_(64).sum().item()


@faulty("resize_", "sum")
def grown_twice(device):
    torch.empty(0, device=device).resize_(4).fill_(1).resize_(8).resize_(16)[:8].sum().item()


@faulty("empty_like", "mul")
def reaches_only_a_gradient(device):
    weight = torch.ones(4, device=device, requires_grad=True)
    weight.backward(torch.empty_like(weight) * 2)
    weight.sum().backward()
    go_on(device)


@faulty("new_empty", "addmm")
def the_ignored_one_is_not_blamed(device):
    ignored, ones = torch.empty(3, 3, device=device), torch.ones(3, 3, device=device)
    torch.addmm(ignored, ones.new_empty(3, 3), ones, beta=0).sum().item()


@faulty("empty", "exp")
def overflows_into_a_loss(device):
    buffer = torch.empty(4, device=device)
    weight = torch.ones(4, device=device, requires_grad=True)
    ((buffer.exp() + 1000).exp() * weight).sum().backward()


@healthy
def filled_piece_by_piece(device):
    for buffer in (rows(4, device), columns((0, 1, 2), device), scattered([3, 1, 0, 2], device)):
        buffer.sum().item()
    mask = torch.rand(9, device=device) < 0.5
    torch.empty(9, device=device).masked_fill_(mask, 1).masked_scatter_(
        ~mask, torch.ones(9, device=device)
    ).sum().item()
    order = torch.randperm(9, device=device)
    torch.empty_like(order).scatter_(0, order, torch.arange(9, device=device)).sum().item()


@healthy
def only_the_written_part_is_used(device):
    rows(2, device)[:2].sum().item()
    columns((1,), device)[:, 1::3].sum().item()
    scattered([1, 2], device)[torch.tensor([2, 1], device=device)].sum().item()
    torch.ones(3, device=device).resize_(64)[:3].sum().item()
    torch.ones(8, device=device).resize_(2).resize_(8).sum().item()
    rows(3, device).cpu()[:3].sum().item()


@healthy
def padding_is_computed_on_and_dropped(device):
    hidden = F.layer_norm(F.linear(rows(3, device), torch.randn(5, 3, device=device)), (5,))
    torch.where(torch.arange(4, device=device)[:, None] < 3, hidden, 0).sum().item()
    return (rows(3, device) * 2)[:3]


@healthy
def ignored_by_the_op(device):
    ones = torch.ones(2, 3, 3, device=device)
    torch.baddbmm(torch.empty(2, 3, 3, device=device), ones, ones, beta=0).sum().item()
    F.rrelu(ones.clone().requires_grad_(), training=True).sum().backward()
    torch.empty(3, 3, device=device).triu_(3).sum().item()


@healthy
def copied_about_and_then_loaded(device):
    model = copy.deepcopy(nn.utils.skip_init(nn.Linear, 3, 3)).to(device, torch.bfloat16)
    model.load_state_dict(nn.Linear(3, 3).state_dict())
    model(torch.ones(3, device=device, dtype=torch.bfloat16)).sum().item()
    return torch.empty(3, device=device).clone()


@healthy
def loaded_from_a_file(device):
    for modern in (True, False):
        file = io.BytesIO()
        torch.save(torch.ones(50, device=device), file, _use_new_zipfile_serialization=modern)
        for location in (None, "cpu"):
            torch.load(io.BytesIO(file.getvalue()), map_location=location).sum().item()


@healthy
def written_through_numpy(device):
    buffer = torch.empty(6)
    buffer[:3] = 1
    buffer.clone()
    buffer.numpy()[3:] = 2
    buffer.to(device).sum().item()


@healthy
def written_around_the_dispatcher(device):
    buffer = torch.empty(6, device=device)
    torch.from_dlpack(torch.utils.dlpack.to_dlpack(buffer)).fill_(1)
    (buffer + torch.empty(6).apply_(lambda _: 1.0).to(device)).sum().item()


@torch.library.custom_op("unwritten::fill", mutates_args=["out"])
def fill(out: torch.Tensor) -> None:
    out.fill_(3)


@torch.library.custom_op("unwritten::fill_undeclared", mutates_args=[])
def fill_undeclared(out: torch.Tensor) -> torch.Tensor:
    return out.data.fill_(3).sum()


@healthy
def written_by_custom_ops(device):
    for write in (fill, fill_undeclared):
        buffer = torch.empty(6, device=device)
        write(buffer)
        buffer.sum().item()


@healthy
def written_part_of_a_scratch_output(device):
    alignments(device)[0, :, :3].exp().sum().item()
