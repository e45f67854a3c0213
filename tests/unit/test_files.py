"""The files, and what bad ones do."""

import os
import random
import shutil
import subprocess
import sys

import pyarrow as pa
import pytest
import torch

import dispatchdbg
from dispatchdbg.record.core import budget
from dispatchdbg.store import container, journal
from tests import support


def record(path, count=100):
    weights = torch.ones(4)
    with dispatchdbg.trace(path):
        for _ in range(count):
            weights = weights + 1
    return path


def assert_one_line(done, *words):
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done.stderr
    assert all(word in done.stderr for word in words), done.stderr


def test_pyarrow_pandas_and_polars_open_it_as_it_is(path):
    table = dispatchdbg.load(record(path)).table
    promised = "index kind op device stream non_blocking file line module phase step inputs outputs divergence"
    assert set(promised.split()) <= set(table.column_names)
    assert pa.ipc.open_file(path).read_all().equals(table)
    assert (pytest.importorskip("pandas").read_feather(path)["op"] == "aten.add.Tensor").sum() == 100
    assert pytest.importorskip("polars").read_ipc(path)["outputs"][-1][0]["digest"]["max"] == 101


def test_they_open_a_trace_with_no_rows_yet(path):
    with dispatchdbg.trace(path):
        shutil.copy(path, stub := path.with_name("stub.arrow"))
    assert (
        len(pytest.importorskip("pandas").read_feather(stub)) == len(pytest.importorskip("polars").read_ipc(stub)) == 0
    )


@pytest.mark.parametrize("command", ["show", "bisect"])
def test_files_that_are_not_traces(tmp_path, command):
    (tmp_path / "empty.arrow").touch()
    (tmp_path / "folder").mkdir()
    (tmp_path / "notes.arrow").write_text("not a trace at all")
    with pa.ipc.new_file(tmp_path / "table.arrow", pa.schema([("x", pa.int8())])):
        pass
    record(tmp_path / "trace.arrow")
    causes = {
        "gone.arrow": "does not exist",
        "empty.arrow": "is empty",
        "notes.arrow": "not an Arrow file",
        "table.arrow": "not a dispatchdbg trace",
        "trace.values.arrow": "holds a trace's values",
        "folder": "no trace in it" if command == "bisect" else "Is a directory",
    }
    for name, cause in causes.items():
        assert_one_line(support.cli(command, name, cwd=tmp_path), cause)


