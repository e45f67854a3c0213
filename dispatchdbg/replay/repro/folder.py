"""The output folder. Only files that an earlier repro wrote, and nobody changed since, are ever replaced."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dispatchdbg.model.errors import UsageError
from dispatchdbg.store.paths import shown

SCRIPT = "repro.py"
DATA = "repro-{}.bin"
_MANIFEST = ".dispatchdbg-repro.json"  # each file's hash


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _contents(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name == SCRIPT or path.match(DATA.format("*"))]


def _manifest(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / _MANIFEST).read_text()))
    except (OSError, ValueError, TypeError):
        return {}


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write to {shown(folder)}: {error.strerror}") from None


def check(folder: Path) -> None:
    """Refuse a folder in which a repro would replace someone's work."""
    with _explained(folder):
        if not next(path for path in (folder, *folder.absolute().parents) if path.exists()).is_dir():
            raise UsageError(f"cannot write to {shown(folder)}: it is not a folder")
        receipt = _manifest(folder)
        for path in _contents(folder) if folder.exists() else ():
            if path.is_symlink() or not path.is_file() or receipt.get(path.name) != _hash(path):
                raise UsageError(f"{shown(path)} is in the way, and is not as repro left it: choose another folder")


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write in. What is written there takes the place of the earlier repro."""
    with _explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        stage = Path(tempfile.mkdtemp(prefix=".repro-", dir=folder)).absolute()
    try:
        yield stage
        check(folder)
        with _explained(folder):
            (stage / _MANIFEST).write_text(json.dumps({path.name: _hash(path) for path in _contents(stage)}))
            for path in _contents(folder):
                path.unlink()
            for path in list(stage.iterdir()):
                path.replace(folder / path.name)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
