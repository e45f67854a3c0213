"""dispatchdbg repro"""

import sys
from pathlib import Path
from typing import Any

import click

from dispatchdbg.report import console


@click.command()
@click.argument("trace")
@click.option("--op", "index", type=int, metavar="N", help="The op to reproduce.  [default: the first finding's]")
@click.option(
    "-o", "--output", "folder", metavar="DIR", required=True, help="Where to write the script and its inputs."
)
@click.option(
    "--budget",
    type=click.IntRange(min=0),
    default=60,
    metavar="SECONDS",
    help="How long to shrink the inputs; 0 keeps them as recorded.  [default: 60]",
)
@click.option("--device", metavar="D", help="Run the op there, and not on the recorded device.")
@click.option("--exhaustive", is_flag=True, help="Check every element of large tensors, and not slices of them.")
@click.option(
    "--import", "imports", metavar="MODULE_OR_FILE", multiple=True, help="Import this first, for its ops and kernels."
)
def repro(trace: str, folder: str, **options: Any) -> int:
    """Write a small script that shows one op's failure. Exits 0 if the script reproduces it, 1 if not."""
    from dispatchdbg.replay.repro.reproduce import reproduce

    outcome = reproduce(trace, folder=Path(folder).expanduser(), **options)
    console.write(outcome.lines(), sys.stdout)
    return 0 if outcome.reproduced else 1
