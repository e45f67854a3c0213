import tomllib

import pytest

import dispatchdbg
from tests import support

TESTS = """
    import unittest
    import pytest, torch
    import dispatchdbg

    def overflow():
        return torch.tensor([1.0, 200]).exp().sum().item()  # culprit

    def test_healthy(capfd, monkeypatch, tmp_path):
        monkeypatch.chdir(tmp_path)
        assert torch.tensor([1.0, 2]).exp().sum() > 0
        assert capfd.readouterr() == ("", "")

    def test_no_ops():
        pass

    @pytest.mark.parametrize("label", ["a/b", "a b"])
    def test_passes_with_a_finding(label):
        assert overflow() > 0

    def test_fails_by_itself():
        assert torch.ones(2).sum() == 3

    def test_op_raises():
        torch.ones(2) @ torch.ones(3)

    def test_expects_the_error():
        with pytest.raises(RuntimeError):
            torch.ones(2) @ torch.ones(3)

    def test_skips():
        overflow()
        pytest.skip()

    @pytest.mark.xfail
    def test_known_to_fail():
        assert overflow() == 0

    @pytest.mark.no_dispatchdbg
    def test_records_itself(tmp_path):
        with dispatchdbg.trace(tmp_path / "own.arrow"):
            overflow()

    class Case(unittest.TestCase):
        def test_op_raises_in_a_case(self):
            torch.ones(2) @ torch.ones(3)
"""
WRONG_KERNEL = """
    import torch
    library = torch.library.Library("aten", "IMPL")
    library.impl("tanh", lambda x: 2 * torch.sigmoid(2 * x) - 1 + (x.dtype == torch.float32) / 100, "CPU")

    def test_wrong():
        torch.rand(4).tanh()

    def test_right():
        torch.rand(4).sin()
"""


def run_pytest(folder, *words, **env):
    """The plugin is loaded by the name that the package gives it, whether or not this copy is installed."""
    project = tomllib.loads((support.ROOT / "pyproject.toml").read_text())["project"]
    plugin = project["entry-points"]["pytest11"]["dispatchdbg"]
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "COLUMNS": "200", **env}
    return support.python("-m", "pytest", "-p", plugin, "--strict-markers", *words, cwd=folder, env=env)


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("déjà vu")
    support.script(folder, TESTS, "test_it.py")
    return folder, run_pytest(folder, "--dispatchdbg")


def test_findings_fail_tests_and_only_failures_keep_traces(session):
    folder, done = session
    assert "5 failed, 4 passed, 1 skipped, 1 xfailed" in done.stdout, done.stdout + done.stderr
    # With CI set, pytest's closing summary repeats each failure whole.
    failures, _ = done.stdout.split("short test summary info")
    assert failures.count(f"--> test_it.py:{support.line_of(folder / 'test_it.py')}  (step 0") == 2
    assert failures.count("error[op-error]: aten.dot raised") == 2
    assert "assert tensor(2.) == 3" in done.stdout and "dispatchdbg/record" not in done.stdout
    assert "4 failed with a finding" in done.stdout and "1 test not recorded: marked no_dispatchdbg" in done.stdout
    kept = sorted(path for path in (folder / "dispatchdbg-traces").iterdir() if ".values" not in path.name)
    assert len(kept) == 5 and all(f"next: dispatchdbg bisect dispatchdbg-traces/{p.name}" in done.stdout for p in kept)
    (finding,) = dispatchdbg.bisect(kept[-1], replay=False).findings
    assert finding.kind == "non-finite"


def test_the_shadow_under_xdist_and_a_mended_test_loses_its_trace(tmp_path):
    support.script(tmp_path, WRONG_KERNEL, "test_it.py")
    done = run_pytest(tmp_path, "--dispatchdbg", "-p", "xdist.plugin", "-n", "1", DISPATCHDBG_SHADOW="1")
    assert "1 failed, 1 passed" in done.stdout and "error[wrong-result]: aten.tanh" in done.stdout, done.stdout
    assert "4 were checked against the reference" in done.stdout and "kept 1 trace" in done.stdout
    support.script(tmp_path, "def test_wrong(): pass", "test_it.py")
    assert run_pytest(tmp_path, "--dispatchdbg").returncode == 0
    assert not (tmp_path / "dispatchdbg-traces").exists()


def test_with_no_flag_it_imports_next_to_nothing(tmp_path):
    source = """
        import pytest, sys

        @pytest.mark.no_dispatchdbg
        def test_modules():
            assert not {"torch", "pyarrow", "numpy", "click", "rich", "dispatchdbg.record"} & sys.modules.keys()
    """
    support.script(tmp_path, source, "test_it.py")
    done = run_pytest(tmp_path)
    assert done.returncode == 0 and "= dispatchdbg =" not in done.stdout, done.stdout


def test_a_bad_variable_is_a_usage_error(tmp_path):
    done = run_pytest(tmp_path, "--dispatchdbg", DISPATCHDBG_SYNC="perhaps")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "DISPATCHDBG_SYNC='perhaps' is not valid" in done.stderr
