"""The child process of a replay. It takes requests on stdin and reports on stdout, a JSON line at a time.

Any op may kill it, so it says what it is about to do. The last message for a request holds `answer` or `refused`.
"""

import json
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from dispatchdbg.model.children import keep_pandas_out
from dispatchdbg.model.errors import DispatchdbgError, describe
from dispatchdbg.model.events import Event, Progress, Status

if TYPE_CHECKING:
    from dispatchdbg.replay.setup import Setup
    from dispatchdbg.store.reader import Trace

Send = Callable[..., None]
PATIENCE_S = 30


def main(setup: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    requests, channel = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    # Imported code and kernels must neither read the requests nor print into the channel.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def send(**message: Any) -> None:
        if "answer" in message:
            sys.stdout.flush()
        channel.write(json.dumps(message) + "\n")

    try:
        _serve(requests, send, **json.loads(setup))
    except DispatchdbgError as error:
        send(refused=str(error), kind=type(error).__name__)
    os._exit(0)  # tearing down a dead context can hang


def _serve(
    requests: Iterable[str],
    send: Send,
    path: str,
    device: str | None,
    imports: list[str],
    exhaustive: bool,
    guarded: bool,
    ignore: list[str],
    search_path: list[str],
) -> None:
    if not imports:
        keep_pandas_out()
    sys.path += [folder for folder in search_path if folder not in sys.path]
    from dispatchdbg.analysis import muting
    from dispatchdbg.replay.setup import Setup
    from dispatchdbg.replay.strays.patrol import Patrol
    from dispatchdbg.replay.trials.bench import Bench
    from dispatchdbg.store.reader import Trace

    trace = Trace(path)
    muting.extend(trace.info, ignore)
    bench = Bench(trace, send)  # before the imports, which may change torch's settings
    patrol = Patrol(trace, send) if guarded else None  # and which may start CUDA
    setup = Setup(trace.info, device, imports, exhaustive)
    warnings.simplefilter("ignore")
    handlers: dict[str, Callable[..., Any]] = {
        "replay": lambda **span: _replay(trace, setup, send, span),
        "unwritten": lambda **arguments: _follow_unwritten(trace, setup, send, **arguments),
        "take": lambda **arguments: bench.take(setup, **arguments),
        "attempt": bench.attempt,
        "write": bench.write,
    }
    if patrol:
        setup.forced_flags = patrol.forced_flags
        handlers["sweep"] = lambda **arguments: patrol.sweep(setup, **arguments)
        handlers["probe"] = lambda **arguments: patrol.probe(setup, bench.case, **arguments)
    for line in requests:
        arguments = json.loads(line)
        send(answer=handlers[arguments.pop("request")](**arguments))


def _follow_unwritten(trace: "Trace", setup: "Setup", send: Send, symptoms: list[int], stop: int) -> None:
    from dispatchdbg.replay.unwritten.follow import follow
    from dispatchdbg.replay.unwritten.tally import Tally

    tally = Tally(trace, symptoms, lambda changed: send(**changed.to_json()))
    try:
        follow(trace, setup, tally, stop)
    except DispatchdbgError:
        raise
    except Exception as error:
        send(failure=describe(error))
    send(**tally.to_json())


def _replay(trace: "Trace", setup: "Setup", send: Send, span: dict[str, int]) -> None:
    from dispatchdbg.replay.engine import Engine
    from dispatchdbg.replay.player import DeviceDied

    send(standing_in=sorted(setup.standing_in), differences=setup.differences)
    told: tuple[int, ...] = ()
    alarm: threading.Timer | None = None

    def tell(**more: Any) -> None:
        send(conclusions=engine.conclusions.to_json(), outcomes=engine.outcomes, causes=engine.causes, **more)

    def give_up() -> None:
        send(overdue=PATIENCE_S)
        os._exit(0)

    def reached(event: Event, running: bool) -> None:
        nonlocal told, alarm
        if alarm:
            alarm.cancel()
        # An op that never finished in the run may have been killed for hanging.
        if running and (event.status == Status.RUNNING or event.progress == Progress.STARTED):
            alarm = threading.Timer(PATIENCE_S, give_up)
            alarm.start()
        found = engine.conclusions
        growing = (found.findings, found.notes, found.coverage.unchecked, engine.outcomes, engine.causes)
        news = tuple(len(part) for part in growing)
        if news != told:
            told = news
            tell()
        send(at=event.index, running=running, **({"counts": found.coverage.counts()} if running else {}))

    engine = Engine(trace, setup, reached)
    try:
        engine.run(**span)
    except DeviceDied as error:
        tell(device_error=str(error), divergences=engine.divergences)
    except DispatchdbgError:
        raise
    except Exception as error:
        tell(failure=describe(error), running=False)
        if os.environ.get("PYTHONDEVMODE"):
            raise
    else:
        tell(finished=True, divergences=engine.divergences)
