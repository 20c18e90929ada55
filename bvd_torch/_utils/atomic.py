"""Files that are written whole or not at all."""

from __future__ import annotations

import errno
import os
import uuid
from pathlib import Path

_NAME_LENGTH = 150


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that a reader, or a crash, sees the old one or the new one and never part of either."""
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
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EBADF):  # how some file systems say that they cannot
                raise
        finally:
            os.close(folder)


def leftovers_in(folder: Path) -> dict[Path, list[Path]]:
    """Find the temporary files that killed processes left in a folder, by the file that each was to become."""
    found: dict[Path, list[Path]] = {}
    for leftover in folder.glob(".*.*.tmp"):
        name = leftover.name[1:].rsplit(".", 2)[0]
        found.setdefault(folder / name, []).append(leftover)
    return found
