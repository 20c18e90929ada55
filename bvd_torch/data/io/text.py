"""Delimited text as rows of cells."""

from __future__ import annotations

import csv
import gzip
import io
import zlib
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ..._utils import limits

# In the order that settles a tie: a comma may also be a decimal mark.
SEPARATORS = "\t;|,"
SAMPLE = 500


@dataclass(frozen=True)
class Grid:
    """The rows that are not blank, with the line on which each starts. A spreadsheet has no ``separator``."""

    source: str
    rows: list[list[str]]
    lines: list[int]
    separator: str = ""


def read_text(path: Path, encoding: str | None) -> str:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        try:
            content = b"" if path.stat().st_size > limits.TEXT_BYTES else file.read(limits.TEXT_BYTES + 1)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is not a whole gzip file: {error}") from error
    if max(len(content), path.stat().st_size) > limits.TEXT_BYTES:
        raise ValueError(f"{path} holds more than the limit of 1 GiB of text; save it as Parquet, or use a part of it")
    try:
        text = content.decode(encoding or "utf-8-sig")
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} is not {encoding or 'UTF-8'} text ({error}); name its encoding, such as cp1252 or utf-16, "
            "with encoding= (--encoding)"
        ) from error
    if "\0" in text:
        raise ValueError(f"{path} is not text, or needs its encoding, such as utf-16-le, in encoding= (--encoding)")
    return text


def read_delimited(path: Path, separator: str | None, encoding: str | None) -> Grid:
    text = read_text(path, encoding)
    if separator is None:
        separator = _find_separator(text[: 2**22])
    elif len(separator := "\t" if separator in ("tab", "\\t") else separator) != 1:
        raise ValueError(f"separator must be one character, or 'tab', not {separator!r}")
    if separator != " ":
        limits.check_cells(text.count(separator) + text.count("\n"), limits.TEXT_CELLS, path)
    grid = Grid(str(path), [], [], separator)
    lines = io.StringIO(text, newline=None)
    source = (line.strip() + "\n" for line in lines) if separator == " " else lines
    reader, line = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                grid.rows.append(cells)
                grid.lines.append(line)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {line} of {path} has a quote that is not closed, or text after one ({error})"
        ) from error
    return grid


def _find_separator(sample: str) -> str:
    """The one that cuts the most lines into equally many cells."""

    def agreeing(separator: str) -> int:
        reader = csv.reader(io.StringIO(sample, newline=None), delimiter=separator, skipinitialspace=True)
        try:
            widths = Counter(len(row) for row in islice(filter(any, reader), SAMPLE))
        except csv.Error:
            return 0
        width, count = max(widths.items(), key=lambda pair: pair[::-1], default=(0, 0))
        return count if width > 1 else 0

    counts = {separator: agreeing(separator) for separator in SEPARATORS}
    # A title may happen to have as many commas as a row has decimal commas.
    return next((mark for mark in SEPARATORS if counts[mark] > 0.7 * max(counts.values())), ",")
