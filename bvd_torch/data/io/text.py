"""Text files: opening them, gzipped or not, and finding the separator and the quotes of delimited ones."""

from __future__ import annotations

import csv
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from ..._utils import limits
from ..numerals import as_number

# In the order that settles a tie: a comma may also be a decimal mark.
_SEPARATORS = "\t;|,"
_OTHER_SPACE = re.compile(r"[^\S\n ]")
_SPARSE_ROW = re.compile(r"#.*\s*|\s*[-+\d.,eE]+(?:\s+(?:\d+|qid):[-+\d.eE]+)*\s*(?:#.*\s*)?")
_SINGLE_QUOTED = re.compile(r"(?:^|[\s,;|])'[^'\n]+'(?=$|[\s,;|])")


def open_text(path: Path, encoding: str | None) -> TextIO:
    """Open a file that ``read_chunks`` has passed."""
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding=encoding or "utf-8-sig")
    return path.open(encoding=encoding or "utf-8-sig")


def read_chunks(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield the whole text, and check it as it goes."""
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


@dataclass(frozen=True)
class Dialect:
    """The separator " " stands for any run of white space. Without a ``quote``, quotation marks are text."""

    separator: str
    quote: str | None = '"'
    escape: str | None = None

    def reader(self, lines: Iterable[str], *, strict: bool = False) -> Any:
        if self.separator == " ":
            lines = (plain_spaces(line).strip() + "\n" for line in lines)
        return csv.reader(
            lines,
            delimiter=self.separator,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=self.escape,
            skipinitialspace=True,
            strict=strict,
        )

    def clean(self, cell: str) -> str:
        """Strip the space around a cell, and the other kind of quotes, as in Python's ``'a', "it's"``."""
        cell = cell.strip()
        other = "'" if self.quote == '"' else '"'
        quoted = len(cell) > 1 and cell[0] == cell[-1] == other and cell.count(other) == 2
        return cell[1:-1].strip() if quoted else cell


def plain_spaces(text: str) -> str:
    return _OTHER_SPACE.sub(" ", text)


def find_dialect(lines: Sequence[str], separator: str | None) -> Dialect:
    """Find the dialect that cuts the most of a file's first lines into equally many cells."""
    separator = "\t" if separator in ("tab", "\\t") else separator
    if separator is not None and len(separator) != 1:
        raise ValueError(f"separator must be one character, or 'tab', not {separator!r}")
    text = "".join(lines)
    if all(map(_SPARSE_ROW.fullmatch, lines)) and len(re.findall(r"\s\d+:", text)) > len(lines):
        raise ValueError(
            "the file has rows of index:value pairs, as LIBSVM writes them; read it with scikit-learn's "
            "load_svmlight_file, and give x.toarray() and y to Data.split"
        )

    def quoting(mark: str) -> tuple[Dialect, int]:
        double = Dialect(mark)
        count = _count_agreeing(lines, double) if mark in text or mark == " " else 0
        if "'" in text and _SINGLE_QUOTED.search(text):
            single = Dialect(mark, "'", "\\" if "\\'" in text else None)
            single_count = _count_agreeing(lines, single, strict=True)
            if single_count > count or (single_count == count > 0 and '"' not in text):
                return single, single_count
        return double, count

    if separator is not None:
        return quoting(separator)[0]
    found = [quoting(mark) for mark in _SEPARATORS]
    # A title may happen to have as many commas as a row has decimal commas.
    enough = 0.7 * max(count for _, count in found)
    best, count = next((pair for pair in found if pair[1] > enough), (Dialect(","), 0))
    if best.separator == "\t" or not count:
        spaced, spaced_count = quoting(" ")
        rows = [line for line in lines if line.strip()]
        if spaced_count >= max(count, 0.7 * len(rows)) and _is_aligned(rows, best, spaced_count > count):
            return spaced
    return best


def _count_agreeing(lines: Sequence[str], dialect: Dialect, *, strict: bool = False) -> int:
    try:
        widths = Counter(map(len, filter(any, dialect.reader(lines, strict=strict))))
    except csv.Error:
        return 0
    width, count = max(widths.items(), key=lambda pair: pair[::-1], default=(0, 0))
    return count if width > 1 else 0


def _is_aligned(rows: Sequence[str], dialect: Dialect, more_regular: bool) -> bool:
    """Tell whether white space separates the cells.

    Single spaces are as likely within a cell. Padding tells, and so do several numbers in what would be one cell.
    """
    if more_regular and any(re.search(r"\S\s\s+\S", row) for row in rows):
        return True

    def several_numbers(cell: str) -> bool:
        return as_number(cell.strip()) is None and sum(as_number(part) is not None for part in cell.split()) > 1

    last = rows[-10:]
    return 2 * sum(any(map(several_numbers, row.split(dialect.separator))) for row in last) > len(last)
