"""dispatchdbg run"""

import atexit
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dispatchdbg.model.children import python_command
from dispatchdbg.model.errors import UsageError
from dispatchdbg.model.options import Options

if TYPE_CHECKING:
    from dispatchdbg.record.launch.script import Program
    from dispatchdbg.record.recording import Recording


@dataclass
class Launch:
    """A program that is ready to run, with its recording already started."""

    program: "Program"
    recording: "Recording"

    def execute(self) -> int:
        """The recording stops at exit, since Python first waits for the program's other threads."""
        from dispatchdbg.record.callsite.frames import hide_our_frames

        atexit.register(self.recording.stop)
        try:
            self.program.run()
        except BaseException as error:
            self.recording._note_ending(error)
            if isinstance(error, SystemExit):
                raise
            hide_our_frames(error)
            sys.excepthook(type(error), error, error.__traceback__)
            if not isinstance(error, KeyboardInterrupt):
                return 1
            self.recording.stop()  # Python forgets the interrupt if an exit handler imports a module
            sys.excepthook = lambda *_: None  # Python exits by the signal only if the exception reaches it
            raise
        return 0


class _Run(click.Command):
    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        """click drops the `--` that tells a command from a script."""
        typed = list(words)
        rest = super().parse_args(context, words)
        context.params["is_command"] = typed[: -len(context.params.get("args") or ()) - 1][-1:] == ["--"]
        return rest


@click.command(cls=_Run, context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    help="Where to write the trace; takes {rank}, {host}, {pid} and {job}.  [default: trace.arrow]",
)
@click.option(
    "--sync", is_flag=True, default=None, help="Wait after every op, so that an error raises on its own line."
)
@click.option("--shadow", is_flag=True, default=None, help="Check every op against its reference as it runs.")
@click.option(
    "--spot-check", is_flag=True, default=None, help="Check each distinct call once, and a sample of the rest."
)
@click.option("--light", is_flag=True, default=None, help="Record ops, streams and progress marks only; no replay.")
@click.option("--eager", is_flag=True, default=None, help="Turn torch.compile off while recording.")
@click.option("--check-inputs", is_flag=True, default=None, help="Find tensors that change though no op wrote them.")
@click.option("--stress", is_flag=True, default=None, help="Delay streams at random points, so that a rare race shows.")
@click.option("--stress-seed", metavar="N", help="Choose other points for --stress.  [default: 0]")
@click.option("--steps", metavar="STEPS", help="Record only these steps, such as 100-102,500-.")
@click.option("--only", metavar="OP_OR_MODULE", multiple=True, help="Check only this under --shadow or --spot-check.")
@click.option("--ignore", metavar="KIND_OP_OR_LINE", multiple=True, help="Mute such findings. A line is FILE:LINE.")
@click.option("--capture", metavar="STEP:OP", help="Store this op's inputs, however large the model is.")
@click.option("--max-size", metavar="SIZE", help="Drop the oldest ops to stay under this.  [default: 8GiB]")
@click.option("--stop-on-finding", is_flag=True, default=None, help="End the program at the first finding.")
@click.option("--hang-timeout", metavar="SECONDS", help="Report an op that takes longer than this.")
@click.option(
    "--recorder", metavar="auto|native|python", help="The C++ front end, or the dispatch mode.  [default: auto]"
)
@click.option(
    "--bisect", "then_bisect", is_flag=True, envvar="DISPATCHDBG_BISECT", help="Bisect when the program ends."
)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as in python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    script: str, args: tuple[str, ...], is_module: bool, is_command: bool, then_bisect: bool, **given: Any
) -> Launch | int:
    """Record a program, unedited. Reports go to stderr, and the exit status is the program's.

    After `--`, SCRIPT is any command, such as torchrun. Each Python process that it starts, and that runs an op, gets
    a trace.
    """
    if script.startswith("-") and script != "-":
        raise click.NoSuchOption(script)
    options = Options.resolve(**{name: value for name, value in given.items() if value != ()})
    if is_command and is_module:
        raise UsageError("-m takes a module, not a command; write: dispatchdbg run -- python -m MODULE")
    if not (is_command or is_module or Path(script).exists()) and shutil.which(script):
        raise UsageError(f"{script} is a command, not a script; write: dispatchdbg run -- {script} ...")
    if is_command or then_bisect:
        from dispatchdbg.cli.launching import launch

        if is_command:
            command = [*[sys.executable] * (script.endswith(".py") and not shutil.which(script)), script, *args]
        else:  # the program may crash, and its memory must be free for the replay
            command = python_command("dispatchdbg.cli.main", "run", *["-m"] * is_module, script, *args, isolated=False)
        return launch(command, options.output, given, is_foreign=is_command, bisect=then_bisect)
    from dispatchdbg.record.launch.script import LAUNCHER, Program
    from dispatchdbg.record.recording import Recording

    return Launch(Program(script, list(args), is_module=is_module), Recording(options, LAUNCHER, shared=True).start())
