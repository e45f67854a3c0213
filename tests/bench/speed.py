"""What recording costs, beside the other ways to debug: python -m tests.bench.speed [--workloads ...] [--modes ...]

Each round times every mode once, so that they all meet the same machine. CUDA_LAUNCH_BLOCKING and the stream sanitizer
cannot be switched off again, so each has a process of its own, which waits its turn. It needs
transformers, peft and torchvision.
"""

import argparse
import contextlib
import io
import itertools
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import pyarrow.compute as pc
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._debug_mode import DebugMode
from torch.utils._python_dispatch import TorchDispatchMode

import dispatchdbg
from dispatchdbg.record.native import library


def gpt2(batch, length, device="cuda", compiled=False, **sizes):
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device(device):
        model = GPT2LMHeadModel(GPT2Config(**sizes))
        tokens = torch.randint(model.config.vocab_size, (batch, length))
    if compiled:
        model.compile()
    return model, torch.optim.AdamW(model.parameters()), lambda: model(tokens, labels=tokens).loss


def llama(device, **sizes):
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device(device):
        return AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=torch.bfloat16)


def decoding(device="cuda"):
    """Greedy. Each step's prompt is longer than the last step's text, so every token has new shapes."""
    model = llama(device, hidden_size=1024, intermediate_size=2816, num_hidden_layers=8, num_attention_heads=16).eval()
    text, lengths = (
        torch.randint(3, model.config.vocab_size, (1, 2048), device=device),
        itertools.cycle(range(16, 2000, 32)),
    )
    options = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}

    def step():
        prompt = text[:, : next(lengths)]
        # cuDNN's attention plans anew for each length, which takes ten times as long as the token and would hide us.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)

    return model, None, step


