"""Reading the graph that a trace stores for a compiled region."""

from functools import cached_property

from dispatchdbg.model.errors import TraceError, UsageError
from dispatchdbg.model.events import Kind, Source
from dispatchdbg.model.graph import Graph
from dispatchdbg.store import limits
from dispatchdbg.store.reader import Trace
from dispatchdbg.store.values import ValueSource


class StoredGraphs:
    """A trace's graphs. It owns one opening of the values file, since each opening indexes the whole file."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    @cached_property
    def _values(self) -> ValueSource | None:
        return self._trace.value_source()

    def raw(self, index: object) -> bytes | None:
        """From the value event that a region names. None if it holds no graph, or the bytes are lost.

        Raises Malformed.
        """
        if type(index) is not int or index < 0:
            return None
        try:
            value = self._trace.event(index)
        except UsageError:  # its segment was dropped
            return None
        if value.kind != Kind.VALUE or value.details.get("source") != Source.GRAPH:
            return None
        if (length := value.details["stop"]) > limits.JSON_BYTES:
            raise limits.Malformed(f"it has {length:,} bytes, and the limit is {limits.JSON_BYTES:,}")
        pieces = self._values.pieces(index, length) if self._values else None
        return None if pieces is None else b"".join(pieces)

    def if_readable(self, index: object) -> Graph | None:
        """For a reader that can do without the graph. A replay is what reports a damaged one."""
        try:
            data = self.raw(index)
            return None if data is None else parsed(data)
        except (TraceError, limits.Malformed, LookupError):
            return None


def parsed(data: bytes) -> Graph:
    """Raises Malformed, with a sentence whose subject is the graph."""
    try:
        return Graph.from_json(limits.json_object(data.decode(), "it"))
    except limits.TooLarge as error:
        raise limits.Malformed(f"it has {error}") from None
    except ValueError as error:
        raise limits.Malformed("it is not text" if isinstance(error, UnicodeError) else str(error)) from None
