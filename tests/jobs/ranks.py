"""Runs some functions of a module on each of several ranks, and records each function on its own.

    python -m tests.jobs.ranks MODULE FOLDER RANKS NAME ...

A name that ends in `-faulty` runs the same function with its fault. Ranks are expensive to start.
"""

import importlib
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # or each rank imports it, for its optimizer
import torch.distributed as dist

import dispatchdbg
from dispatchdbg.record import attachment  # noqa: F401

DEVICE = os.environ.get("DEV", "cpu")


def main(rank, module, folder, size, names):
    if DEVICE == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if torch.cuda.device_count() < size:  # NCCL takes one rank per GPU and host, so each is a host, on loopback
            os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_NET="Socket")
    backend = os.environ.get("BACKEND", "gloo")
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=240), world_size=size, rank=rank)
    for name in names:
        work = getattr(importlib.import_module(module), name.removesuffix("-faulty"))
        Path(folder, name).mkdir(exist_ok=True)
        torch.manual_seed(rank)
        with dispatchdbg.trace(Path(folder, name, "rank{rank}.arrow")):
            work(rank, name.endswith("-faulty"))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":  # forking saves importing torch for each rank
    module, folder, size, *names = sys.argv[1:]
    importlib.import_module(module)
    how = "fork" if DEVICE == "cpu" else "spawn"
    torch.multiprocessing.start_processes(main, (module, folder, int(size), names), int(size), start_method=how)
