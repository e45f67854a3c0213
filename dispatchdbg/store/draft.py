"""Both files of a trace, while they are being written."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from dispatchdbg.model.run import RunInfo
from dispatchdbg.store.blocks import BlockFile
from dispatchdbg.store.convert import Devices
from dispatchdbg.store.logs import Logs
from dispatchdbg.store.paths import TracePaths
from dispatchdbg.store.row_draft import RowDraft
from dispatchdbg.store.value_draft import ValueDraft


def files_in(journal: Path) -> tuple[Path, Path]:
    """Of the watcher's draft. The recorder makes both, so that none can appear while the journal is removed."""
    return journal / "draft-rows", journal / "draft-values"


class Draft:
    """Only the process that wrote a draft knows what lies where in it. To any other, its files are of no use."""

    def __init__(self, logs: Logs, rows: Path, values: Path | None) -> None:
        self.logs, self.rows = logs, RowDraft(rows, logs)
        self.values = ValueDraft(values, logs.list_folders) if values else None

    @classmethod
    @contextlib.contextmanager
    def beside(cls, target: TracePaths, logs: Logs, *, has_values: bool) -> Iterator[Self]:
        """One that is written all at once."""
        rows, values = (path.with_name(f".{path.name}.{os.getpid()}.partial") for path in (target.trace, target.values))
        with contextlib.ExitStack() as cleanup:
            for path in (rows, values)[: 1 + has_values]:
                path.unlink(missing_ok=True)  # it could be a link
                cleanup.callback(path.unlink, missing_ok=True)
                path.touch(exist_ok=False)
            yield cleanup.enter_context(contextlib.closing(cls(logs, rows, values if has_values else None)))

    def publish(self, target: TracePaths, info: RunInfo, devices: Devices) -> None:
        """Write what is left, and put both files in place. The trace goes last, since it says that both stand."""
        self.rows.complete(info, devices)
        if self.values:
            self.values.complete(info.run)
            self.values.file.path.replace(target.values)
        self.rows.file.path.replace(target.trace)

    @property
    def _files(self) -> list[BlockFile]:
        return [self.rows.file, *([self.values.file] if self.values else [])]

    def empty(self) -> None:
        """Give the room of its files back, unless they are in place already."""
        for file in self._files:
            file.empty()

    def close(self) -> None:
        for file in self._files:
            file.close()
