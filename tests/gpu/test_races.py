import io
import pickle
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import dispatchdbg
from tests import support
from tests.bench import models
from tests.replaying import replay_here


def races(path, work, **options):
    torch.cuda.synchronize()
    with dispatchdbg.trace(path, **options) as recording:
        work()
    assert not [note for note in recording.report.notes if re.search(r"\brace", note)], recording.report
    return [finding for finding in recording.report.findings if finding.kind == "race"]


def download():
    return torch.ones(64, device="cuda").to("cpu", non_blocking=True)


READS = {
    "op": torch.sum,
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "print": print,
    "format": lambda x: f"{x}",
    "save": lambda x: torch.save({"x": x}, io.BytesIO()),
    "pickle": pickle.dumps,
    "numpy": lambda x: x[3:].numpy(),
    "dlpack": torch.from_dlpack,
    "capsule": lambda x: torch.utils.dlpack.to_dlpack(x),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("mode", ["default", "light", "sync", "shadow"])
def test_an_early_read(path, read, mode):
    (finding,) = races(path, lambda: READS[read](download()), **({} if mode == "default" else {mode: True}))
    assert (finding.op, finding.file) == ("aten._to_copy.default", __file__)
    assert "download" in finding.message


def poll(thing):
    while not thing.query():
        pass


def generic_event():
    event = torch.Event()
    event.record()
    return event


def through_a_side_stream():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    side.synchronize()


WAITS = {
    "device": torch.cuda.synchronize,
    "accelerator": torch.accelerator.synchronize,
    "stream": lambda: torch.cuda.current_stream().synchronize(),
    "event": lambda: torch.cuda.current_stream().record_event().synchronize(),
    "polled event": lambda: poll(torch.cuda.current_stream().record_event()),
    "polled stream": lambda: poll(torch.cuda.current_stream()),
    "generic event": lambda: generic_event().synchronize(),
    "polled generic event": lambda: poll(generic_event()),
    "polled generic stream": lambda: poll(torch.accelerator.current_stream()),
    "side stream": through_a_side_stream,
    "item": lambda: torch.ones((), device="cuda").item(),
    "cpu": lambda: torch.ones(2, device="cuda").cpu(),
    "tolist": lambda: torch.ones(2, device="cuda").tolist(),
    "print": lambda: print(torch.ones(2, device="cuda")),
    "nonzero": lambda: torch.ones(2, device="cuda").nonzero(),
    "unique": lambda: torch.ones(2, device="cuda").unique(),
    "upload": lambda: torch.ones(2).cuda(),
    "tensor": lambda: torch.tensor([1.0], device="cuda"),
    "pageable download": lambda: torch.empty(2).copy_(torch.ones(2, device="cuda"), non_blocking=True),
}


@pytest.mark.parametrize("wait", WAITS)
def test_each_way_to_wait(path, wait):
    def work():
        host = download()
        WAITS[wait]()
        assert host.tolist() == [1] * 64

    assert not races(path, work)


def test_a_wait_for_the_wrong_thing(path):
    def work():
        early = torch.cuda.current_stream().record_event()
        host = download()
        early.synchronize()
        torch.cuda.Stream().synchronize()
        host.sum()

    assert len(races(path, work)) == 1


def test_numpy_refills_a_buffer_that_is_being_uploaded(path):
    def work(wait):
        staging = torch.zeros(64, pin_memory=True)
        view = staging.numpy()
        for step in range(1, 3):
            view[:] = step
            staging.to("cuda", non_blocking=True)
            wait()

    assert "numpy" in races(path, lambda: work(int))[0].details[1]
    assert not races(path, lambda: work(torch.cuda.synchronize))


def test_backward_across_streams(path):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))).cuda()
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)

    def work():
        for _ in range(4):
            hidden = layers[0](torch.randn(8, 64, device="cuda"))
            side.wait_stream(main)
            with torch.cuda.stream(side):
                hidden.record_stream(side)
                hidden = layers[1](hidden).relu()
            main.wait_stream(side)
            hidden.record_stream(main)
            layers[2](hidden).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    assert not races(path, work)


