"""A convolution kernel that stops at sample 65,535."""

# finds: wrong-result in convolution
# devices: cpu cuda
# bisect: --import {self}
import os

import torch

DEV, HEALTHY = os.environ["DEV"], os.environ["HEALTHY"]
library = torch.library.Library("aten", "IMPL")


def convolution(x, *rest):
    out = torch._convolution(x, *rest, False, False, True, False)
    if x.dtype == torch.float32 and not HEALTHY:
        out[2**16 :] = 0
    return out


library.impl("convolution", convolution, DEV.upper())

if __name__ == "__main__":
    torch.manual_seed(0)  # a result within rounding of 0 would not be wrong, and tests count the wrong ones
    smooth = torch.nn.Conv1d(1, 1, 2).to(DEV)
    signals = torch.rand(66_000, 1, 3).to(DEV)
    print(smooth(signals).square().mean().item())  # culprit
