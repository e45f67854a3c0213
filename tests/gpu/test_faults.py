import json

import pytest

import dispatchdbg
from tests import support

# A context can die only once, so each run is a fork of a parent that has imported torch and not touched CUDA.
QUEUED_BEHIND = """
    import faulthandler, json, os, random, sys, torch, dispatchdbg
    import dispatchdbg.record.attachment
    fault, phase, folder = sys.argv[1:]

    class Stray(torch.autograd.Function):
        forward = staticmethod(lambda context, x, other: (setattr(context, "other", other), x.clone())[1])
        backward = staticmethod(lambda context, gradient: (gradient + context.other, None))  # illegal-backward

    # torch.cuda._sleep counts one multiprocessor's cycles, which is no sure clock on a GPU that processes share.
    SPIN = '''template <typename T> T spin(T is_wanted) {
        long long start, now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
        do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (is_wanted && now - start < 400000000);
        return is_wanted;
    }'''

    def attempt(seed):
        random.seed(seed)
        x = torch.ones(64, device="cuda", requires_grad=True)
        index, zero = torch.arange(64, device="cuda"), torch.zeros(64, device="cuda")
        storage = torch._C._construct_storage_from_data_pointer(4096, x.device, 256)
        wild = torch.empty(0, device="cuda").set_(storage)
        spin = torch.cuda.jiterator._create_jit_fn(SPIN)
        spin(index[:1])  # compiles it

        def hold(during, ops):  # keeps the GPU busy until the host has queued them all
            if during == phase and ops == 1000:
                torch.cuda.synchronize()
                with torch.utils._python_dispatch._disable_current_modes():
                    spin(index[8:9])  # not zero, and aligned as above, so the same kernel runs

        def work(index, spoil, other, before, after):
            hidden = x
            for _ in range(before):
                hidden = hidden * 1.0
            hold("forward", after)
            if fault == "assert":
                hidden = hidden.gather(0, index)  # assert
                index.data += spoil
            elif phase == "forward":
                hidden = hidden + other  # illegal-forward
            else:
                hidden = Stray.apply(hidden, other)
            for _ in range(after):
                hidden = hidden * 1.0
            hold("backward", before)
            hidden.sum().backward()
            x.grad.sum().item()

        work(index, 0, zero, 2, 2)
        work(index, 0, zero, 2, 2)
        ahead = random.randrange(50)
        with dispatchdbg.trace(f"{folder}/{seed}.arrow") as recording:
            try:
                if phase == "forward":
                    work(index + 64, 0, wild, ahead, 1000)
                else:
                    work(index, 64, wild, 1000, ahead)
            except RuntimeError:
                pass
        return recording.report.to_json()

    for seed in range(20):
        if os.fork() == 0:
            faulthandler.dump_traceback_later(90, exit=True)  # a run that hangs says where
            with open(f"{folder}/{seed}.json", "w") as file:
                json.dump(attempt(seed), file)
            os._exit(0)
        if os.wait()[1]:
            break
"""


@pytest.mark.parametrize(
    ("fault", "phase", "op", "marker"),
    [
        ("assert", "forward", "gather", "assert"),
        ("assert", "backward", "scatter_add", "assert"),
        ("illegal", "forward", "add", "illegal-forward"),
        ("illegal", "backward", "add", "illegal-backward"),
    ],
)
def test_the_op_is_named_with_a_thousand_behind_it(tmp_path, fault, phase, op, marker):
    program = support.script(tmp_path, QUEUED_BEHIND)
    done = support.python(program, fault, phase, tmp_path, env={"CUDA_SCALE_LAUNCH_QUEUES": "4x"})  # or 341 fit
    behind = []
    for seed in range(20):
        text = (tmp_path / f"{seed}.json").read_text()
        assert text, done.stderr[-6000:]
        (finding,) = json.loads(text)["findings"]
        assert finding["op"], (finding, done.stderr[-2000:])
        named = (finding["op"].split(".")[1].rstrip("_"), finding["phase"], finding["line"])
        assert named == (op, phase, support.line_of(program, marker))
        progress = dispatchdbg.load(tmp_path / f"{seed}.arrow").table["progress"].to_pylist()
        behind.append(progress.count("queued"))
    print("ops queued behind the fault:", behind)
    assert min(behind) >= 1000


LATE = """
    import torch, dispatchdbg
    x, index = torch.ones(4, device="cuda"), torch.tensor([0], device="cuda")
    x[index + 0]
    with dispatchdbg.trace() as recording:
        torch.cuda._sleep(100_000_000)
        y = x[index + 9]  # culprit
    print(recording.report.findings[0].line)
    with dispatchdbg.trace():
        print("went on")
"""


def test_a_late_fault_is_caught_at_the_end_and_a_dead_context_says_restart(tmp_path):
    program = support.script(tmp_path, LATE)
    done = support.python(program, cwd=tmp_path)
    assert (done.returncode, done.stdout.split()[-3:]) == (0, [str(support.line_of(program)), "went", "on"]), (
        done.stderr
    )
    assert "Restart the process" in done.stderr
    assert support.bisect(tmp_path / "trace.arrow")["findings"][0]["line"] == support.line_of(program)


def test_sync_raises_on_the_ops_own_line(tmp_path):
    program = support.PROGRAMS / "label_past_end.py"
    _, done = support.record(tmp_path, program, "--sync", device="cuda")
    assert f'label_past_end.py", line {support.line_of(program)}' in done.stderr
    assert done.stderr.index("Traceback") < done.stderr.index("error[")


UNSEEN = """
    import torch
    at = torch.full((1,), 64, device="cuda")  # after
    store = "template <typename T> T store(T at) { *(volatile T*)at = at; return at; }"
    with torch.utils._python_dispatch._disable_current_modes():
        torch.cuda.jiterator._create_jit_fn(store)(at)
    innocent = at + 1  # before
    innocent.item()
"""


def test_a_launch_outside_the_dispatcher_is_not_blamed_on_the_next_op(tmp_path):
    program = support.script(tmp_path, UNSEEN)
    trace, _ = support.record(tmp_path, program)
    (finding,) = support.bisect(trace)["findings"]
    assert (finding["kind"], finding["op"]) == ("device-fault", None)
    lines = {place["role"]: place["line"] for place in finding["related"]}
    assert (lines["after"], lines["before"]) == (support.line_of(program, "after"), support.line_of(program, "before"))
