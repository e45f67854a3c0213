"""What differs between the machines, versions and settings of two runs."""

import json
import shlex
from collections import defaultdict

import pyarrow.compute as pc

from dispatchdbg.store.reader import Trace

_EVERY_RUN_HAS_ITS_OWN = ("pid", "started", "ended", "launch", "job", "rendezvous")


def facts(trace: Trace) -> dict[str, str]:
    info = trace.info
    facts = {
        name: shlex.join(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in ({"recorder": "python"} | info.environment).items()  # older traces do not say
        if name not in _EVERY_RUN_HAS_ITS_OWN and value is not None
    }
    for name, device in info.devices.items():
        more = [f"{key} {value}" for key, value in device.items() if key not in ("name", "marks")]
        facts[name] = ", ".join([str(device.get("name")), *more])
    options = [name for name, value in info.options.items() if value is True]
    return facts | {"options": ", ".join(options) or "default"}


def flags(trace: Trace) -> dict[str, str]:
    """Each value that a flag had during some op."""
    texts = {text for batch in trace.batches(["flags"]) for text in pc.unique(batch["flags"]).to_pylist() if text}
    seen = defaultdict(set)
    for text in texts:
        for name, value in json.loads(text).items():
            seen[name].add(str(value))
    return {name: " and ".join(sorted(values)) for name, values in sorted(seen.items()) if name != "grad"}


def differences(a: Trace, b: Trace) -> dict[str, list[str]]:
    left, right = facts(a), facts(b)
    found = {name: [left.get(name, "none"), right.get(name, "none")] for name in left | right}
    left, right = flags(a), flags(b)
    # A flag is recorded only where it can matter, so one that a run lacks is no difference.
    found |= {name: [left[name], right[name]] for name in left if name in right}
    return {name: values for name, values in found.items() if values[0] != values[1]}
