"""How near healthy compiled code comes to its tolerance: DEV=cuda python -m tests.bench.region_margins SCRIPT

The script runs under the shadow. A check stops widening its tolerance once a result fits; here it goes all the way.
"""

import runpy
import statistics
import sys
import tempfile
from pathlib import Path

import dispatchdbg
from dispatchdbg.regions.check import RegionCheck

ratios, widths, judge = [], [], RegionCheck.judge


def judge_with_every_run(check, actual):
    while check.refine():
        pass
    for expected, _, allowed in filter(None, map(check.expectation, check.eager)):
        if expected.is_floating_point() and (size := float(expected.nan_to_num(0.0, 0.0, 0.0).norm())):
            widths.append(allowed / size)
    ratios.append((judgement := judge(check, actual)).divergence)
    return judgement


def main():
    RegionCheck.judge, script = judge_with_every_run, Path(sys.argv.pop())
    with tempfile.TemporaryDirectory() as folder:
        with dispatchdbg.trace(Path(folder, "trace.arrow"), shadow=True, only="compiled_region") as recording:
            runpy.run_path(str(script), run_name="__main__")
        verdict = recording.report.verdict
    print(
        f"{script.stem}: {verdict}; {len(ratios)} calls; worst error {max(ratios):.2f} tolerances; "
        f"the median output may be off by {statistics.median(widths):.1e} of its norm"
    )


if __name__ == "__main__":
    main()
