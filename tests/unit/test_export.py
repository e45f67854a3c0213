import json
import shutil
import zipfile

import pyarrow as pa
import pytest
import torch

import dispatchdbg
from dispatchdbg.export import bundle, excerpt, history, page, subject
from dispatchdbg.export.writing import export
from dispatchdbg.model.findings import Finding, Related
from dispatchdbg.report.console import plain
from dispatchdbg.store import container, schema
from tests import browser as browsing
from tests import training
from tests.diffing import Fault
from tests.support import PROGRAMS, ROOT, cli, python

MARKUP = "</script><img src=x onerror=document.title='ran'><!--<script>"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    with browsing.chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened
        assert opened.errors == []


def show(browser, tmp_path, *traces, **how):
    export(list(map(str, traces)), tmp_path / "report.html", None, False, [])
    browser.open(tmp_path / "report.html", **how)
    assert browser.errors == []


def faulty(path):
    x = torch.rand(32, 64)
    with Fault("tanh"), dispatchdbg.trace(path, shadow=True):
        shifted = x + 1
        (shifted.t().t().tanh() * x).sum()
    return path


def test_a_finding_its_map_the_plot_and_the_table(browser, tmp_path, path):
    show(browser, tmp_path, faulty(path))
    assert browser.requests == [(tmp_path / "report.html").as_uri()]
    assert browser.texts("main > :first-child .kind") == ["wrong-result"]
    assert browser.texts(".finding .code code")[0] == "(shifted.t().t().tanh() * x).sum()"
    cells = browser.run("[...document.querySelectorAll('.map rect')].map(cell => cell.classList[0])")
    assert cells == ["right"] * 256 + ["wrong"] * 256
    assert browser.texts(".marker text") == ["op 4 \u00b7 wrong-result"]
    assert len(browser.texts(".dot.over")) == 1
    assert browser.texts(".pane h3") == ["op 4 aten.tanh"]
    browser.follow(".pane li a")  # through two views
    assert browser.texts(".pane h3") == ["op 1 aten.add.Tensor"]
    assert "from outside the trace" in browser.texts(".pane li")[0]
    browser.run(
        "{ const box = document.querySelector('input'); box.value = 'MUL 64'; box.dispatchEvent(new Event('input')) }"
    )
    assert browser.texts(".rows tbody tr:not([hidden]) .name") == ["aten.mul.Tensor"]


def test_light_and_dark(browser, tmp_path):
    red = "Number(/\\d+/.exec(getComputedStyle(document.body).backgroundColor))"
    show(browser, tmp_path, ROOT / "traces/bad_label.arrow", scheme="dark", width=420)
    assert browser.run(red) < 50
    assert browser.run("document.documentElement.scrollWidth") == 420
    browser.run("document.querySelector('.theme').click()")
    assert browser.run(red) > 200


def test_text_from_a_trace_stays_text(browser, tmp_path, path):
    (script := tmp_path / "<b>x.py").write_text(source := f"model(x).log().item()  # {MARKUP}\n")
    model = torch.nn.Sequential()
    model.add_module(MARKUP.replace(".", " ") + "\x1b[31m\u202e", torch.nn.Tanh())
    x = torch.tensor(-1.0)
    with dispatchdbg.trace(path):
        exec(compile(source, script, "exec"), {"model": model, "x": x})
    show(browser, tmp_path, path)
    assert browser.texts(".finding .code code")[0] == source.strip()
    assert browser.texts(".rows td:nth-child(4)")[0].endswith("<script>\\x1b[31m\\u202e")
    assert (browser.texts("img, b"), len(browser.texts("script"))) == ([], 2)
    assert "ran" not in browser.run("document.title").split()


def click(browser, selector, share):
    """On a chart, at a share of its width."""
    browser.run(f"""new Promise(done => {{
        addEventListener('hashchange', () => done());
        const node = document.querySelector({selector!r}), box = node.getBoundingClientRect();
        for (const kind of ['pointermove', 'click'])
            node.dispatchEvent(new MouseEvent(kind, {{clientX: box.left + {share} * box.width}}));
    }})""")


def test_the_history_of_a_run_that_blows_up(browser, tmp_path, path):
    training.assert_sentinel_is_found(path, "cpu")
    show(browser, tmp_path, path)
    assert browser.texts(".curve b") == ["Loss", "Gradients", "Parameters", "Module outputs"]
    assert browser.texts("[data-role=loss] .mark text") == ["first jump", "non-finite"]
    assert browser.texts(".step h3") == ["Step 8"]
    # The first jump must show, though later values are 1e30 times as large.
    heights = browser.run("[...document.querySelector('[data-role=loss] .line').points].map(point => point.y)")
    assert min(heights[:8]) - heights[8] > 25
    assert {"1", "1e1"} & set(browser.texts(".chart text"))
    click(browser, "[data-role=gradient] svg", 0)
    assert browser.texts(".step h3") == ["Step 0"]
    browser.run(
        "{ const box = document.querySelector('.step input'); box.value = '2.bias gradient';"
        "box.dispatchEvent(new Event('input')); document.querySelector('.tensors td').click() }"
    )
    name, _, low, *_, source = browser.texts(".tensors td")
    assert (name, float(low)) == ("2.bias", pytest.approx(training.rows_of(path)[0, "gradient", name]["min"], 0.01))
    assert source.endswith("nn.functional.mse_loss(model(x), y).backward()")
    assert browser.texts("[data-role=gradient] .path") == ["2.bias"]
    browser.follow(".tensors a")
    assert any("(2.bias.grad)" in text for text in browser.texts(".pane li"))
    click(browser, ".chart svg", 1)
    assert "step 13" in browser.texts(".pane .tag")
    assert browser.errors == []


