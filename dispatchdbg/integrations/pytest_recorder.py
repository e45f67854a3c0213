"""What `pytest --dispatchdbg` does around each test."""

import contextlib
import hashlib
import re
import unittest
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from dispatchdbg.model.errors import DispatchdbgError, describe
from dispatchdbg.model.options import Options
from dispatchdbg.record.callsite.frames import hide_our_frames
from dispatchdbg.record.recording import Recording
from dispatchdbg.report import console
from dispatchdbg.report.report import Report
from dispatchdbg.report.text import counted
from dispatchdbg.store.paths import TracePaths, shown

FOLDER = "dispatchdbg-traces"
_DELIBERATE = (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest)
_Wrapper = Generator[None, Any, None]


@dataclass
class _Recorded:
    paths: TracePaths
    report: Report | None = None
    problem: str = "the CUDA context was dead, or the trace could not be written"


_RECORDED = pytest.StashKey[_Recorded]()


def _file_name(test: str) -> str:
    """The hash keeps apart ids that differ only in what a file name cannot hold."""
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", test.replace(".py::", "-"))[-100:].strip("-")
    return f"{readable}-{hashlib.sha256(test.encode(errors='backslashreplace')).hexdigest()[:8]}.arrow"


def _remove(paths: TracePaths) -> None:
    for path in (paths.trace, paths.values):
        with contextlib.suppress(OSError):
            path.unlink()


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        try:
            self._options = Options.resolve()
        except DispatchdbgError as error:
            raise pytest.UsageError(f"--dispatchdbg: {error}") from None
        self._folder: Path = config.invocation_params.dir / FOLDER
        self._totals: Counter[str] = Counter()
        self._problems: Counter[str] = Counter()

    # Innermost, so that what other plugins do around a test is not recorded as the test's.
    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> _Wrapper:
        recorded = item.stash[_RECORDED] = _Recorded(TracePaths(self._folder / _file_name(item.nodeid)))
        recording = self._start(item, recorded)
        outcome = yield
        if recording:
            error = outcome.excinfo[1] if outcome.excinfo else _held_by_unittest(item)
            recorded.report = recording._close(None if isinstance(error, _DELIBERATE) else error)
            if error:
                hide_our_frames(error)

    def _start(self, item: pytest.Item, recorded: _Recorded) -> Recording | None:
        if item.get_closest_marker("no_dispatchdbg"):
            recorded.problem = "marked no_dispatchdbg"
            return None
        try:
            self._folder.mkdir(exist_ok=True)
            recording = Recording(replace(self._options, output=str(recorded.paths.trace))).start()
        except Exception as error:  # the test's fixtures may have replaced anything
            recorded.problem = describe(error)
            return None
        recorded.paths = TracePaths(recording.path)
        return recording

    # Outermost, so that it sees what xfail and unittest made of the outcome.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> _Wrapper:
        result = (yield).get_result()
        if call.when != "call" or (recorded := item.stash.get(_RECORDED, None)) is None:
            return
        del item.stash[_RECORDED]
        _remove(recorded.paths.previous)
        # Attributes of a result reach the controller under xdist.
        if (report := recorded.report) is None:
            result.dispatchdbg = recorded.problem
            return
        if report.findings and result.passed and not hasattr(result, "wasxfail"):
            result.outcome, result.longrepr = "failed", str(report)
        elif result.failed and (report.findings or report.coverage.total):
            result.sections.append(("dispatchdbg", str(report)))
        kept = result.failed and bool(report.findings or report.coverage.total)
        if not kept:
            _remove(recorded.paths)
        result.dispatchdbg = {
            "tests": 1,
            "ops": report.coverage.total,
            "checked": report.coverage.checked,
            "found": int(result.failed and bool(report.findings)),
            "kept": int(kept),
        }

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        outcome = getattr(report, "dispatchdbg", None)
        if isinstance(outcome, str):
            self._problems[outcome] += 1
        elif outcome:
            self._totals.update(outcome)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        totals = self._totals
        checked = f"{totals['checked']:,} were checked against the reference"
        lines = [
            f"recorded {counted(totals['ops'], 'computing op')} in {counted(totals['tests'], 'test')}; "
            f"{totals['found']:,} failed with a finding",
            checked if self._options.shadow else "results were not checked against the reference: DISPATCHDBG_SHADOW=1",
            *(f"{counted(count, 'test')} not recorded: {why}" for why, count in self._problems.most_common(5)),
        ]
        lines += [f"kept {counted(totals['kept'], 'trace')} in {shown(self._folder)}"] if totals["kept"] else []
        terminalreporter.section("dispatchdbg")
        terminalreporter.write_line(console.plain([(line, "")] for line in lines))

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        if not hasattr(config, "workerinput"):
            with contextlib.suppress(OSError):
                self._folder.rmdir()


def _held_by_unittest(item: pytest.Item) -> BaseException | None:
    """A TestCase reports its exception to pytest, and does not raise it."""
    held = getattr(item, "_excinfo", None)
    return held[0].value if held else None
