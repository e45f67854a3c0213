"""`dispatchdbg run` with the program in a process of its own: for a command, and for --bisect."""

import os
import secrets
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from dispatchdbg import api
from dispatchdbg.cli.signals import run_forwarding
from dispatchdbg.model.errors import DispatchdbgError, UsageError
from dispatchdbg.model.identity import LAUNCH_VARIABLE, Identity
from dispatchdbg.record import launch as launch_package
from dispatchdbg.record.summary import report_of_all
from dispatchdbg.report import console
from dispatchdbg.store.naming import Template

_STARTUP = Path(launch_package.__file__).with_name("startup")


def _as_variable(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def launch(command: list[str], output: str, given: Mapping[str, object], *, is_foreign: bool, bisect: bool) -> int:
    """`given` holds the flags as they were typed. A foreign command is one that does not record itself."""
    template, launch_id = Template(output), secrets.token_hex(4)
    template.check(replace(Identity.current(), launch=launch_id))
    flags = {name: value for name, value in given.items() if value not in (None, ())}
    variables = {**os.environ, **{f"DISPATCHDBG_{name.upper()}": _as_variable(value) for name, value in flags.items()}}
    variables |= {LAUNCH_VARIABLE: launch_id, "DISPATCHDBG_OUTPUT": str(template.path), "DISPATCHDBG_BISECT": ""}
    if is_foreign:
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    status = run_forwarding(lambda: _start(command, variables))
    traces = template.written_by(launch_id)
    try:
        if traces and bisect:
            console.show([[], *api.bisect(*traces).lines()])
        elif traces and is_foreign:
            console.show(report_of_all(traces).lines())
        elif is_foreign:
            _say_nothing_was_recorded(command[0])
    except DispatchdbgError as error:
        console.warn(f"could not {'bisect' if bisect else 'report'}: {error}")
    return status if status >= 0 else 128 - status


def _start(command: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, env=variables, close_fds=False)
    except OSError as error:
        cause = "there is no such command" if isinstance(error, FileNotFoundError) else error.strerror
        raise UsageError(f"cannot run {command[0]}: {cause}") from None


def _say_nothing_was_recorded(program: str) -> None:
    causes = (
        "a process is missed if it runs with python -I, -E or -S, under Python before 3.11, with PYTHONPATH replaced, "
        "or in a container or on a host that this command does not share its files and variables with"
    )
    headline = f"NOTHING WAS RECORDED: no process of {program} was seen to run an op"
    remedy = console.help_line("start the worker itself with: python -m dispatchdbg run SCRIPT")
    console.show([console.labelled("dispatchdbg: warning", "bold red", headline), console.note_line(causes), remedy])