def test_a_loss_that_barely_moves_is_drawn_as_a_slope(browser, tmp_path, path):
    with dispatchdbg.trace(path):
        for step in range(4):
            (torch.ones((), requires_grad=True) * (10.82 - step / 1000)).backward()
    show(browser, tmp_path, path)
    heights = browser.run("[...document.querySelector('[data-role=loss] .line').points].map(point => point.y)")
    assert sorted(set(heights)) == heights


def test_a_long_history_keeps_its_spike(browser, tmp_path, path, monkeypatch):
    monkeypatch.setattr(history, "_MOST_STEPS", 16)
    monkeypatch.setattr(history, "_MOST_CELLS", 120)
    model = training.mlp()
    data = ((x, y + 500 * (step == 37)) for step, (x, y) in enumerate(training.batches(60)))
    with dispatchdbg.trace(path):
        training.fit(model, torch.optim.Adam(model.parameters(), foreach=True), data)
    show(browser, tmp_path, path, width=420)
    assert (browser.texts(".step h3"), browser.texts(".extent")[0].endswith("of 60 steps")) == (["Step 37"], True)
    assert len(browser.texts(".tensors tbody tr")) == 16
    assert browser.run("document.documentElement.scrollWidth") == 420


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo().min])
def test_a_mask_is_no_fault_and_no_magnitude(browser, tmp_path, path, fill):
    for diagonal in (1, 0):  # the latter masks a whole row
        with dispatchdbg.trace(path):
            hidden = torch.ones(4, 4, dtype=torch.bool).triu(diagonal)
            (torch.rand(4, 4).masked_fill(hidden, fill) + 1).softmax(-1).sum().item()
        show(browser, tmp_path, path)
        is_infinite = fill == -torch.inf
        assert len(browser.texts("rect.masked")) == 2 * is_infinite
        assert len(browser.texts("rect.nonfinite")) == 2 * (is_infinite and not diagonal)
        assert "1e39" not in browser.texts(".chart text")


def test_a_diff(browser, tmp_path):
    x = torch.rand(8)
    for name, scale in (("a", 2), ("b", 3)):
        with dispatchdbg.trace(tmp_path / f"{name}.arrow", sync=scale == 3, recorder="python"):
            (x.exp() * scale).sum()
    show(browser, tmp_path, tmp_path / "a.arrow", tmp_path / "b.arrow")
    assert browser.texts(".kind") == ["different-arguments"]
    assert "In B: op 2 aten.mul.Tensor" in browser.texts(".pane h4")
    assert len(browser.texts(".dot")) == 2
    assert browser.texts(".differs > *") == ["options", "default", "sync"]


def test_lanes_with_copies_waits_and_a_race(browser, tmp_path, path):
    """A real trace of two streams, in which two views become a record and its wait."""
    trace = dispatchdbg.load(ROOT / "traces/healthy_training.arrow")
    rows = [row for row in trace.table.to_pylist() if row["kind"] != "sync"]
    upload = next(row for row in rows if row["stream"] and row["direction"])
    reader = next(row for row in rows if row["op"] == "aten.convolution.default")
    views = [row for row in rows if row["role"] == "view" and row["index"] > upload["index"]]
    for row, op, stream in zip(views, ("event.record", "event.wait"), (upload["stream"], 0), strict=False):
        row.update(kind="sync", op=op, role=None, device="cuda:0", stream=stream, detail='{"event": 7}')
        row.update(args=None, inputs=[], outputs=[])
    trace.info.rows = len(rows)
    batch = pa.RecordBatch.from_pylist(rows, schema.EVENTS)
    container.write_file(path, "events", schema.EVENTS, trace.info.to_json(), [batch], None)
    found = subject.of_trace(dispatchdbg.load(path), None, False, [])
    found.report.findings[:] = [
        Finding("race", "", reader["index"], related=[Related("conflict", "", upload["index"])])
    ]
    (tmp_path / "race.html").write_bytes(page.render(found))
    browser.open(tmp_path / "race.html")
    assert browser.texts(".chart text.title")[-3:] == ["cpu", "cuda:0", "cuda:0"]
    assert len(browser.texts("path.upload")) == 2
    assert [len(browser.texts(name)) for name in ("path.record", "path.wait", ".link.ordered")] == [1, 1, 1]
    ends = browser.run("[...document.querySelectorAll('.link.race circle')].map(end => end.cy.baseVal.value)")
    assert ends[0] > ends[1]  # from the side stream up to the default one


