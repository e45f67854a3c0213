"""Traces that someone made up, with checksums that hold."""

import json
import os
import random
import shutil
import tracemalloc

import pyarrow as pa
import pytest
import torch

import dispatchdbg
from dispatchdbg.analysis.diff import Differ
from dispatchdbg.export.writing import export
from dispatchdbg.ops import arguments
from dispatchdbg.ops.operator import operator_of
from dispatchdbg.replay.runtime.allowlist import may_run
from dispatchdbg.store import container, limits, rows, schema
from dispatchdbg.store.paths import TracePaths
from tests import crafting, support
from tests.bench import fuzz
from tests.replaying import replay_here


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Three events: a stored value, exp of it, and a sum. Its stub and journal are kept as they were while it ran."""
    path, x = tmp_path_factory.mktemp("original") / "trace.arrow", torch.ones(2, 3)
    with dispatchdbg.trace(path):
        x.exp().sum()
        shutil.copytree(TracePaths(path).journal, path.with_name("journal"))
        shutil.copy(path, path.with_name("stub"))
    return path


def refusal(path):
    with pytest.raises(dispatchdbg.TraceError) as caught:
        list(dispatchdbg.load(path).events())
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_seeded_mutations():
    done = support.python("-m", "tests.bench.fuzz", 50, 0, cwd=support.ROOT)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert outcomes["refused"] > 10 and outcomes["replayed"] > 10, outcomes


def test_the_argument_decoder_gives_a_value_or_declines():
    tensors = [torch.zeros(1, 1, dtype=torch.int64), torch.ones(1)]
    values = [1, "a", [2.5, -torch.inf], 1j, torch.half, torch.device("cpu"), torch.ones(1).to_sparse(), tensors[1]]
    text, decoded = json.dumps([arguments.encode(value, lambda t: int(t.is_floating_point())) for value in values]), 0
    for seed in range(3000):
        fuzz.mutate(encoded := json.loads(text), random.Random(seed), {})
        try:
            result = arguments.decode(encoded, lambda at: tensors[at % 2], lambda _: torch.device("cpu"))
        except arguments.Undecodable:
            continue
        decoded += 1
        assert len(result) == len(encoded) and not any(isinstance(item, dict) for item in result)
    assert 300 < decoded < 2700


@pytest.mark.parametrize(
    ("where", "value", "cause"),
    [
        ((1, "index"), 0, "out of order"),
        ((1, "kind"), None, "no kind"),
        ((1, "op"), None, "lacks its name"),
        ((1, "role"), "boss", "unknown role"),
        ((1, "step"), -1, "negative step"),
        ((1, "forward"), 2, "follows it"),
        ((1, "args"), "{", "not JSON"),
        ((1, "args"), '{"self": {"tensor": 1}}', "not among its inputs"),
        ((1, "args"), '{"self": {"tensor": -1}}', "other than its position"),
        ((1, "args"), '{"a": ' + "[" * 40 + "]" * 40 + "}", "nested more than 32"),
        ((1, "flags"), "[" * 100_000, "nested more than 32"),
        ((1, "detail"), '{"a": [' + "0," * 2_000_000 + "0]}", "limit is 2,000,000"),
        ((0, "detail"), '{"source": "outside", "start": 0, "stop": 99}', "outside its storage"),
        ((1, "detail"), '{"other_streams": {"cuda:1": "0"}}', "not numbers"),
        ((1, "detail"), json.dumps({"other_streams": dict.fromkeys(range(300), 0)}), "limit is 256"),
        ((1, "detail"), '{"waits_for": ["cuda:1", "cuda:1"]}', "more devices than it runs on"),
        ((1, "detail"), '{"waits_for": [1]}', "other than devices"),
        ((0, "detail"), None, "which bytes"),
        ((1, "stack"), [{"file": "", "line": 0, "function": "", "library": True}] * 2000, "frames in a stack"),
        ((1, "inputs", 0), None, "no inputs"),
        ((1, "inputs", 0, "itemsize"), 8, "itemsize"),
        ((1, "inputs", 0, "stride"), [1], "differ in length"),
        ((1, "inputs", 0, "stride"), [-3, 1], "negative stride"),
        ((1, "inputs", 0, "shape"), [1] * 2000, "limit is 1,024"),
        ((1, "outputs", 0, "nbytes"), 2**60, "too large"),
        ((1, "outputs", 0, "digest", "nan"), -1, "negative count"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_malformed_row_is_named(original, path, where, value, cause):
    info, events = crafting.contents(original)
    owner = events
    for key in where[:-1]:
        owner = owner[key]
    owner[where[-1]] = value
    assert cause in refusal(crafting.write(path, info, events))


@pytest.mark.parametrize(
    "change", [{"rows": "3"}, {"state": "?"}, {"sources": {"a": []}}, {"shadow": 1}, {"notes": [1]}]
)
def test_a_malformed_description_is_refused(original, path, change):
    info, events = crafting.contents(original)
    assert "description of the run is malformed" in refusal(crafting.write(path, info | change, events))


def test_every_dtype_has_the_itemsize_that_the_reader_expects():
    assert {name: rows._itemsize(name) for name in arguments.DTYPES} == {
        name: dtype.itemsize for name, dtype in arguments.DTYPES.items()
    }


def test_oversized_files_are_refused_before_anything_is_decoded(original, tmp_path, monkeypatch):
    files = crafting.oversized(original, tmp_path)
    monkeypatch.setattr(container.CheckedFile, "decode", None)
    tracemalloc.start()
    try:
        for cause, path in files.items():
            assert cause in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


def test_the_writer_keeps_its_batches_within_the_limit(original, path, monkeypatch):
    info, events = crafting.contents(original)
    events = [events[-1] | {"index": index, "detail": json.dumps({"a": "x" * 9000})} for index in range(60)]
    monkeypatch.setattr(limits, "BATCH_BYTES", 100_000)
    assert "too large" in refusal(crafting.write(path, info | {"rows": 60}, events))
    monkeypatch.setattr(container, "_WRITTEN_BYTES", 50_000)
    assert dispatchdbg.load(crafting.write(path, info | {"rows": 60}, events)).table.to_pylist() == events


def test_very_large_tensors_are_within_the_limits(path):
    with dispatchdbg.trace(path, light=True):
        torch.empty(2**32 + 8, dtype=torch.uint8)[2**32 :].fill_(1).expand(2**40, 8)
        torch.empty([1] * 100, device="meta")
    outputs = [ref for event in dispatchdbg.load(path).events() for ref in event.outputs]
    assert max(ref.numel for ref in outputs) == 2**43 and max(ref.offset for ref in outputs) == 2**32


def test_values_are_mapped_and_not_copied(original):
    values = dispatchdbg.load(original).values()
    (piece,), whole = values.pieces(0, 24), values._file._buffer
    assert bytes(piece) == torch.ones(6).numpy().tobytes()
    assert whole.address < pa.py_buffer(piece).address < whole.address + whole.size


def test_compressed_values_are_refused(original, path):
    run = dispatchdbg.load(shutil.copy(original, path)).info.run
    batch = pa.record_batch([[0], [0], [bytes(24)]], schema.VALUES)
    container.write_file(TracePaths(path).values, "values", schema.VALUES, {"run": run}, [batch], "zstd")
    with pytest.raises(dispatchdbg.TraceError, match="compressed"):
        dispatchdbg.load(path).values().pieces(0, 24)


def test_replay_declines_ops_that_reach_outside(original, path, capfd):
    target = path.with_name("made")
    calls = {
        "aten.from_file.default": {"filename": str(target), "shared": True, "size": 4},
        "aten._print.default": {"s": "\x1b[2J"},
        "aten._cufft_set_plan_cache_max_size.default": {"device_index": 0, "max_size": 1},
        "aten._reshape_alias.default": {"self": {"tensor": 0}, "size": [2, 3], "stride": [2**40, 1]},
        "aten.ones.default": {"size": [2, 3], "device": "xla"},
        "debugprims.load_tensor.default": {"name": str(target), "size": [1], "stride": [1]},
        "os.system.default": {},
    }
    for op, given in calls.items():
        info, events = crafting.contents(original)
        events[1] |= {"op": op, "args": json.dumps(given)}
        found = replay_here(crafting.write(path, info, events, original))
        assert (found.coverage.checked, found.inconclusive_reasons, found.findings) == (0, [], []), op
    assert not target.exists() and capfd.readouterr() == ("", "")


def test_imported_ops_that_take_a_path_are_declined():
    allowed = {
        "write_file(str name, Tensor data) -> ()": False,
        "decode(str video_path) -> Tensor": False,
        "sox_io_save_audio(str _0, Tensor _1) -> ()": False,
        "pool(Tensor x, str mode) -> Tensor": True,
        "load_balance(Tensor x) -> Tensor": True,
    }
    with torch.library._scoped_library("outside", "DEF") as library:
        ops = [operator_of(getattr(torch.ops.outside, library.define(text)).default) for text in allowed]
        assert list(map(may_run, ops)) == list(allowed.values())


def test_text_stays_text_and_source_lines_come_from_the_trace_alone(original, path):
    secret = path.with_name("secret.txt")
    secret.write_text("hunter2\n" * 99)
    info, events = crafting.contents(original)
    hostile = "\x1b]0;x\x07\x9b2J\r\n\u202e<b>"
    frame = {"file": str(secret), "line": 1, "function": hostile, "library": False}
    events[1] |= {"file": str(secret), "line": 1, "stack": [frame, frame | {"file": hostile}], "module": hostile}
    events[1] |= {"status": "raised", "detail": json.dumps({"error": hostile}), "thread": hostile}
    info |= {"failure": {"error": hostile, "index": 1, "stack": []}, "notes": [hostile]}
    crafting.write(path, info | {"sources": {hostile: {"1": hostile}}}, events)
    for words in (["show"], ["show", "--op", 1], ["show", "--op", "*"], ["bisect", "--no-replay"]):
        _, out, err = support.in_process(words[0], path, *words[1:])
        assert "\\x1b]0;x" in out and "hunter2" not in out and not fuzz.CONTROL.search(out + err)
    assert "<b>" not in dispatchdbg.bisect(path, replay=False)._repr_html_()


@pytest.mark.parametrize("name", ["", "alive", "closing", "000000", "000000/values", "facts"])
def test_a_journal_cannot_choose_a_file(original, path, name):
    shutil.copy(original.with_name("stub"), path)
    journal = shutil.copytree(original.with_name("journal"), TracePaths(path).journal)
    elsewhere = path.with_name("elsewhere")
    if name not in ("alive", "closing"):
        (journal / name).rename(elsewhere)
    else:
        (journal / name).unlink(missing_ok=True)
    (journal / name).symlink_to(elsewhere)
    before = sorted(path.parent.rglob("*"))
    assert "link" in refusal(path)
    with pytest.raises(dispatchdbg.TraceError, match="link"):
        dispatchdbg.trace(path).start()
    assert sorted(path.parent.rglob("*")) == before


def test_finishing_a_journal_does_not_write_through_a_link(original, path):
    shutil.copy(original.with_name("stub"), path)
    shutil.copytree(original.with_name("journal"), TracePaths(path).journal)
    (TracePaths(path).journal / "heartbeat").unlink()  # its recording is over
    (precious := path.with_name("precious")).write_text("kept")
    for name in ("trace.values.arrow", f".trace.arrow.{os.getpid()}.partial"):
        path.with_name(name).symlink_to(precious)
    assert len(dispatchdbg.load(path)) == 3 and precious.read_text() == "kept"


def test_a_pipe_does_not_hang_the_reader(path):
    os.mkfifo(path)
    assert "not a regular file" in refusal(path)


def test_a_word_cannot_stand_for_gigabytes(original, path):
    info, events = crafting.contents(original)
    events[1]["stack"] = [{"file": "x" * 300_000, "line": 1, "function": "f", "library": False}] * 1000
    assert "bytes of text in one batch" in refusal(crafting.write(path, info, events))


def test_dictionaries_stand_only_before_the_first_batch(original, path):
    data = original.read_bytes()
    start, stop = crafting.messages(data)[1]
    path.write_bytes(data[:stop] + data[start:stop] + data[stop:])
    assert "a dictionary follows the first batch" in refusal(path)


def test_a_diff_that_trips_on_its_rows_says_so_and_keeps_the_earlier_page(original, tmp_path, monkeypatch):
    (page := tmp_path / "diff.html").write_text(earlier := "<!doctype html><title>dispatchdbg report</title>")
    monkeypatch.setattr(Differ, "compare", lambda _: [][0])
    with pytest.raises(dispatchdbg.TraceError, match=r"trace.arrow or .*trace.arrow holds something .*IndexError"):
        export([original, original], page, None, True, [])
    assert [file.read_text() for file in tmp_path.iterdir()] == [earlier]
