"""Results that depend on memory which no op wrote.

`suspects` picks the allocations from the trace. `worlds` replays them with two patterns, and `follow` watches where the
two part. `verdict`, on the parent's side, fits what was found among the other findings.
"""