def test_a_long_run_keeps_what_bears_on_its_finding(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(excerpt, "_MOST_ROWS", 1000)
    monkeypatch.setattr(page, "_FOR_ROWS", 150_000)
    a, b = tmp_path / "a.arrow", tmp_path / "b.arrow"
    for path, scale in ((a, 1), (b, 2)):
        x = torch.ones(4)
        with dispatchdbg.trace(path):
            for turn in range(2000):
                x.abs()
                if turn == 500:
                    early = x.exp()
            early * scale
    show(browser, tmp_path, a, b)
    assert (tmp_path / "report.html").stat().st_size < 250_000
    assert browser.texts(".switch button") == ["Whole run", "Finding 1"]
    assert "of 2,002 ops" in browser.texts(".count")[0]
    browser.follow(".pane li a")
    assert browser.texts(".pane h3")[0].endswith("aten.exp")


@pytest.mark.parametrize("light", [False, True])
def test_an_empty_trace_and_a_light_one(browser, tmp_path, path, light):
    with dispatchdbg.trace(path, light=light):
        light and torch.ones(2) + 1
    for traces in ([path], [path, path]):
        show(browser, tmp_path, *traces)
        assert browser.texts(".verdict") == ["inconclusive"]


def test_the_zip_holds_a_repro_and_lists_what_it_discloses(tmp_path, path, monkeypatch):
    monkeypatch.setenv("DEV", "cpu")
    monkeypatch.setenv("HEALTHY", "")
    monkeypatch.setattr(bundle, "_SHRINKING_SECONDS", 0)
    program = PROGRAMS / "truncated_batch.py"
    assert cli("run", "-o", path, program).returncode == 0
    told = plain(export([str(path)], tmp_path / "bug.zip", None, True, [str(program)]))
    with zipfile.ZipFile(tmp_path / "bug.zip") as archive:
        names, listed = set(archive.namelist()), archive.read("DISCLOSED.txt").decode()
        (finding,) = json.loads(archive.read("report.json"))["findings"]
        events = [json.loads(line, parse_constant=pytest.fail) for line in archive.read("events.jsonl").splitlines()]
        assert json.loads(archive.read("environment.json"))["environment"]["torch"] == torch.__version__
        rows = json.loads(archive.read("report.html").split(b'application/json">')[1].split(b"</script>")[0])["rows"]
    assert {"report.txt", "repro/repro.py", "repro/repro-input.bin"} < names
    assert all(name in listed and name in told for name in names - {"DISCLOSED.txt"})
    assert "the repro shows the failure" in listed
    assert "cpu/repro.py confirms the finding with torch alone, and no GPU: FAILED: 928 of 132000" in listed
    assert finding["index"] in [event["index"] for event in events]
    assert float(next(row["error"] for row in rows if row["index"] == finding["index"])) > 1  # from the replay


def test_tensor_values_that_do_not_fit_are_left_out_and_named(tmp_path, path, monkeypatch):
    monkeypatch.setattr(bundle, "LARGEST", 100_000)
    (data := tmp_path / "repro-0.bin").write_bytes(torch.rand(50_000).numpy().tobytes())
    packing = bundle.Bundle(subject.of_trace(dispatchdbg.load(faulty(path)), None, False, []))
    packing._add("repro/repro-0.bin", data, "values")
    (tmp_path / "bug.zip").write_bytes(packed := packing.pack(False, None, []))
    with zipfile.ZipFile(tmp_path / "bug.zip") as archive:
        assert len(packed) < 100_000
        assert "events.jsonl" in archive.namelist()
        assert "left out, to stay under 25 MB: repro/repro-0.bin" in archive.read("DISCLOSED.txt").decode()


def test_bad_usage_leaves_no_file_and_no_replay_needs_no_torch(tmp_path):
    trace = str(ROOT / "traces/bad_label.arrow")
    for paths, output, cause in (
        ([trace], "report.pdf", "end its name with .html or .zip"),
        ([trace], "missing/report.html", "No such file or directory"),
        ([str(tmp_path / "none.arrow")], "report.html", "does not exist"),
    ):
        with pytest.raises(dispatchdbg.DispatchdbgError, match=cause):
            export(paths, tmp_path / output, None, False, [])
    assert list(tmp_path.iterdir()) == []
    without = "import sys; sys.modules['torch'] = None; from dispatchdbg.cli.main import main; main()"
    done = python("-c", without, "export", trace, "--no-replay", "-o", "bug é.zip", cwd=tmp_path)
    assert (done.returncode, [file.name for file in tmp_path.iterdir()]) == (0, ["bug é.zip"]), done.stderr
    assert "there is no repro" in done.stdout
