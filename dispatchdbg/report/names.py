"""Saying which parameter, gradient, buffer or state a finding means, where it has only the name of an op's argument."""

import contextlib
import re

from dispatchdbg.model.errors import UsageError
from dispatchdbg.model.findings import Finding
from dispatchdbg.store.reader import Trace

_KEYS = ("output", "argument", "tensor")  # of the evidence


def add_to(finding: Finding, trace: Trace) -> None:
    if finding.index is None or not trace.info.names:
        return
    told = " ".join([finding.message, *finding.details, *finding.notes, *finding.help])
    labels = [*(finding.evidence.get(key) for key in _KEYS), *re.findall(r"`([^`]+)`", finding.message)]
    with contextlib.suppress(UsageError):  # the shadow's finding may outlive its event
        event = trace.event(finding.index)
        refs = {ref.name: ref for ref in (*event.inputs, *event.outputs)}
        for label in dict.fromkeys(one for one in labels if isinstance(one, str)):
            name = "0" if label == "output" else label.removeprefix("output ")
            if name in refs and (text := refs[name].label) and text not in told:
                finding.notes.append(f"{'the result' if name[0].isdigit() else f'`{name}`'} is {text}")
                told += text
