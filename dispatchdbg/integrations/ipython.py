"""`%load_ext dispatchdbg`, and the `%%dispatchdbg` cell magic."""

import ast
import dataclasses
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import click
from IPython.core.error import UsageError as MagicError
from IPython.display import display

from dispatchdbg import api
from dispatchdbg.model.errors import DispatchdbgError
from dispatchdbg.model.options import Options
from dispatchdbg.record.callsite import cells
from dispatchdbg.record.callsite.frames import hide_our_frames
from dispatchdbg.record.recording import Recording
from dispatchdbg.report import console
from dispatchdbg.report.report import Report


def register(shell: Any) -> None:
    def dispatchdbg(line: str, cell: str) -> Any:
        """Record this cell's PyTorch ops, bisect them, and show the report.

        %%dispatchdbg [-o FILE] [--no-bisect] [--import MODULE_OR_FILE] [options of `dispatchdbg run`]
        """
        __tracebackhide__ = True
        return _run(shell, line, cell)

    shell.register_magic_function(dispatchdbg, "cell")


@contextmanager
def _as_one_line() -> Iterator[None]:
    try:
        yield
    except (DispatchdbgError, click.ClickException) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        raise MagicError(console.escaped(f"%%dispatchdbg: {message}")) from None


def _parse(line: str) -> dict[str, Any]:
    options = [
        click.Option(["--bisect/--no-bisect"], default=True),
        click.Option(["--import", "imports"], multiple=True),
    ]
    for field in dataclasses.fields(Options):
        names = [f"--{field.name.replace('_', '-')}", *["-o"] * (field.name == "output")]
        is_list = field.name in ("only", "ignore")
        options.append(click.Option(names, is_flag=field.default is False or None, default=None, multiple=is_list))
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    return click.Command(None, params=[*options], add_help_option=False).make_context("%%dispatchdbg", words).params


def _compile(shell: Any, cell: str) -> tuple[CodeType, CodeType]:
    """The statements, and the last expression. Lines are numbered as the notebook shows them, the magic's first."""
    source = "\n" * (1 + cell[: len(cell) - len(cell.lstrip())].count("\n")) + shell.transform_cell(cell)
    name = cells.register(len(shell.history_manager.input_hist_raw) - 1, source.splitlines(keepends=True))
    tree = shell.transform_ast(shell.compile.ast_parse(source, name))
    last: ast.expr = ast.Constant(None, lineno=1, col_offset=0)
    if tree.body and isinstance(tree.body[-1], ast.Expr) and not cell.rstrip().endswith(";"):
        last = tree.body.pop().value
    return shell.compile(tree, name, "exec"), shell.compile(ast.Expression(last), name, "eval")


def _execute(shell: Any, statements: CodeType, last: CodeType) -> Any:
    exec(statements, shell.user_global_ns, shell.user_ns)
    return eval(last, shell.user_global_ns, shell.user_ns)


def _run(shell: Any, line: str, cell: str) -> Any:
    code = _compile(shell, cell)
    with _as_one_line():
        given = _parse(line)
        bisects, imports = given.pop("bisect"), given.pop("imports")
        options = Options.resolve(**{name: value for name, value in given.items() if value != ()})
        recording = Recording(options, _execute.__code__).start()
    try:
        value = _execute(shell, *code)
    except BaseException as error:
        report = _conclude(recording, error, bisects and isinstance(error, Exception), imports)
        hide_our_frames(error)
        if report:
            _display_after_traceback(shell, report)
        raise
    if report := _conclude(recording, None, bisects, imports):
        display(report)
    return value


def _conclude(recording: Recording, error: BaseException | None, bisects: bool, imports: list[str]) -> Report | None:
    report = recording._close(error)
    if report and bisects:
        try:
            return api.bisect(recording.path, imports=imports)
        except DispatchdbgError as problem:
            console.warn(f"could not bisect: {problem}")
    return report


def _display_after_traceback(shell: Any, report: Report) -> None:
    def once(*_: object) -> None:
        shell.events.unregister("post_run_cell", once)
        display(report)

    shell.events.register("post_run_cell", once)
