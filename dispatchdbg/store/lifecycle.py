"""How a trace comes to be. The states, and what a reader does in each:

- `trace.arrow` is finished: it is read as it is. A journal beside it is a leftover.
- it is a stub (state live, no rows) and its writer runs. The reader converts a snapshot of the journal in a temporary
  folder.
- it is a stub and its writer is proven dead. Whoever comes first, the watcher or a reader, moves the marker buffers out
  of shared memory, writes both files, and removes the journal.
- it is a stub and neither is proven, as on another machine. The reader takes a snapshot and changes nothing, and a new
  recording takes another path. The heartbeat decides whether the snapshot is read as live or as dead.
"""

import contextlib
import errno
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dispatchdbg.model.errors import TraceError
from dispatchdbg.model.run import RunInfo, State
from dispatchdbg.store import convert, draft, liveness, schema, step_summaries
from dispatchdbg.store.container import is_replaceable, refusing, write_file
from dispatchdbg.store.draft import Draft
from dispatchdbg.store.foreign import check_journal
from dispatchdbg.store.journal import Journal, is_kept, save_marker_buffer, segment_folders
from dispatchdbg.store.locks import exclusively
from dispatchdbg.store.logs import Logs
from dispatchdbg.store.markers import MARKER_BUFFER_BYTES
from dispatchdbg.store.paths import TracePaths, shown

SHARED_MEMORY = Path("/dev/shm")


