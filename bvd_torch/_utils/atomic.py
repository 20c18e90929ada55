"""Files that are written whole or not at all."""

from __future__ import annotations

import glob
import os
import uuid
from pathlib import Path

_NAME_LENGTH = 150


def write_atomically(path: Path, content: bytes) -> None:
    """A reader, or a crash, sees the old file or the new one and never part of either."""
    temporary = path.with_name(f".{path.name[:_NAME_LENGTH]}.{uuid.uuid4().hex[:12]}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error
    finally:
        if temporary.exists():
            temporary.unlink()
    if os.name == "posix":  # the rename itself lasts only once the folder is synced
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove_leftovers(path: Path) -> None:
    """The temporary files of processes that were killed while they wrote ``path``."""
    for leftover in path.parent.glob(f".{glob.escape(path.name[:_NAME_LENGTH])}.*.tmp"):
        leftover.unlink(missing_ok=True)
