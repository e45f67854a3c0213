"""dispatchdbg show"""

import itertools
import re
import sys
from typing import TYPE_CHECKING

import click

from dispatchdbg.model.errors import UsageError
from dispatchdbg.report import console

if TYPE_CHECKING:
    from dispatchdbg.analysis.filters import Tests
    from dispatchdbg.store.reader import Trace

LAST_OPS = 20
_PAGE = 500


@click.command()
@click.argument("path", metavar="TRACE", required=False)
@click.option(
    "--op", metavar="N|NAME", help="Show op N and where its inputs came from, or list ops by name: mm, 'conv*', '*'."
)
@click.option("--module", metavar="NAME", help="List the ops in this module and those inside it: layers.3, '*attn'.")
@click.option("--step", metavar="N|N-M", help="List the ops of these steps.")
@click.option("--stream", metavar="HANDLE", help="List the ops on this stream; 0 is the default one.")
@click.option("--file", metavar="FILE[:LINE]", help="List the ops called from this file, or this line of it.")
@click.option("--values", is_flag=True, help="With --op N: rebuild its tensors by replay, and summarize them.")
@click.option("--device", metavar="D", help="With --values: replay there, and not on the recorded device.")
@click.option("--import", "imports", metavar="MODULE_OR_FILE", multiple=True, help="With --values: import this first.")
@click.option("--memory", is_flag=True, help="Show the tensors alive at the peak, by the line that made them.")
@click.option(
    "--history", metavar="[PATTERN]", is_flag=False, flag_value="*",
    help="Show the loss, parameters, gradients and module outputs by step, or some: loss, gradient, layers.3.",
)  # fmt: skip
def show(
    path: str | None, op: str | None, values: bool, device: str | None, imports: tuple[str, ...], memory: bool,
    history: str | None, **others: str | None,
) -> int:  # fmt: skip
    """Summarize a trace, list the ops that pass every filter given, or show one op."""
    from dispatchdbg.analysis import filters
    from dispatchdbg.store.reader import Trace

    if path is None and history not in (None, "*"):  # `show --history TRACE`
        path, history = history, "*"
    if path is None:
        raise click.MissingParameter(param_hint="'TRACE'", param_type="argument")
    index = int(op) if op and re.fullmatch(r"-?[0-9]{1,30}", op) else None
    tests = filters.parse(op if index is None else None, **others)
    if tests and index is not None:
        raise UsageError(f"--op {op} shows one op, so it takes no filter")
    if (values and index is None) or ((device or imports) and not values):
        raise UsageError("--values needs one op's index, as --op N; --device and --import need --values")
    if memory and (tests or index is not None):
        raise UsageError("--memory shows the whole run, so it takes no filter and no --op")
    if history is not None and (tests.keys() - {"step"} or op or memory):
        raise UsageError("--history takes only a pattern and --step, as in: --history layers.3 --step 100-200")
    trace = Trace(path)
    if trace.truncated:
        console.warn(f"{path} is truncated: it holds {len(trace):,} of {trace.info.rows:,} events")
    with trace.on_trust():
        if history is not None:
            from dispatchdbg.cli import show_history

            show_history.show(trace, history, filters.step_range(others["step"] or "0-"))
        elif memory:
            from dispatchdbg.cli import show_memory

            console.write(show_memory.lines(trace), sys.stdout)
        elif values and index is not None:
            from dispatchdbg.cli import show_values

            show_values.show(trace, index, device, imports)
        elif index is not None:
            _one_op(trace, index)
        elif tests:
            _listing(trace, tests)
        else:
            _summary(trace, path)
    return 0


def _one_op(trace: "Trace", index: int) -> None:
    from dispatchdbg.analysis import flow
    from dispatchdbg.model.events import Kind
    from dispatchdbg.report import listing

    event = trace.event(index)
    shown = enumerate(event.inputs[: listing.MOST_TENSORS] if event.kind != Kind.VALUE else ())
    origins = {position: flow.origin_of(trace, event, ref) for position, ref in shown}
    console.write(listing.detail_lines(event, trace, origins), sys.stdout)


def _listing(trace: "Trace", tests: "Tests") -> None:
    from dispatchdbg.analysis.filters import ops_passing
    from dispatchdbg.report import listing, text

    events, table, count = ops_passing(trace, tests), listing.OpTable(console.width_of(sys.stdout)), 0
    while page := list(itertools.islice(events, _PAGE)):
        if not console.write(table.lines(page), sys.stdout):
            return
        count += len(page)
    console.show([[(f"{text.counted(count, 'op')} passed the filters", "")]])


def _summary(trace: "Trace", path: str) -> None:
    from dispatchdbg.analysis import progress
    from dispatchdbg.analysis.filters import ops_passing
    from dispatchdbg.model.run import State
    from dispatchdbg.report import listing, text

    events = list(itertools.islice(ops_passing(trace, {}, backward=True), LAST_OPS))[::-1]
    lines = listing.summary_lines(trace)
    doing = progress.streams(trace) if trace.info.state in (State.LIVE, State.DIED) else {}
    if doing:
        lines += [[], *(console.labelled(who, "bold", what) for who, what in doing.items())]
    if trace.info.state == State.LIVE and events and not any(who.startswith("thread ") for who in doing):
        idle = f"no thread is in an op; the last was {events[-1].name} ({events[-1].place})"
        stuck = "if that does not change, it waits between ops, as for a queue, a lock or a GPU; py-spy shows where"
        lines += [[], console.note_line(idle), console.help_line(stuck)]
    if events:
        table = listing.OpTable(console.width_of(sys.stdout))
        lines += [[], [(f"the last {text.counted(len(events), 'op')}:", "")], *table.lines(events)]
    console.write([*lines, console.labelled("next", "bold", text.command("bisect", path))], sys.stdout)