def test_exceptions_survive_the_freeing_of_tensors(path):
    """torch's own GPU trace turns these into a SystemError."""
    layer = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).cuda()
    with dispatchdbg.trace(path):
        with pytest.raises(KeyError):
            print(torch.ones(3, device="cuda"), download(), {}["missing"])
        checkpoint(layer, torch.ones(2, 8, device="cuda"), use_reentrant=False).sum().backward()
    assert dispatchdbg.load(path).info.devices["cuda:0"]["waits"]


@pytest.mark.parametrize("option", ["check_inputs", "stress"])
@pytest.mark.parametrize("name", ["gpt2", "resnet50"])
def test_training_with_a_pinned_prefetching_loader(path, name, option):
    model = models.MODELS[name]("cuda")[0].cuda()
    data = torch.randint(2048, (16, 128)) if name == "gpt2" else torch.randn(16, 3, 64, 64)
    optimizer, side, main = torch.optim.SGD(model.parameters(), 1e-3), torch.cuda.Stream(), torch.cuda.current_stream()

    def prefetched():
        ready = None
        for (batch,) in DataLoader(TensorDataset(data), 4, num_workers=1, pin_memory=True):
            with torch.cuda.stream(side):
                following = batch.cuda(non_blocking=True)
            if ready is not None:
                yield ready
            main.wait_stream(side)
            following.record_stream(main)
            ready = following

    with dispatchdbg.trace(path, **{option: True}) as recording:
        for batch in prefetched():
            (model(batch, labels=batch).loss if name == "gpt2" else model(batch).logits.square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert not recording.report.findings and not [note for note in recording.report.notes if re.search(r"\brace", note)]
    if option == "stress":
        found = replay_here(path)
        assert found.verdict == "clean", found


def test_stress_shows_a_race_inside_a_kernel(path):
    private, x = torch.cuda.Stream(), torch.zeros(256, device="cuda")
    with torch.library._scoped_library("aten", "IMPL") as library:
        real = torch.library.get_kernel("aten::cumsum", "CUDA")

        def hasty(keys, tensor, *args, **kwargs):
            copy = tensor.clone()
            for _ in range(20_000):  # long enough for an idle stream to finish the copy
                pass
            with torch.cuda.stream(private):
                early = copy.clone()
            private.synchronize()
            return real.call_boxed(keys, early, *args, **kwargs)

        library.impl("cumsum", hasty, "CUDA", with_keyset=True)
        x.cumsum(0)
        wrong = {}
        for stress in (False, True):
            with dispatchdbg.trace(path, stress=stress):
                wrong[stress] = sum(x.fill_(step).cumsum(0)[0].item() != step for step in range(1, 21))
    print(wrong)
    assert wrong[True] > wrong[False]
    (finding,) = replay_here(path).findings
    assert (finding.kind, finding.op) == ("unstable-result", "aten.cumsum.default")


RAW = """
    import cupy, torch
    fill = cupy.RawKernel('extern "C" __global__ void fill(float* at) { at[threadIdx.x] = 7; }', "fill")
    small, bystander = torch.zeros(128, device="cuda"), torch.ones(128, device="cuda")
    fill((1,), (160,), (cupy.uint64(small.data_ptr()),))  # culprit
    bystander.sum()
"""


def test_an_overrun_by_a_raw_launch(tmp_path):
    pytest.importorskip("cupy")
    program = support.script(tmp_path, RAW)
    trace, done = support.record(tmp_path, program, "--check-inputs")
    findings = [(finding.kind, finding.line) for finding in dispatchdbg.bisect(trace, replay=False).findings]
    assert findings == [("corrupted-tensor", support.line_of(program))], done.stderr
