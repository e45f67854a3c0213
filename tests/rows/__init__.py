"""The rows that a set of programs records, without what differs from run to run. Any recorder must give the same."""

import dataclasses
import json
import zlib
from pathlib import Path

import dispatchdbg
from dispatchdbg.torch_compat import GUARDS_SEE_MODES
from tests import support

EXPECTED = Path(__file__).with_name("cpu.txt")


def rows_of(path, *, digests):
    """Storages and streams are numbered in the order in which they appear. Digests depend on the machine.

    Under a dispatch mode, torch adds a `detach` for each result that autograd saves, and hides the one that makes a
    Parameter. So those rows are left out, and not counted.
    """
    events = [event for event in dispatchdbg.load(path).events() if event.op != "aten.detach.default"]
    numbers, indices = {}, {event.index: at for at, event in enumerate(events)}

    def number(kind, value):
        return numbers.setdefault((kind, value), len(numbers)) if value else value

    def tensor(ref):
        # A probe digests a whole storage, with any part that nothing wrote.
        digest = (ref.digest and ref.digest.hash) if digests and event.kind != "probe" else ref.digest is not None
        fields = {name: value for name, value in dataclasses.asdict(ref).items() if name != "part" or value}
        return fields | {"address": 0, "storage": number("storage", ref.storage), "digest": digest}

    for event in events:
        yield dataclasses.asdict(event) | {
            "index": indices[event.index],
            "forward": indices.get(event.forward),
            "inputs": list(map(tensor, event.inputs)),
            "outputs": list(map(tensor, event.outputs)),
            "file": Path(event.file or "").name,
            "stack": [(frame.function, frame.line) for frame in event.stack if frame.file.endswith("programs.py")],
            "stream": number("stream", event.stream),
            "thread": (event.thread or "").rstrip("0123456789"),
            "args": {name: "stream" if name == "s" else value for name, value in event.arguments.items()},
            "flags": event.settings | {"threads": 0},
            "detail": {
                name: indices[value] if name in ("within", "begin") else value
                for name, value in event.details.items()
                if digests or name != "result"
            },
            "divergence": event.divergence is not None,
        }


def assert_same_through_both(device):
    """With their digests and results. Torch 2.9 compiles a function again under a mode, so its graph is stored."""
    unlike = ("higher_order ", *["compiled "] * GUARDS_SEE_MODES)

    def recorded(recorder):
        done = support.python("-m", "tests.rows", "--device", device, "--recorder", recorder, cwd=support.ROOT)
        assert done.returncode == 0, done.stderr
        return [line for line in done.stdout.splitlines() if not line.startswith(unlike)]

    natively, in_python = recorded("native"), recorded("python")
    assert len(natively) > 400
    for one, other in zip(natively, in_python, strict=True):
        assert one == other


def brief(program, row):
    checksum = zlib.crc32(json.dumps(row, sort_keys=True).encode())
    return f"{program} {row['index']} {row['op'] or row['kind']} {checksum:08x}"
