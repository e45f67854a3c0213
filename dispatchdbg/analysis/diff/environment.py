"""What differs between the set-ups of two runs: dtypes, versions, settings, seeds and machines."""

import contextlib
import json
import shlex
import struct
from collections import defaultdict

import numpy as np
import pyarrow.compute as pc

from dispatchdbg.analysis.diff import operators
from dispatchdbg.analysis.diff.state import State
from dispatchdbg.analysis.diff.stored import Stored
from dispatchdbg.model.errors import TraceError
from dispatchdbg.model.names import TensorRole
from dispatchdbg.store.reader import Trace

_NOT_FACTS = ("pid", "started", "ended", "launch", "job", "rendezvous", "packages", "missed_collectives")
_MOST_DRAWS = 256  # whose generators are read
_MOST_SEEDS = 3
_ROLES = {
    "dtype of parameters": TensorRole.PARAMETER,
    "dtype of buffers": TensorRole.BUFFER,
    "dtype of optimizer state": TensorRole.STATE,
}


def facts(trace: Trace) -> dict[str, str]:
    info = trace.info
    facts = {
        name: shlex.join(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in ({"recorder": "python"} | info.environment).items()  # older traces do not say
        if name not in _NOT_FACTS and value is not None
    }
    for name, device in info.devices.items():
        more = [f"{key} {value}" for key, value in device.items() if key not in ("name", "marks")]
        facts[name] = ", ".join([str(device.get("name")), *more])
    options = [name for name, value in info.options.items() if value is True]
    return facts | info.variables | {"options": ", ".join(options) or "default"}


def flags(trace: Trace) -> dict[str, str]:
    """Each value that a flag had during some op."""
    texts = {text for batch in trace.batches(["flags"]) for text in pc.unique(batch["flags"]).to_pylist() if text}
    seen = defaultdict(set)
    for text in texts:
        for name, value in json.loads(text).items():
            seen[name].add(str(value))
    return {name: " and ".join(sorted(values)) for name, values in sorted(seen.items()) if name != "grad"}


def packages(trace: Trace) -> dict[str, str]:
    versions = trace.info.environment.get("packages")
    return {name: str(version) for name, version in sorted(versions.items())} if isinstance(versions, dict) else {}


def _dtypes(state: State) -> dict[str, str]:
    run = state.run
    if not (run.ops.size and run.writes.size):
        return {}
    found = {label: state.dtypes(role) for label, role in _ROLES.items()}
    codes = np.unique(run.reads.dtype[run.by_name(operators.multiplies_matrices, bool)[run.reads.op]])
    found["dtype of matrix products"] = sorted(np.array(list(run.dtypes))[codes].tolist())
    return {label: " and ".join(sorted(dtypes)) for label, dtypes in found.items() if dtypes}


def _seeds(state: State) -> dict[str, str]:
    """Those that the first random ops drew from. A generator's state begins with its seed."""
    run, seeds = state.run, dict[int, None]()
    stored, indices = Stored(run), run.generator_states if run.ops.size else np.zeros(0, np.int64)
    with contextlib.suppress(TraceError):  # the digests can be compared without the values file
        for index in indices[:_MOST_DRAWS].tolist():
            if len(data := stored.generator(index) or b"") >= 8:
                seeds[struct.unpack_from("<Q", data)[0]] = None
    return {"seed": ", then ".join(map(str, list(seeds)[:_MOST_SEEDS]))} if seeds else {}


def differences(a: State, b: State) -> dict[str, list[str]]:
    """What most often explains a difference comes first."""
    traces, found = (a.run.trace, b.run.trace), dict[str, list[str]]()
    # These are known only where a run used them, so one that a run lacks is no difference.
    for left, right in (map(_dtypes, (a, b)), map(packages, traces), map(flags, traces), map(_seeds, (a, b))):
        found |= {name: [left[name], right[name]] for name in left if name in right}
    left, right = map(facts, traces)
    found |= {name: [left.get(name, "none"), right.get(name, "none")] for name in left | right}
    return {name: values for name, values in found.items() if values[0] != values[1]}
