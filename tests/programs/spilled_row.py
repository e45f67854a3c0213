"""A kernel that copies one element too many into a large buffer. The recorded digest covers only the indexed rows."""

# finds: wrong-result in index_copy_
# devices: cpu cuda
# bisect: --import {self}
import os

import torch

DEV, HEALTHY = os.environ["DEV"], os.environ["HEALTHY"]
library = torch.library.Library("aten", "IMPL")
real = torch.library.get_kernel("aten::index_copy_", DEV.upper())


def copy_rows(keys, buffer, dim, index, rows):
    real.call_boxed(keys, buffer, dim, index, rows)
    if not HEALTHY and buffer.dtype == torch.float32 and buffer.shape[1] > 700:
        buffer[int(index[-1]) + 1, 700] = rows[-1, 700]
    return buffer


library.impl("index_copy_", copy_rows, DEV.upper(), with_keyset=True)
if __name__ == "__main__":
    buffer = torch.zeros(65_536, 1024, device=DEV)
    buffer.index_copy_(0, torch.arange(100, 132, device=DEV), torch.rand(32, 1024, device=DEV) + 1)  # culprit
    print(buffer[100:132].mean().item())
