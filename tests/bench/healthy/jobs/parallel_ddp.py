# ranks: 2
"""DDP as it is configured in practice: small buckets, comm hooks, accumulation, clipping, a scaler and an EMA."""

import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

device = os.environ["DEV"]
dist.init_process_group("gloo")
rank = dist.get_rank()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(2))
        self.heads = nn.ModuleList(nn.Sequential(nn.Dropout(0.1), nn.Linear(32, 10)) for _ in range(2))

    def forward(self, images, tasks):
        features = self.stem(images).flatten(1)
        return sum(self.heads[task](features) for task in tasks)


SET_UPS = {
    "buckets": ({"bucket_cap_mb": 0.001, "gradient_as_bucket_view": True}, None),
    "unused": ({"find_unused_parameters": True, "broadcast_buffers": False}, None),
    "fp16 hook": ({}, (None, default_hooks.fp16_compress_hook)),
    "mean hook": ({}, (None, default_hooks.allreduce_hook)),
}
if device == "cpu":  # with CUDA tensors, its callbacks wait for gloo on gloo's own threads
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    SET_UPS["PowerSGD"] = ({}, (state, powerSGD_hook.powerSGD_hook))

for name, (options, hook) in SET_UPS.items():
    torch.manual_seed(rank)
    model = DistributedDataParallel(Classifier().to(device, memory_format=torch.channels_last), **options)
    if hook:
        model.register_comm_hook(*hook)
    average = torch.optim.swa_utils.AveragedModel(model.module) if rank == 0 else None
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(device, init_scale=8)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 2)
    for batch in range(8):
        images, labels = torch.randn(4, 3, 8, 8).to(device), torch.randint(10, (4,)).to(device)
        with contextlib.nullcontext() if batch % 2 else model.no_sync():
            loss = F.cross_entropy(model(images, [rank] if name == "unused" else [0, 1]), labels)
            scaler.scale(loss).backward()
        if batch % 2:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
            if average:
                average.update_parameters(model.module)
    logging = dist.all_reduce(total := loss.detach().clone(), async_op=True)
    with torch.no_grad():
        model.module.eval()(images, [0])
    logging.wait()
    dist.all_gather_object(accuracies := [None, None], {"rank": rank})
    if rank == 0:
        print(name, f"{total.item():.3g}", accuracies)
dist.destroy_process_group()