def lora(device="cuda", **sizes):
    """The default sizes are those of a Llama with 7B parameters."""
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(llama(device, **sizes), LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    tokens = torch.randint(model.config.vocab_size, (4, 512), device=device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return model, torch.optim.AdamW(trained), lambda: model(tokens, labels=tokens).loss


def resnet50():
    from torchvision.models import resnet50

    with torch.device("cuda"):
        model, images, labels = resnet50(), torch.randn(256, 3, 224, 224), torch.randint(1000, (256,))
    return (
        model,
        torch.optim.SGD(model.parameters(), 0.01, 0.9),
        lambda: nn.functional.cross_entropy(model(images), labels),
    )


def transformer():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)
    batch = torch.randn(4, 32, 64)
    return model, torch.optim.AdamW(model.parameters()), lambda: model(batch).square().mean()


WORKLOADS = {
    "resnet50-256": resnet50,
    "gpt2-16x1024": lambda: gpt2(16, 1024),
    "gpt2-1x128": lambda: gpt2(1, 128),
    "compiled-gpt2-16x1024": lambda: gpt2(16, 1024, compiled=True),
    "llama-decoding": decoding,
    "lora-7b": lora,
    "cpu-transformer": transformer,
}


class Empty(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def hashed():
    with DebugMode(), DebugMode.log_tensor_hashes():
        yield


RECORDED_LONGER = 5  # than the other modes are timed, since the work at exit is part of their time
OURS = {
    "light": {"light": True, "recorder": "native"},
    "default": {"recorder": "native"},
    "spot_check": {"spot_check": True, "recorder": "native"},
    "python": {"recorder": "python"},
    **{name: {name: True} for name in ("sync", "check_inputs", "shadow")},
}
THEIRS = {
    "nothing": contextlib.nullcontext,
    "empty mode": Empty,
    "DebugMode": DebugMode,
    "DebugMode, hashes": hashed,
    "detect_anomaly": lambda: torch.autograd.set_detect_anomaly(True),
}
APART = {"CUDA_LAUNCH_BLOCKING": {"CUDA_LAUNCH_BLOCKING": "1"}, "stream sanitizer": {"TORCH_CUDA_SANITIZER": "1"}}
MODES = ["nothing", "empty mode", *OURS, *list(THEIRS)[2:], *APART]


def make_step(name):
    torch.manual_seed(0)
    model, optimizer, loss = WORKLOADS[name]()
    if optimizer is None:
        return loss
    on_gpu = next(model.train().parameters()).is_cuda

    def step():
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    if name.startswith("compiled"):  # only what is compiled under a recording has a graph to store
        with tempfile.TemporaryDirectory() as folder, dispatchdbg.trace(Path(folder, "trace.arrow")):
            step()
        library.load().uninstall()
    return step


def timed(step, seconds, around=contextlib.nullcontext):
    """Seconds a step, and how many were run."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else int
    wait()
    began, count = time.perf_counter(), 0
    while not count or time.perf_counter() - began < seconds:
        with around():
            step()
        count += 1
    wait()
    return (time.perf_counter() - began) / count, count


def free_memory():
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0


def peak_memory():
    """Allocated, and reserved."""
    return (
        (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()) if torch.cuda.is_initialized() else (0, 0)
    )


def recorded(step, seconds, options):
    """The first step stores the model's state. That and the start are the one-off cost."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        path, free = Path(folder, "trace.arrow"), free_memory()
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()
        timed(step, 0)
        peak = peak_memory()
        began = time.perf_counter()
        recording = dispatchdbg.trace(path, **options).start()
        ends = []
        for limit in (0, seconds):  # one loop, as in a job: another line is a new stack
            each, count = timed(step, limit)
            ends.append(time.perf_counter())
        first = ends[0] - began
        taken, began = free - free_memory(), time.perf_counter()
        recording.stop()
        at_exit = time.perf_counter() - began
        library.load().uninstall()  # a library's idle thread would keep the kernels there, and slow the other modes
        table = dispatchdbg.load(path).columns("kind", "outputs")
        for finding in recording.report.findings:  # the workloads are healthy, so each needs explaining
            print("finding:", finding.message, *finding.details, file=sys.__stderr__)
        for note in recording.report.notes if options.get("shadow") else ():
            print("note:", note, file=sys.__stderr__)
        ops = int((table["kind"].to_numpy() == "op").sum())
        last_step = table.filter(pc.field("kind") == "op")[-(ops // (count + 1)) :]
        digested = [output for row in last_step["outputs"].to_pylist() for output in row if output["digest"]]
        return {
            "step": each + at_exit / max(count, 1),
            "step without the exit": each,
            "one-off s": first - each,
            "exit s": at_exit,
            "bytes an op": path.stat().st_size / ops,
            "ops a step": ops / (count + 1),
            "digests a step": len(digested),
            "GB digested a step": sum(math.prod(one["shape"]) * one["itemsize"] for one in digested) / 1e9,
            "GPU MB": taken / 1e6,
            "more MB allocated": (peak_memory()[0] - peak[0]) / 1e6,
            "more MB reserved": (peak_memory()[1] - peak[1]) / 1e6,
            "ops checked": recording.report.coverage.checked,
            "on slices": recording.report.coverage.sampled,
            "findings": len(recording.report.findings),
        }


def bisected(step):
    with tempfile.TemporaryDirectory() as folder:
        with dispatchdbg.trace(path := Path(folder, "trace.arrow")):
            step()
        torch.cuda.empty_cache()
        began = time.perf_counter()
        report = dispatchdbg.bisect(path)
        seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        return {"seconds": seconds, "GB": peak / 1e6, "verdict": report.verdict, **report.coverage.to_json()}


def serve():
    """Builds a workload, or times a mode, for each line on stdin."""
    answers, sys.stdout, step = sys.stdout, sys.stderr, None
    for line in sys.stdin:
        workload, mode, seconds = json.loads(line)
        try:
            step = make_step(workload) if mode is None else step
            around = THEIRS.get(mode, contextlib.nullcontext)
            for _ in range(3 if mode is None else 1):
                timed(step, 0, around)
            if mode == "bisect":
                result = bisected(step)
            elif mode in OURS:
                result = recorded(step, RECORDED_LONGER * seconds, OURS[mode])
            else:
                result = {"step": timed(step, seconds, around)[0]}
        except Exception as error:
            result = {"error": repr(error)[:300]}
        if torch.cuda.is_initialized():  # the other processes need the room
            torch.cuda.empty_cache()
        print(json.dumps(result), file=answers, flush=True)


def ask(server, *request):
    print(json.dumps(request), file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


def compare(servers, workload, modes, rounds, seconds):
    results = defaultdict(list)
    modes = [mode for mode in modes if not (workload.startswith("cpu") and mode in APART)]
    for name in {mode if mode in APART else "" for mode in modes}:
        ask(servers[name], workload, None, 0)
    for _ in range(rounds):
        for mode in modes:
            results[mode].append(ask(servers.get(mode, servers[""]), workload, mode, seconds))
    base = statistics.median(result["step"] for result in results["nothing"])
    print(f"\n{workload}: {1000 * base:.1f} ms a step")
    for mode, rows in results.items():
        if errors := [row["error"] for row in rows if "error" in row]:
            print(f"  {mode:22} failed: {errors[0]}")
            continue
        ratios = sorted(row["step"] / base for row in rows)
        more = {name: statistics.median(row[name] for row in rows) for name in rows[0] if name != "step"}
        if more:
            more["step without the exit"] /= base
        rest = ", ".join(f"{name} {value:.4g}" for name, value in more.items())
        print(
            f"  {mode:22} {statistics.median(ratios):6.2f} x ({ratios[0]:.2f} to {ratios[-1]:.2f})  {rest}", flush=True
        )


def digest_bandwidth():
    from dispatchdbg.devices.layout import layout_of
    from dispatchdbg.devices.select import open_backend

    backend = open_backend(torch.device("cuda", 0))
    for dtype in (torch.float32, torch.bfloat16):
        whole = torch.randn((1 << 30) // dtype.itemsize, device="cuda", dtype=dtype).view(1 << 14, -1)
        for name, tensor in {
            "contiguous": whole,
            "transposed": whole.T,
            "half of each row": whole[:, : 1 << 13],
        }.items():
            layout = layout_of(0, str(dtype)[6:], dtype.itemsize, tuple(tensor.shape), tensor.stride(), 0)
            plan, addresses = backend.plan([layout]), [tensor.data_ptr()]

            def digests(plan=plan, addresses=addresses):
                for _ in range(20):
                    backend.digest(plan, None, 0, 0, [], addresses)

            ours, theirs = (
                min(timed(work, 0)[0] for _ in range(5)) / 20
                for work in (digests, lambda tensor=tensor: [tensor.sum() for _ in range(20)])
            )
            print(f"digest, {dtype}, {name}: {tensor.nbytes / ours / 1e12:.2f} TB/s, {theirs / ours:.0%} of torch.sum")
    backend.close()
    del whole, tensor
    torch.cuda.empty_cache()


def main():
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    usable = [name for name in WORKLOADS if has_gpu or name.startswith("cpu")]
    parser.add_argument("--workloads", nargs="+", choices=usable, default=usable)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--seconds", type=float, default=1.0, help="for each mode in a round; ours get five times as long"
    )
    options = parser.parse_args()
    modes = list(dict.fromkeys(["nothing", *options.modes]))
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name() if has_gpu else 'no GPU'}, {os.cpu_count()} cores")
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-c", "from tests.bench.speed import serve; serve()"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        servers = {
            name: stack.enter_context(subprocess.Popen(command, env={**os.environ, **variables}, **pipes))
            for name, variables in {"": {}, **APART}.items()
            if not name or (has_gpu and name in modes)
        }
        if has_gpu and options.workloads == usable:
            digest_bandwidth()
        for workload in options.workloads:
            compare(servers, workload, modes, options.rounds, options.seconds)
        if has_gpu and options.workloads == usable:
            ask(servers[""], "gpt2-16x1024", None, 0)
            print("\nbisect of one gpt2-16x1024 step:", ask(servers[""], "gpt2-16x1024", "bisect", 0))


if __name__ == "__main__":
    main()
