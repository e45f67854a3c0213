"""A stored graph is data, and may come from anyone."""

import copy
import json
import random

import pyarrow as pa
import pytest
import torch

import dispatchdbg
from dispatchdbg.model.graph import Graph
from dispatchdbg.store import container, limits, schema
from dispatchdbg.store.paths import TracePaths
from tests import crafting, support
from tests.compiling import needs_the_compiler, regions

pytestmark = needs_the_compiler


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original") / "trace.arrow"
    torch.compiler.reset()
    with dispatchdbg.trace(path):
        torch.compile(lambda x: (x.sin() + 1).softmax(-1))(torch.ones(3, 5))
    return path


def graph_of(path):
    trace = dispatchdbg.load(path)
    value = trace.event(regions(path)[0].details["graph"])
    return json.loads(b"".join(trace.values().pieces(value.index, value.details["stop"])))


def with_graph(original, path, data, claimed=None):
    """Its only stored value is the graph."""
    (info, events), index = crafting.contents(original), regions(original)[0].details["graph"]
    events[index]["detail"] = json.dumps(json.loads(events[index]["detail"]) | {"stop": claimed or len(data)})
    batch = pa.record_batch([[index], [0], [data]], schema.VALUES)
    container.write_file(TracePaths(path).values, "values", schema.VALUES, {"run": info["run"]}, [batch], None)
    return crafting.write(path, info, events)


@pytest.mark.parametrize(
    ("change", "claimed", "cause"),
    [
        (lambda data: data[:-9], None, "JSON"),
        (lambda data: data.replace(b'"tensor": 1', b'"tensor": 99'), None, "does not come before it"),
        (lambda data: data, limits.JSON_BYTES + 1, "the limit is"),
    ],
)
def test_a_damaged_or_oversized_graph_is_refused_in_one_line(original, path, change, claimed, cause):
    with_graph(original, path, change(json.dumps(graph_of(original)).encode()), claimed)
    done = support.cli("bisect", path)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "has a graph that cannot be used" in line, cause in line) == (2, True, True), line


def test_only_allowed_ops_are_run(original, path):
    graph, target = graph_of(original), path.with_name("made")
    graph["nodes"][0] |= {"op": "aten.from_file.default", "args": [str(target), True, 4]}
    report = dispatchdbg.bisect(with_graph(original, path, json.dumps(graph).encode()))
    assert (report.verdict, report.coverage.graph_nodes_checked, target.exists()) == ("inconclusive", 0, False)


def test_a_changed_graph_parses_or_is_refused(original):
    graph, chooser, refused = graph_of(original), random.Random(0), 0
    del graph["compiler"]  # most of its fields, and any plain value is right there
    for _ in range(500):
        owner = changed = copy.deepcopy(graph)
        while True:
            key = chooser.choice(list(owner) if isinstance(owner, dict) else range(len(owner)))
            if not (owner[key] and isinstance(owner[key], dict | list)) or chooser.random() < 0.2:
                break
            owner = owner[key]
        owner[key] = chooser.choice([None, -1, 2**70, 1.5, "x", [], {}, [[]], {"tensor": []}, {"graph": 3}])
        try:
            Graph.from_json(changed)
        except ValueError:
            refused += 1
    assert 250 < refused < 500


def test_the_graphs_of_a_format_3_trace_are_checked():
    report = dispatchdbg.bisect(support.ROOT / "traces" / "formats" / "3" / "compiled.arrow")
    assert (report.findings, report.coverage.graph_nodes_checked) == ([], 8)
