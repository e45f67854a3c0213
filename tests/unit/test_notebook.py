"""One real IPython kernel, used as a notebook would use it."""

import os
import sys
import tempfile

import pytest

from tests import support

jupyter_client = pytest.importorskip("jupyter_client")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    with tempfile.TemporaryDirectory() as sockets:  # their paths must be short
        manager = jupyter_client.KernelManager(transport="ipc", ip=f"{sockets}/k", connection_file=f"{sockets}/k.json")
        manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        env = {**os.environ, "PYTHONPATH": str(support.ROOT), "IPYTHONDIR": str(folder / "profile")}
        manager.start_kernel(cwd=folder, env=env)
        client = manager.client()

        def execute(cell):
            """The cell's status and number, and its outputs in order."""
            messages = []
            reply = client.execute_interactive(cell, output_hook=messages.append, timeout=500, stop_on_error=False)
            kinds = ("stream", "display_data", "execute_result", "error")
            lasting = (one for one in messages if not one["content"].get("transient"))  # progress comes and goes
            outputs = [(one["msg_type"], one["content"]) for one in lasting if one["msg_type"] in kinds]
            return reply["content"]["status"], reply["content"]["execution_count"], outputs

        try:
            client.start_channels()
            client.wait_for_ready(500)
            assert execute("%load_ext dispatchdbg\nimport torch, dispatchdbg")[::2] == ("ok", [])
            yield execute
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def shown(outputs, form="text/plain"):
    return [content["data"][form] for _, content in outputs if form in content.get("data", ())]


def test_the_magic_bisects_and_the_cell_behaves_as_usual(run):
    status, _, outputs = run("%%dispatchdbg\nx = torch.ones(3).exp()\nprint('hello')\nx.sum().round()")
    assert (status, [kind for kind, _ in outputs]) == ("ok", ["stream", "display_data", "execute_result"]), outputs
    report, value = shown(outputs)
    assert "dispatchdbg: clean: 0 findings; checked 4 of 4" in report and value == "tensor(8.)"
    assert shown(run("len(x)")[2]) == ["3"]


def test_reports_have_the_lines_of_this_cell_and_of_earlier_ones(run):
    _, earlier, _ = run("def grow(x):\n    return x.exp() * (1 < 2)")
    _, number, outputs = run(
        "%%dispatchdbg --no-bisect -o 'a b.arrow'\n\nbig = grow(torch.tensor([200.0]))\nbig.item();"
    )
    (report,), (page,) = shown(outputs), shown(outputs, "text/html")
    assert f"--> In[{earlier}]:2  (step 0" in report and f"--> In[{number}]:4  big.item();" in report, report
    assert "return x.exp() * (1 &lt; 2)" in page and "next: dispatchdbg bisect 'a b.arrow'" in report


def test_an_error_fails_the_cell_and_the_report_follows_it(run):
    status, _, outputs = run("%%dispatchdbg --no-bisect --sync\ntorch.ones(2) @ torch.ones(3)")
    assert (status, [kind for kind, _ in outputs]) == ("error", ["error", "display_data"]), outputs
    assert "error[op-error]" in shown(outputs)[0] and "2 | torch.ones(2) @ torch.ones(3)" in shown(outputs)[0]
    assert "dispatchdbg/" not in "".join(outputs[0][1]["traceback"])
    assert run("1")[2][0][0] == "execute_result" and len(run("2")[2]) == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [("--shadows", "No such option"), ("-o .", "it is a folder"), ("-o 'x", "quotation")],
)
def test_bad_options_get_one_line_and_the_cell_does_not_run(run, line, cause):
    status, _, ((_, content),) = run(f"%%dispatchdbg {line}\nprint('ran')")
    assert status == "error" and cause in content["text"] and content["text"].count("\n") == 1


def test_an_option_that_takes_a_list_can_be_repeated(run):
    cell = "torch.tensor([-1.0]).log().item()\ntorch.tensor([200.0]).exp().item();"
    assert shown(run(f"%%dispatchdbg --no-bisect\n{cell}")[2])[0].count("error[non-finite]") == 2
    assert "error[" not in shown(run(f"%%dispatchdbg --no-bisect --ignore log --ignore exp\n{cell}")[2])[0]


def test_a_recording_spans_cells(run):
    run("recording = dispatchdbg.trace('span.arrow').start()")
    _, number, _ = run("torch.tensor([-1.0]).log().item()")
    (page,) = shown(run("recording.stop()\nrecording.report")[2], "text/html")
    assert "error[non-finite]" in page and f"In[{number}]:1" in page


def test_an_interrupted_cell_is_reported_with_no_replay(run):
    status, _, outputs = run("%%dispatchdbg\ntorch.tensor([-1.0]).log().item()\nraise KeyboardInterrupt")
    assert status == "error" and "error[non-finite]" in shown(outputs)[0] and "with no replay" in shown(outputs)[0]
