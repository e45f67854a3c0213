"""The HTML page. What comes from a trace enters it only as JSON, which the script puts into text nodes."""

import base64
import hashlib
import html
import json
from collections.abc import Iterable
from importlib import resources
from typing import Any

from dispatchdbg.analysis.diff import environment
from dispatchdbg.export import excerpt
from dispatchdbg.export.history import HistoryCharts
from dispatchdbg.export.subject import Subject
from dispatchdbg.export.timeline import FINITE_MASKS, Timeline
from dispatchdbg.model.events import short_name
from dispatchdbg.model.findings import Finding, Related
from dispatchdbg.model.version import VERSION
from dispatchdbg.report.console import escaped
from dispatchdbg.store.paths import shown

# In bytes. With the timelines, whose size is fixed, they keep the page under 10 MB.
_FOR_ROWS, _FOR_HISTORY, _FOR_FINDINGS, _FOR_EACH_LIST = 4_500_000, 1_850_000, 1_000_000, 150_000
_LONGEST_TEXT = 1000
_MOST_CLOSE_UPS = 6
_MOST_TICKS = 50  # of NaN or Inf, whose ops the table holds
_WIDEST_CLOSE_UP = 3000  # events

_TEMPLATE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>dispatchdbg report</title>
<style>{style}</style>
</head>
<body>
<noscript><pre>{plain}</pre></noscript>
<script id="data" type="application/json">{data}</script>
<script>{script}</script>
</body>
</html>
"""


def _as_text(value: Any) -> Any:
    if isinstance(value, str):
        return escaped(value[:_LONGEST_TEXT]) + "..." * (len(value) > _LONGEST_TEXT)
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    return [_as_text(item) for item in value] if isinstance(value, list | tuple) else value


def _encoded(value: Any) -> str:
    """No tag can end or begin inside it."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _within(budget: int, items: Iterable[Any]) -> list[Any]:
    kept = []
    for item in map(_as_text, items):
        budget -= len(_encoded(item))
        if budget < 0:
            break
        kept.append(item)
    return kept


def _place(subject: Subject, timeline: Timeline, finding: Finding, related: Related | None) -> dict[str, Any]:
    place, index = related or finding, subject.index_in(subject.run, finding, related)
    return {
        "message": place.message,
        "index": index,
        "lane": None if index is None else timeline.lane_of(index),
        "op": short_name(place.op or ""),
        "file": place.file and shown(place.file),
        "line": place.line,
        "source": subject.source(place.file, place.line),
    }


def _finding(subject: Subject, timeline: Timeline, finding: Finding) -> dict[str, Any]:
    same = ("kind", "module", "phase", "step", "rank", "details", "notes", "help", "count")
    return {
        **_place(subject, timeline, finding, None),
        **{name: getattr(finding, name) for name in same},
        "related": [_place(subject, timeline, finding, place) | {"role": place.role} for place in finding.related],
        "map": finding.evidence.get("map"),
        "output": finding.evidence.get("output"),
    }


def _views(subject: Subject, timeline: Timeline) -> list[dict[str, Any]]:
    views = [timeline.view("Whole run", *timeline.span)]
    for number, finding in enumerate(subject.report.findings[:_MOST_CLOSE_UPS], 1):
        indices = subject.indices_in(subject.run, finding)
        near = [index for index in indices if abs(index - indices[0]) < _WIDEST_CLOSE_UP // 2]
        if near and timeline.span[1] - timeline.span[0] > 4 * excerpt.AROUND:
            views.append(timeline.view(f"Finding {number}", min(near) - excerpt.AROUND, max(near) + excerpt.AROUND))
    return views


def _data(subject: Subject) -> dict[str, Any]:
    report, timeline = subject.report, Timeline(subject)
    facts = [
        environment.facts(run.trace) | environment.flags(run.trace) | environment.packages(run.trace)
        for run in subject.runs
    ]
    names = {name: None for run in facts for name in run}
    views, history = _views(subject, timeline), HistoryCharts(subject)
    series, lines = history.series()
    drawn = [
        index for view in views for index in (*view["nonfinite"][:_MOST_TICKS], *(at for at, _ in view["magnitude"]))
    ]
    closing = str(report).rpartition("\n")[2]
    heading = {
        "version": VERSION,
        "traces": [shown(run.trace.path) for run in subject.runs],
        "shown": subject.run.label.upper() if subject.other else None,
        "verdict": report.verdict,
        "summary": subject.summary,
        "next": closing.removeprefix("next: ") if closing.startswith("next: ") else None,
        "totals": {"findings": len(report.findings), "ops": subject.run.ops.size},
        "views": views,
        "masks": FINITE_MASKS,
    }
    return _as_text(heading) | {  # type: ignore[no-any-return]
        "findings": _within(_FOR_FINDINGS, (_finding(subject, timeline, finding) for finding in report.findings)),
        "notes": _within(_FOR_EACH_LIST, report.notes),
        "environment": _within(_FOR_EACH_LIST, ([name, *(run.get(name) for run in facts)] for name in names)),
        "rows": sorted(_within(_FOR_ROWS, excerpt.rows(subject, history.ops, drawn)), key=lambda row: row["index"]),
        "history": history.heading()
        | {"series": _within(_FOR_HISTORY, series), "lines": _within(_FOR_EACH_LIST, lines)},
    }


def _asset(*names: str) -> tuple[str, str]:
    """The text, and the hash by which the page's policy allows it and nothing else."""
    text = "\n".join((resources.files(__package__) / "assets" / name).read_text("utf-8") for name in names)
    return text, f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def render(subject: Subject) -> bytes:
    style, style_hash = _asset("page.css")
    script, script_hash = _asset(
        "dom.js", "scale.js", "findings.js", "history.js", "timeline.js", "table.js", "page.js"
    )
    plain = html.escape(str(subject.report)[: _FOR_EACH_LIST // 6])
    policy = f"default-src 'none'; style-src {style_hash}; script-src {script_hash}"
    data = _encoded(_data(subject))
    return _TEMPLATE.format(policy=policy, style=style, script=script, plain=plain, data=data).encode()
