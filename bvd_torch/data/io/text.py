"""Text files, gzipped or not, within the limit on their size."""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ..._utils import limits


def open_text(path: Path, encoding: str | None) -> TextIO:
    """For a file that ``read_chunks`` has passed."""
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding=encoding or "utf-8-sig")
    return path.open(encoding=encoding or "utf-8-sig")


def read_chunks(path: Path, encoding: str | None) -> Iterator[str]:
    """The whole text, checked as it goes."""
    too_large = f"{path} holds more than the limit of 1 GiB of text; save it as Parquet, or use a part of it"
    if path.stat().st_size > limits.TEXT_BYTES:
        raise ValueError(too_large)
    length = 0
    try:
        with open_text(path, encoding) as file:
            while chunk := file.read(2**16):
                length += len(chunk)
                if length > limits.TEXT_BYTES:
                    raise ValueError(too_large)
                if "\0" in chunk:
                    raise ValueError(
                        f"{path} is not text, or needs its encoding, such as utf-16-le, in encoding= (--encoding)"
                    )
                yield chunk
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from error
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} is not {encoding or 'UTF-8'} text ({getattr(error, 'reason', error)}); name its encoding, such "
            "as cp1252 or utf-16, with encoding= (--encoding)"
        ) from error


def read_text(path: Path, encoding: str | None) -> str:
    return "".join(read_chunks(path, encoding))
