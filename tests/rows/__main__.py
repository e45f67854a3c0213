"""Records each program, and prints its rows: python -m tests.rows [--device cuda] [--brief] [--recorder ...]

Compare the output of two checkouts or two recorders with `diff`. After a change that is meant to alter the rows, renew
the test's copy with: python -m tests.rows --brief > tests/rows/cpu.txt
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
import warnings
from pathlib import Path

import torch

import dispatchdbg
from dispatchdbg.model.options import Options
from tests.rows import brief, programs, rows_of

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--device", default="cpu")
parser.add_argument("--brief", action="store_true", help="a checksum of each row, without its digests")
parser.add_argument("--recorder", choices=["python", "native"], default="python")
options = parser.parse_args()
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # or Inductor builds a program to try each vector extension
warnings.simplefilter("ignore")
with tempfile.TemporaryDirectory() as folder:
    for name, (program, settings) in programs.for_device(options.device).items():
        path, recorder = (
            Path(folder, f"{name}.arrow"),
            "python" if Options.resolve(**settings).needs_the_mode else options.recorder,
        )
        with contextlib.redirect_stderr(io.StringIO()):
            program(options.device)  # whatever is compiled or cached on a first call is then ready
            torch.manual_seed(0)
            with dispatchdbg.trace(path, recorder=recorder, **settings):
                program(options.device)
        for row in rows_of(path, digests=not options.brief):
            print(brief(name, row) if options.brief else f"{name} {json.dumps(row, sort_keys=True)}")
