"""Wrong derivatives, planted in custom functions: python -m tests.bench.derivatives [--device cuda] [--seeds 3]

Each function of tests/functions.py runs once as it is, and once with each of its faults, in each dtype. This exits 1
on a false alarm, or if less than 95% of the faults are found.
"""

import argparse
import contextlib
import io
import itertools
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

import dispatchdbg
from tests.functions import USES
from tests.replaying import backward_here

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=1)
    options, counts = parser.parse_args(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.arrow")
        for use, dtype, seed in itertools.product(USES, DTYPES, range(options.seeds)):
            for bug in (None, *use.function.BUGS):
                with contextlib.redirect_stderr(io.StringIO()), dispatchdbg.trace(path):
                    use.run(bug, dtype, options.device, seed)
                found = backward_here(path)
                blamed = any(finding.evidence.get("function") == use.function.__name__ for finding in found.findings)
                is_right = blamed if bug else not (found.findings or found.notes or found.inconclusive_reasons)
                counts[dtype, bool(bug), is_right] += 1
                if not is_right:
                    said = [finding.message for finding in found.findings] + found.notes + found.inconclusive_reasons
                    print(f"{use.function.__name__}, {bug or 'healthy'}, {dtype}, seed {seed}: {said}", flush=True)
    for dtype in DTYPES:
        found, missed, quiet, loud = (counts[dtype, bug, right] for bug in (True, False) for right in (True, False))
        print(f"{dtype}: {found} of {found + missed} faults found; {quiet} of {quiet + loud} healthy runs quiet")
    found, missed, _, loud = (
        sum(counts[one, bug, right] for one in DTYPES) for bug in (True, False) for right in (True, False)
    )
    return int(loud > 0 or found < 0.95 * (found + missed))


if __name__ == "__main__":
    sys.exit(main())
