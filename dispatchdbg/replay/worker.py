"""The entry point of the worker process. It reads requests on stdin and writes messages on stdout, as JSON lines.

Any op may kill the process, so it reports each op before running it. The last message for a request holds `answer`
or `refused`.
"""

import gc
import json
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

from dispatchdbg.model.children import keep_pandas_out
from dispatchdbg.model.errors import DispatchdbgError, describe
from dispatchdbg.replay.ipc.messages import Send, WorkerConfig

if TYPE_CHECKING:
    from dispatchdbg.replay.runtime.setup import Setup
    from dispatchdbg.replay.values.worker import ValuesWorker
    from dispatchdbg.store.reader import Trace


def main(config: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    requests, channel = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    # Imported code and kernels must neither read the requests nor print into the channel.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def send(**message: Any) -> None:
        if "answer" in message:
            sys.stdout.flush()
        channel.write(json.dumps(message) + "\n")

    try:
        _serve(requests, send, WorkerConfig(*json.loads(config)))
    except DispatchdbgError as error:
        send(refused=str(error), kind=type(error).__name__)
    os._exit(0)  # tearing down a dead context can hang


def _serve(requests: Iterable[str], send: Send, config: WorkerConfig) -> None:
    gc.disable()  # what the imports make stays alive
    if not config.imports:
        keep_pandas_out()
    sys.path += [folder for folder in config.search_path if folder not in sys.path]
    from dispatchdbg.analysis import muting
    from dispatchdbg.replay.backward import worker as backward
    from dispatchdbg.replay.isolate.worker import IsolateWorker
    from dispatchdbg.replay.memcheck.worker import MemcheckWorker
    from dispatchdbg.replay.narrow import nonfinite
    from dispatchdbg.replay.numerics.worker import ReplayWorker
    from dispatchdbg.replay.repro import confirmation, script
    from dispatchdbg.replay.runtime.setup import Setup
    from dispatchdbg.store.reader import Trace

    trace = Trace(config.path)
    muting.extend(trace.info, config.ignore)
    # These two come before Setup runs the user's imports, which may change torch's settings or start CUDA.
    isolated = IsolateWorker(trace, send)
    memcheck = MemcheckWorker(trace, send) if config.guarded else None
    # Freezing keeps torch's objects out of every full collection. It must come before the user's imports, since their
    # Triton kernels are found through `gc.get_objects`, which leaves frozen objects out.
    gc.freeze()
    gc.enable()
    setup = Setup(trace.info, config.device, config.imports, config.exhaustive)
    warnings.simplefilter("ignore")
    replaying = ReplayWorker(trace, setup, send)
    handlers: dict[str, Callable[..., Any]] = {
        "replay": replaying.replay,
        "release": replaying.release,
        "initcheck": partial(_initcheck, trace, setup, send),
        "backward": partial(backward.check, trace, setup),
        "load": partial(isolated.load, setup),
        "attempt": isolated.attempt,
        "write": partial(script.write, isolated),
        "confirm": partial(confirmation.write, isolated, setup),
    }
    regions = _RegionRequests(trace, setup, send, isolated.default_flags)
    handlers |= {"region": regions.serve, "nonfinite": partial(nonfinite.locate, trace, setup)}
    values = cache(partial(_values_worker, trace, setup))
    handlers["values"] = lambda **arguments: values().serve(**arguments)
    if memcheck:
        setup.forced_flags = memcheck.forced_flags
        handlers["sweep"] = partial(memcheck.sweep, setup)
        handlers["probe"] = lambda **arguments: memcheck.probe(setup, isolated.case, **arguments)
    for line in requests:
        arguments = json.loads(line)
        send(answer=handlers[arguments.pop("request")](**arguments))


class _RegionRequests:
    """Its handlers import torch's compiler, which takes seconds, so that waits for the first request."""

    def __init__(self, trace: "Trace", setup: "Setup", send: Send, defaults: dict[str, Any]) -> None:
        self._arguments, self._defaults = (trace, setup, send), defaults

    @cached_property
    def _handlers(self) -> dict[str, Callable[..., Any]]:
        from dispatchdbg.replay.narrow.worker import RegionWorker
        from dispatchdbg.replay.repro import region_script

        worker = RegionWorker(*self._arguments)
        handlers = {
            method.__name__: method
            for method in (worker.load, worker.attempt, worker.outputs, worker.place, worker.stale, worker.suspects)
        }
        return handlers | {"write": partial(region_script.write, worker, self._defaults)}

    def serve(self, method: str, **arguments: Any) -> Any:
        return self._handlers[method](**arguments)


def _values_worker(trace: "Trace", setup: "Setup") -> "ValuesWorker":
    from dispatchdbg.replay.values.worker import ValuesWorker

    return ValuesWorker(trace, setup)


def _initcheck(trace: "Trace", setup: "Setup", send: Send, symptoms: list[int], stop: int) -> None:
    from dispatchdbg.replay.initcheck.collector import Collector
    from dispatchdbg.replay.initcheck.taint import track

    collector = Collector(trace, symptoms, lambda changed: send(**changed.to_json()))
    try:
        track(trace, setup, collector, stop)
    except DispatchdbgError:
        raise
    except Exception as error:
        send(failure=describe(error))
    send(**collector.to_json())