def test_a_newer_format_names_both_versions(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT_VERSION", 7)
        record(path)
    assert_one_line(support.cli("bisect", path), "format version 7", "up to 3", "upgrade")


def test_values_from_another_run(path):
    record(path), record(path)
    shutil.copy(path.with_name("trace.prev.values.arrow"), path.with_name("trace.values.arrow"))
    assert_one_line(support.cli("bisect", path), "trace.values.arrow is from another run")


def test_corrupt_values(path):
    values = record(path).with_name("trace.values.arrow")
    values.write_bytes(values.read_bytes().replace(b"\0\0\x80\x3f" * 4, b"\0\0\x80\x3e" * 4))
    assert_one_line(support.cli("bisect", path), "trace.values.arrow is corrupt")


def test_a_changed_word_is_noticed(path):
    whole = record(path).read_bytes()
    assert whole.count(b"float32") == 2  # in the dictionaries of the inputs and of the outputs
    path.write_bytes(whole.replace(b"float32", b"gloat32"))
    assert_one_line(support.cli("show", path), "checksum")


def test_words_that_first_come_in_a_later_segment(path, monkeypatch):
    monkeypatch.setattr(budget, "SEGMENT_BYTES", journal.LOG_BYTES * 0.8)  # a segment for each step
    with dispatchdbg.trace(path, light=True) as recording:
        for dtype in (torch.float32, torch.int16, torch.bfloat16):
            torch.ones(1, dtype=dtype)
            recording.step()
    rows = pytest.importorskip("polars").read_ipc(path).to_dicts()
    assert rows == dispatchdbg.load(path).table.to_pylist() and rows[0]["segment"] < rows[-1]["segment"]
    assert [row["outputs"][0]["dtype"] for row in rows] == ["float32", "int16", "bfloat16"]


def test_no_changed_byte_is_read_silently(path):
    table, whole, chooser = dispatchdbg.load(record(path)).table, path.read_bytes(), random.Random(0)
    refused = 0
    for trial in range(400):
        damaged, copy = bytearray(whole), path.with_name(f"{trial}.arrow")
        damaged[chooser.randrange(len(whole))] ^= 1 << chooser.randrange(8)
        copy.write_bytes(damaged)
        try:
            assert dispatchdbg.load(copy).table.equals(table)  # the footer, which only other readers use
        except dispatchdbg.TraceError:
            refused += 1
    assert refused > 200


def test_a_truncated_trace_gives_all_that_it_holds(path):
    table, whole = dispatchdbg.load(record(path, 600)).table, path.read_bytes()
    held = []
    for size in range(0, len(whole), 211):
        cut = path.with_name(f"{size}.arrow")
        cut.write_bytes(whole[:size])
        try:
            part = dispatchdbg.load(cut).table
        except dispatchdbg.TraceError as error:
            assert not held and ("truncated" in str(error) or "empty" in str(error))
        else:
            assert part.equals(table[: len(part)])
            held.append(len(part))
    assert held == sorted(held) and len(set(held)) > 5 and held[-1] == len(table)
    path.write_bytes(whole[: len(whole) // 2])
    report = support.bisect(path)
    assert report["verdict"] == "inconclusive" and report["coverage"]["checked"] > 0
    assert "truncated" in report["notes"][0]


def test_unwritable_paths(tmp_path):
    program = support.script(tmp_path, "print('ran')")
    for output, cause in {
        ".": "it is a folder",
        "program.py/x": "Not a directory",
    }.items():
        assert_one_line(support.cli("run", "-o", output, program, cwd=tmp_path), "cannot write", cause)


def test_the_folder_is_made(tmp_path):
    assert len(dispatchdbg.load(record(tmp_path / "no" / "such" / "trace.arrow", 1))) == 2


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@pytest.mark.parametrize("suffix", ["arrow", "values.arrow", "prev.arrow", "prev.values.arrow", "journal/alive"])
def test_only_a_trace_is_replaced(path, capsys, suffix):
    theirs = record(path, 1).with_suffix("").with_name(f"trace.{suffix.partition('/')[0]}")
    if suffix == "journal/alive":
        theirs.mkdir()
        theirs /= "alive"
    table, buffer = pa.table({"blob": [path.read_bytes()]}), pa.BufferOutputStream()
    with pa.ipc.new_file(buffer, table.schema) as writer:
        writer.write(table)
    arrow = buffer.getvalue().to_pybytes()
    for data in (b"print('dispatchdbg.format')", arrow, arrow[:-20]):
        theirs.write_bytes(data)
        before = contents(path.parent)
        with pytest.raises(dispatchdbg.TraceError, match=r"is not a .*choose another path"):
            dispatchdbg.trace(path).start()
        for words in (["--", "true"], ["--bisect", __file__]):
            status, _, error = support.in_process("run", "-o", path, *words)
            assert (status, len(error.splitlines())) == (2, 1)
        assert contents(path.parent) == before


def test_a_launcher_looks_at_the_files_of_every_rank(tmp_path):
    (tmp_path / "t.rank12.values.arrow").write_text("mine")
    (tmp_path / "3.py").write_text("mine")
    for output, name in {"t.arrow": "t.rank12.values.arrow", "{rank}.py": "3.py"}.items():
        status, _, error = support.in_process("run", "-o", tmp_path / output, "--", "true")
        assert status == 2 and name in error


def test_a_trace_in_any_state_is_replaceable(path, monkeypatch):
    monkeypatch.setattr(container, "FORMAT_VERSION", 7)
    whole = record(path, 1).read_bytes()
    cut = (whole[:size] for size in (*range(20), *range(20, len(whole), 301)))
    damaged = (whole[:at] + b"\xee" * 8 + whole[at + 8 :] for at in (*range(20), *range(20, len(whole), 101)))
    for data in (whole, *cut, *damaged):
        path.write_bytes(data)
        assert container.is_replaceable(path)


def test_what_the_program_writes_at_the_path_stays(path, capsys):
    with dispatchdbg.trace(path):
        path.write_text("results")
    assert path.read_text() == "results" and "could not finish" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["out.html", "out.zip"])
def test_export_replaces_only_an_export(tmp_path, name):
    words = ("export", support.ROOT / "traces" / "bad_label.arrow", "--no-replay", "-o", output := tmp_path / name)
    assert [support.in_process(*words)[0] for _ in range(2)] == [0, 0]
    output.write_text("<!doctype html>mine")
    assert (support.in_process(*words)[0], output.read_text()) == (2, "<!doctype html>mine")


def test_paths_with_spaces_accents_and_undecodable_bytes(tmp_path):
    folder = tmp_path / os.fsdecode("d\u00e9j\u00e0 vu ".encode() + b"\xff")
    folder.mkdir()
    trace, done = support.record(folder, support.script(folder, "import torch\ntorch.ones(2).exp()"))
    assert done.returncode == 0, done.stderr
    assert support.bisect(trace)["verdict"] == "clean"


LIVE = """
    import sys, torch, dispatchdbg
    torch.ones(3).exp()
    print("ready", dispatchdbg.Recording._current._session._watcher._process.pid, sep="\\n", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def live(tmp_path):
    command = [
        sys.executable,
        "-m",
        "dispatchdbg",
        "run",
        "-o",
        tmp_path / "trace.arrow",
        support.script(tmp_path, LIVE),
    ]
    with subprocess.Popen(
        command, cwd=support.ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.stdout.readline() == b"ready\n"
        yield process


def test_a_live_trace_reads_and_its_path_is_kept_safe(live, path):
    trace = dispatchdbg.load(path)
    assert (trace.info.state, trace.table["op"].to_pylist()) == ("live", ["aten.ones.default", "aten.exp.default"])
    assert support.bisect(path)["coverage"]["checked"] == 2
    with dispatchdbg.trace(path) as second:
        pass
    assert second.path != path and dispatchdbg.load(path).info.run == trace.info.run
    live.communicate()
    assert dispatchdbg.load(path).info.state == "ended"


def test_the_watcher_finishes_the_trace(live, path):
    live.kill()
    assert b"died outside any op" in live.communicate()[1]
    assert len(pa.ipc.open_file(path).read_all()) == 2
    assert not path.with_name("trace.journal").exists()


def test_a_reader_finishes_it_if_the_watcher_died_too(live, path):
    os.kill(int(live.stdout.readline()), 9)
    live.kill()
    live.wait()
    alone = shutil.copy(path, path.with_name("alone.arrow"))
    with pytest.raises(dispatchdbg.TraceError, match=r"alone\.journal, which is missing"):
        dispatchdbg.load(alone)
    trace = dispatchdbg.load(path)
    assert (trace.info.state, len(trace)) == ("died", 2)
    assert not path.with_name("trace.journal").exists()
