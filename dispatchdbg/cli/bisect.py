"""dispatchdbg bisect"""

import json
import sys
from typing import Any

import click

from dispatchdbg.report import console, early


@click.command()
@click.argument("traces", metavar="TRACE...", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--device", metavar="D", help="Replay there, and not on the recorded device.")
@click.option("--no-replay", is_flag=True, help="Report only what the trace itself shows. Needs no torch.")
@click.option("--exhaustive", is_flag=True, help="Check every element of large tensors, and not slices of them.")
@click.option("--memory", is_flag=True, help="Also run each op against guard pages, to find stray reads and writes.")
@click.option(
    "--import", "imports", metavar="MODULE_OR_FILE", multiple=True, help="Import this first, for its ops and kernels."
)
@click.option(
    "--ignore",
    metavar="KIND_OP_OR_LINE",
    multiple=True,
    help="Mute such findings, and accept such ops unchecked. A line is FILE:LINE.",
)
@click.option("--steps", metavar="STEPS", multiple=True, help="Check only these steps, such as 100-102,500-.")
@click.option("--only", metavar="OP_OR_MODULE", multiple=True, help="Check only this against the reference.")
def bisect(traces: tuple[str, ...], as_json: bool, no_replay: bool, steps: tuple[str, ...], **options: Any) -> int:
    """Find the first op that went wrong. Exits 0 if clean, 1 if found, 125 if inconclusive.

    For a job of several processes, name their traces or their folder.
    """
    from dispatchdbg import api

    with early.announcing() as announcement:
        report = api.bisect(traces, replay=not no_replay, steps=",".join(steps) if steps else None, **options)
        announcement.account_for(report.findings)
    if as_json:
        console.write_text(json.dumps(report.to_json(), indent=1), sys.stdout)
    else:
        console.write(report.lines(), sys.stdout)
    return report.exit_status
