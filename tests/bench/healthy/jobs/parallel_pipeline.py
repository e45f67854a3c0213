# ranks: 2
# devices: cpu
"""Two pipeline stages, which one seed makes equal at first, under GPipe and 1F1B."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn import functional as F

dist.init_process_group("gloo")
rank = dist.get_rank()

for kind in (ScheduleGPipe, Schedule1F1B):
    torch.manual_seed(0)
    part = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU())
    schedule = kind(PipelineStage(part, rank, 2, torch.device("cpu")), n_microbatches=4, loss_fn=F.mse_loss)
    optimizer, losses = torch.optim.Adam(part.parameters()), []
    for _ in range(3):
        if rank == 0:
            schedule.step(torch.randn(8, 8))
        else:
            schedule.step(target=torch.randn(8, 8), losses=losses)
        optimizer.step()
        optimizer.zero_grad()
    last = losses[-1].detach() if losses else torch.zeros(())
    dist.broadcast(last, 1)
    if rank == 0:
        print(kind.__name__, f"{last.item():.3g}")
dist.destroy_process_group()
