"""The installed package does its main job, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import dispatchdbg
from tests import support

SHIPPED = ("dispatchdbg", "pyproject.toml", "README.md")


def run(*words, **options):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False, **options)


def from_wheel(source):
    built = run(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    assert built.returncode == 0, built.stderr
    (wheel,) = source.glob("dist/*-py3-none-any.whl")  # nothing to compile
    return wheel


def from_git(source):
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for words in (("init",), ("add", "."), (*identity, "commit", "-m", "Start")):
        assert run("git", *words, cwd=source).returncode == 0
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [from_wheel, from_git])
def test_record_and_bisect(tmp_path, requirement):
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    source.mkdir(), work.mkdir()
    for name in SHIPPED:
        (shutil.copytree if name == "dispatchdbg" else shutil.copy)(support.ROOT / name, source / name)
    flags = ("--no-deps", "--no-index", "--no-build-isolation", "--target", site)
    installed = run(sys.executable, "-m", "pip", "install", *flags, requirement(source))
    assert installed.returncode == 0, installed.stderr
    shutil.rmtree(source)
    assert all(
        (site / "dispatchdbg" / name).exists()
        for name in ("py.typed", "devices/cuda/digest.cu", "record/native/csrc/event.h", "export/assets/page.js")
    )

    away = {"cwd": work, "env": {**os.environ, "PYTHONPATH": str(site), "DEV": "cpu", "HEALTHY": ""}}
    assert str(site) in run(sys.executable, "-c", "import dispatchdbg; print(dispatchdbg.__file__)", **away).stdout
    program = shutil.copy(support.PROGRAMS / "truncated_batch.py", work)
    assert run(site / "bin" / "dispatchdbg", "run", program, **away).returncode == 0
    # The library is cached by its source, and so only a shipped copy that is whole finds the checkout's.
    assert dispatchdbg.load(work / "trace.arrow").info.environment["recorder"] == "native"
    bare = {**away, "env": {**away["env"], "PATH": "", "CXX": "", "XDG_CACHE_HOME": str(tmp_path / "cache")}}
    done = run(site / "bin" / "dispatchdbg", "run", "-o", "bare.arrow", program, **bare)
    assert done.returncode == 0 and "there is no C++ compiler" in done.stderr
    for trace in ("trace.arrow", "bare.arrow"):
        done = run(site / "bin" / "dispatchdbg", "bisect", trace, "--json", "--import", program, **away)
        (finding,) = json.loads(done.stdout)["findings"]
        assert (done.returncode, finding["kind"], finding["line"]) == (1, "wrong-result", support.line_of(program))
