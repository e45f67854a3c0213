"""Compilation: keeping each graph that Inductor is given, and the option `eager`, which turns compilation off."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.errors import describe
from dispatchdbg.ops.arguments import Undecodable
from dispatchdbg.record.callsite import frames, graph_nodes
from dispatchdbg.record.hooks.dispatch_mode import RecordingMode
from dispatchdbg.record.hooks.front_end import FrontEnd
from dispatchdbg.regions.region import Region


class InductorHooks:
    """Inductor's caches lie inside the function that this hooks, so a warm one makes no difference."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end, self._has_warned = front_end, False
        self._compiles_under_mode = False  # dynamo holds a lock while it compiles
        self._is_compiling = False
        self._graphs = 0  # that Inductor has been given
        self._noted_back_ends = {"eager"}  # which runs the graph as it is. `cond` and flex attention use it

    def graph_compiled(self, original: Callable[..., Any], module: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The graph is worked out afterwards, so that doing so cannot change what is generated."""
        from dispatchdbg import compiler_compat

        session = self._front_end.session
        self._graphs += 1
        is_wanted = session.active and not (self._is_compiling or session.options.light)
        if not (is_wanted and compiler_compat.is_compiling_a_frame()):
            return original(module, inputs, *args, **kwargs)
        is_whole = compiler_compat.is_whole_graph_of_frame(module.graph)
        pristine, self._is_compiling = copy.deepcopy(module.graph), True  # Inductor's passes change it
        try:
            compiled = original(module, inputs, *args, **kwargs)
        finally:
            self._is_compiling = False
        region = _captured(module, pristine, inputs, kwargs.get("config_patches") or {})
        if not is_whole:
            region.impurity = "its graph was split or rewritten, as DDP does for its buckets"
        return _announcing(region, compiled)

    def other_back_end_called(self, original: Callable[..., Any], back_end: Any, *args: Any, **kwargs: Any) -> Any:
        """Unless it passes the graph on to Inductor, it makes no region, and a miscompile would pass in silence."""
        before, session = self._graphs, self._front_end.session
        compiled = original(back_end, *args, **kwargs)
        if session.active and self._graphs == before and (name := back_end.compiler_name) not in self._noted_back_ends:
            self._noted_back_ends.add(name)
            note = (
                f"torch.compile used the back end {name[:80]}. The ops that it runs are recorded, but only Inductor's "
                "code is compared with its graph. To look for a miscompile, `diff` this trace with one of `run --eager`"
            )
            with session.guarded():
                session.journal.update_metadata(notes=[note])
        return compiled

    @contextmanager
    def compilation_began(self, original: Callable[[], Any]) -> Iterator[None]:
        """`original` takes every mode off the stack, so this is the last moment to see whether ours is on it."""
        outer, self._compiles_under_mode = self._compiles_under_mode, self._front_end.is_on_here()
        try:
            with original():
                yield
        finally:
            self._compiles_under_mode = outer

    def guards_built(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Guards hold only under the dispatch keys that they were built with, so an idle mode stands in for ours."""
        with RecordingMode() if self._compiles_under_mode else nullcontext():
            original(*args, **kwargs)

    def compiler_entered(self, original: Callable[[Any], Any], callback: Any) -> Any:
        """For a torch that cannot compile under a mode. With no callback, a function is compiled after the trace."""
        if not torch_compat.would_compile(chosen := original(callback)):
            return chosen
        if not self._has_warned:
            self._has_warned = True
            with self._front_end.session.guarded():
                self._front_end.session.warn(
                    f"torch.compile ran eager, since torch {torch.__version__} cannot compile while it is recorded; "
                    "recording compiled code needs torch 2.9"
                )
        return None

    @contextmanager
    def with_dynamo(self, original: Callable[[], Any]) -> Iterator[None]:
        """`cond` and its like need dynamo to find what their functions close over. It generates no kernels for them."""
        with torch.compiler.set_stance("default"), original():
            yield


def _captured(module: Any, pristine: Any, inputs: Any, options: dict[str, Any]) -> Region:
    from dispatchdbg import compiler_compat
    from dispatchdbg.regions import capture, settings

    region = Region()
    try:
        region.graph, region.captured = capture.from_dynamo(module, pristine, inputs, graph_nodes.site_of)
        region.graph.compiler, region.graph.custom_passes = settings.compiler_options(options)
        region.sources = frames.sources_of(frame for site in region.graph.sites for frame in site.stack)
        region.code, region.impurity = compiler_compat.frame_being_compiled()
        region.check_size()
    except Exception as error:  # the region is then recorded with no graph
        return Region(refusal=str(error) if isinstance(error, Undecodable) else f"tracing it raised {describe(error)}")
    return region


def _announcing(region: Region, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """It outlives the recording, so at each call it looks for one."""

    def call(*args: Any) -> Any:
        if torch_compat.is_tracing():  # DDP calls each part of a graph on fake tensors, to compile the next
            return compiled(*args)
        if (front_end := FrontEnd.current) and front_end.is_recording_here() and not front_end.session.options.light:
            return front_end.region_called(region, compiled, args)
        return compiled(*args)

    # Dynamo's own marks would have it call the wrapped function in this one's place.
    vars(call).update({name: value for name, value in getattr(compiled, "__dict__", {}).items() if name[0] != "_"})
    torch_compat.hide_from_dynamo(call)
    return call