def marker_buffer_path(run: str, device: int) -> Path:
    return SHARED_MEMORY / f"dispatchdbg-{run}-{device}"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """A full disk raises OSError; a path that cannot work, TraceError."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise TraceError(f"cannot write {shown(path)}: {error.strerror}") from None


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR)) from None


def check_replaceable(paths: TracePaths) -> None:
    """Refuse a path at which a recording would move, overwrite or delete something that no recording made."""
    with refusing(paths.journal):
        check_journal(paths.journal)
    files = [paths.trace, paths.values]
    if paths.trace.exists() or paths.journal.exists():
        files += [paths.previous.trace, paths.previous.values]
    _refuse_foreign(files, paths)
    if paths.journal.exists() and not _is_journal(paths.journal):
        raise FileExistsError(errno.EEXIST, f"{shown(paths.journal)} is not a trace's journal; choose another path")


def _refuse_foreign(files: list[Path], paths: TracePaths) -> None:
    for file in files:
        if not is_replaceable(file):
            name = "it" if file == paths.trace else shown(file)
            what = (
                "a folder" if file.is_dir() else "not a dispatchdbg trace" if file.is_file() else "not a regular file"
            )
            raise FileExistsError(errno.EEXIST, f"{name} is {what}, and will not be replaced; choose another path")


def _is_journal(folder: Path) -> bool:
    try:
        if liveness.writer_of(folder) or _metadata_if_any(folder):
            return True
        return all(file.name == "alive" and not file.stat().st_size for file in folder.iterdir())
    except OSError:  # it is a file, or it was finished this instant
        return not folder.exists()


def create(paths: TracePaths, info: RunInfo) -> Journal:
    """Start a journal and write the stub. Raises as `writing` does."""
    with writing(paths.trace):
        check_replaceable(paths)
        if paths.journal.exists():
            _settle_earlier_journal(paths)
        paths.journal.mkdir()
        journal = Journal(paths.journal, liveness.claim(paths.journal))
        _keep_previous(paths)
        journal.update_metadata(**info.to_json())
        for path in draft.files_in(paths.journal):
            path.touch()
        write_file(paths.trace, "events", schema.EVENTS, info.to_json(), [], None)
    return journal


def discard_draft(journal: Path) -> None:
    for path in draft.files_in(journal):
        path.unlink(missing_ok=True)


def _settle_earlier_journal(paths: TracePaths) -> None:
    if is_recording(paths) is not False:
        raise TraceError(f"cannot write {shown(paths.trace)}: another recording is writing it; choose another path")
    if info := _metadata_if_any(paths.journal):  # it may have died before it said anything
        with contextlib.suppress(FileNotFoundError, TraceError):
            finish(paths, info.run)
    shutil.rmtree(paths.journal, ignore_errors=True)


def _keep_previous(paths: TracePaths) -> None:
    if not paths.trace.exists():
        return
    paths.trace.replace(paths.previous.trace)
    if paths.values.exists():
        paths.values.replace(paths.previous.values)
    else:
        paths.previous.values.unlink(missing_ok=True)


def is_recording(paths: TracePaths) -> bool | None:
    """None if that cannot be proven either way from here."""
    with refusing(paths.journal):
        check_journal(paths.journal)
    info = _metadata_if_any(paths.journal)
    if not (info or liveness.writer_of(paths.journal)):
        return False
    return liveness.is_written(paths.journal, info.environment.get("host") if info else None)


def note_ending(paths: TracePaths, run: str, when: float) -> None:
    with contextlib.suppress(OSError):  # a reader was quicker, or the disk is full
        if read_metadata(paths.journal).run == run:
            with (paths.journal / "facts").open("r+b") as metadata:
                metadata.seek(0, os.SEEK_END)
                metadata.write(b"\n" + json.dumps({"environment": {"ended": when}}).encode() + b"\n")


def finish(paths: TracePaths, run: str, begun: Draft | None = None) -> RunInfo | None:
    """Turn a run's journal into the trace, unless someone else just did. It is removed only once both files stand.

    The caller knows that the recording is over. If this call wrote the trace, it gives that trace's metadata.
    """

    def is_unfinished() -> bool:
        try:
            return read_metadata(paths.journal).run == run
        except FileNotFoundError:
            return False

    if not is_unfinished():
        return None
    liveness.release(paths.journal)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(exclusively(paths.journal / "finishing"))
        except FileNotFoundError:  # the last holder has removed the journal
            return None
        if not is_unfinished():
            return None
        _rescue_marker_buffers(paths.journal)
        _refuse_foreign([paths.trace, paths.values], paths)  # the program may have written there since
        if begun is None:
            discard_draft(paths.journal)  # its room is needed
        info = write_trace(paths.journal, paths, State.DIED, begun=begun)
        (paths.journal / "facts").unlink()
        shutil.rmtree(paths.journal, ignore_errors=True)
        return info


def _shared_marker_buffers(info: RunInfo) -> Iterator[tuple[int, Path]]:
    # Built from checked parts: a journal does not get to name a file.
    if re.fullmatch(r"[0-9a-f]+", info.run):
        for name in info.devices:
            if found := re.fullmatch(r"cuda:([0-9]+)", name):
                yield int(found[1]), marker_buffer_path(info.run, int(found[1]))


def _rescue_marker_buffers(journal: Path) -> None:
    for device, path in _shared_marker_buffers(read_metadata(journal)):
        if path.exists():
            save_marker_buffer(journal, device, path.read_bytes())
            path.unlink()


def read_metadata(journal: Path) -> RunInfo:
    metadata: dict[str, Any] = {}
    for line in (journal / "facts").read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # the last line may be torn
            _merge(metadata, json.loads(line))
    if "run" not in metadata:
        raise TraceError(f"{shown(journal)} is corrupt: it does not say which run it belongs to")
    return RunInfo.from_json(metadata)


def _metadata_if_any(journal: Path) -> RunInfo | None:
    try:
        info = read_metadata(journal)
    except (OSError, TraceError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return None
    return info if isinstance(info.environment, dict) else None


def _merge(metadata: dict[str, Any], more: dict[str, Any]) -> None:
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(metadata.get(key), dict) and key not in ("shadow", "failure"):
            _merge(metadata[key], value)
        elif isinstance(value, list) and key in metadata:
            metadata[key] += value
        else:
            metadata[key] = value


def read_marker_buffers(journal: Path, info: RunInfo) -> convert.MarkerBuffers:
    marker_buffers: convert.MarkerBuffers = {}
    for device, shared in _shared_marker_buffers(info):
        for path in (journal / f"board-{device}", shared):
            if path.exists() and path.stat().st_size == MARKER_BUFFER_BYTES:
                marker_buffers[f"cuda:{device}"] = np.fromfile(path, np.uint8)
    return marker_buffers


def write_trace(
    journal: Path,
    target: TracePaths,
    state_if_open: State,
    notes_if_open: Sequence[str] = (),
    begun: Draft | None = None,
) -> RunInfo:
    """Write both files from a journal, whose records are left as they are. `begun` has most of them already."""
    info = read_metadata(journal)
    if info.state == State.LIVE:
        info.state, info.notes = state_if_open, [*notes_if_open, *info.notes]
    folders = segment_folders(journal)
    if state_if_open == State.LIVE:  # all of these are held in memory, and the others may be dropped meanwhile
        folders = [folder for folder in folders if folder in folders[-2:] or is_kept(folder)]
    if folders and int(folders[-1].name) >= len(folders):  # some are missing
        info.step_summaries = step_summaries.as_text(journal, info.options["max_size"])
    logs = begun.logs if begun else Logs(lambda: folders)
    logs.follow(thoroughly=True)
    for number in logs.folders if state_if_open == State.LIVE else ():
        logs.load(number)
    devices = convert.Devices(read_marker_buffers(journal, info))
    has_values = not info.options.get("light")
    with contextlib.nullcontext(begun) if begun else Draft.beside(target, logs, has_values=has_values) as files:
        files.publish(target, info, devices)
    return info
