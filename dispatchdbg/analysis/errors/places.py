"""Pointing at an event's line, and at the user's own if that one is a library's."""

from dispatchdbg.model.events import Event, project_frame
from dispatchdbg.model.findings import Finding, Related


def point_at(finding: Finding, event: Event, role: str, message: str) -> None:
    finding.related.append(Related.at(event, role, message))
    known = [(finding.file, finding.line), *((place.file, place.line) for place in finding.related)]
    if (caller := project_frame(event.stack)) and (caller.file, caller.line) not in known:
        finding.related.append(
            Related("caller", "called from your code", event.index, event.op, caller.file, caller.line)
        )


def actor(event: Event) -> str:
    return event.name + (f" in {event.module}" if event.module else "")
