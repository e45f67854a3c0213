"""Recorded on the CPU with --shadow in each format version. The shadow's results are in a trace's description."""

import torch


@torch.library.custom_op("demo::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


print(double(torch.ones(3)).sum())
