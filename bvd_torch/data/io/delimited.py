"""Delimited text. Its first rows show the dialect and the layout, and pandas parses the body."""

from __future__ import annotations

import csv
import gzip
import io
import re
import warnings
import zlib
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from ..._utils import limits
from ..cells import MISSING, as_number, find_decimal, vote_decimal
from .sheet import SAMPLE, Layout, Row, Sheet, find_layout, fit_row, is_filled

# In the order that settles a tie: a comma may also be a decimal mark.
_SEPARATORS = "\t;|,"
_OTHER_SPACE = re.compile(r"[^\S\n ]")
_SPARSE_ROW = re.compile(r"#.*\s*|\s*[-+\d.,eE]+(?:\s+(?:\d+|qid):[-+\d.eE]+)*\s*(?:#.*\s*)?")
_SINGLE_QUOTED = re.compile(r"(?:^|[\s,;|])'[^'\n]+'(?=$|[\s,;|])")
# Digits that a float would not give back, as in 007 or a long id, stay text.
_PLAIN_NUMBER = re.compile(r"(?!0\d+$|\d{16,}$)[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_NEGATIVE_ZERO = re.compile(r"-0+[^.\d]")


@dataclass(frozen=True)
class TextOptions:
    """The options of ``datasets.table`` for what a file may not show."""

    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    missing: Collection[str] = MISSING


def read_delimited(path: Path, name: str | None, options: TextOptions) -> Sheet:
    """Read a delimited file as a sheet. ``name`` is that of a column, which shows the header wherever it stands."""
    length = 0
    has_quotes = False
    for chunk in read_chunks(path, options.encoding):
        length += len(chunk)
        has_quotes = has_quotes or '"' in chunk or "'" in chunk
    lines = _first_lines(path, options.encoding)
    dialect = _find_dialect(lines, options.separator)
    if dialect.separator != " " and length > limits.TEXT_CELLS:
        cells = sum(chunk.count(dialect.separator) + chunk.count("\n") for chunk in read_chunks(path, options.encoding))
        limits.check_cells(cells, limits.TEXT_CELLS, path)
    unquoted = _Dialect(dialect.separator, None)
    try:
        return _File(path, options, dialect if has_quotes else unquoted).read(len(lines), name)
    except ValueError as error:
        if not (dialect.separator == "\t" and isinstance(error.__cause__, csv.Error)):
            raise
    # Most programs write tab-separated text without any quoting.
    return _File(path, options, unquoted).read(len(lines), name)


def read_chunks(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield the whole text of a file, gzipped or not, and refuse what is no text or too much."""
    too_large = f"{path} holds more than the limit of 1 GiB of text; save it as Parquet, or use a part of it"
    if path.stat().st_size > limits.TEXT_BYTES:
        raise ValueError(too_large)
    length = 0
    try:
        with _open(path, encoding) as file:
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


def _open(path: Path, encoding: str | None) -> TextIO:
    """Open a file that ``read_chunks`` has passed."""
    if _is_gzipped(path):
        return gzip.open(path, "rt", encoding=encoding or "utf-8-sig")
    return path.open(encoding=encoding or "utf-8-sig")


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _first_lines(path: Path, encoding: str | None) -> list[str]:
    """Return the lines that show the layout: fewer in a wide file, but always more than a title has."""
    lines: list[str] = []
    length = 0
    with _open(path, encoding) as file:
        for line in islice(filter(str.strip, file), SAMPLE):
            lines.append(line)
            length += len(line)
            if length > 2**18 and len(lines) > 20:
                break
    return lines


@dataclass(frozen=True)
class _File:
    """A file whose dialect is known."""

    path: Path
    options: TextOptions
    dialect: _Dialect

    def read(self, sample: int, name: str | None) -> Sheet:
        """Find the layout in the first ``sample`` rows, and read the body."""
        rows = [(line, list(map(self.dialect.clean, row))) for line, row in islice(self.rows(1), sample)]
        decimal = self.options.decimal or vote_decimal(cell for _, row in rows for cell in row)
        layout = find_layout(str(self.path), rows, name, self.options.header, decimal or ".", self.options.missing)
        body = _Body(self, layout, decimal)
        if decimal is None and self.dialect.separator == ";":  # a later 1.234 could have either mark
            return body.read(set(range(layout.width)))
        marks = _spellings(self.options.missing)
        text = {
            position
            for _, row in layout.body[:50]
            for position, cell in enumerate(row[: layout.width])
            if cell not in marks and not _PLAIN_NUMBER.fullmatch(cell.replace(decimal or ".", "."))
        }
        return body.read(text)

    def lines(self, first_line: int) -> Iterator[str]:
        with _open(self.path, self.options.encoding) as file:
            yield from islice(file, first_line - 1, None)

    def rows(self, first_line: int) -> Iterator[Row]:
        """Yield the rows that are not blank, with the line on which each starts."""
        reader = self.dialect.reader(self.lines(first_line), strict=True)
        line = first_line
        try:
            for row in reader:
                if any(map(self.dialect.clean, row)):
                    yield line, row
                line = first_line + reader.line_num
        except csv.Error as error:
            raise ValueError(
                f"line {line} of {self.path}, which is read as delimited text, has a quote that is not closed, or text "
                f"after one ({error}); double each quote within a cell, and put that cell in quotes"
            ) from error

    def has_negative_zero(self) -> bool:
        """Look for -0, whose sign pandas would lose among integers, so that a stored sweep would see other data."""
        chunks = chain([""], read_chunks(self.path, self.options.encoding), ["\n"])
        return any(_NEGATIVE_ZERO.search(before[-8:] + chunk) for before, chunk in pairwise(chunks))


@dataclass(frozen=True)
class _Body:
    """The rows of a file below its header. Its columns are read as float64, or as text with "" for an empty cell."""

    file: _File
    layout: Layout
    decimal: str | None

    @property
    def first_line(self) -> int:
        return self.layout.body[0][0]

    def __getitem__(self, row: int) -> int:
        """Find the line on which a row starts, for a message."""
        return next(islice(self.file.rows(self.first_line), row, None))[0]

    def read(self, text: set[int]) -> Sheet:
        """Read the columns in ``text``, and any that hold a word, as text, and the others as numbers."""
        columns = self._read_columns(text)
        text = {position for position, column in enumerate(columns) if column.dtype == object}
        decimal = self.decimal
        if decimal is None:
            distinct = (cell for at in sorted(text) for cell in islice(dict.fromkeys(columns[at]), 20_000))
            decimal = find_decimal(distinct, self.file.dialect.separator, self.file.path)
            if decimal == "," and len(text) < len(columns):
                return replace(self, decimal=decimal).read(text)
        return self.layout.make_sheet(columns, self, decimal, lambda more: self.read(text | more))

    def _read_columns(self, text: set[int]) -> list[np.ndarray]:
        """Parse the body, and check each row where pandas may have padded a short one or forgiven a stray quote."""
        import pandas as pd

        width = self.layout.width
        try:
            columns = self._parse(text, width + 1)
        except pd.errors.ParserError:
            columns = self._parse(text, self._check_rows()[1] + 1)
        short = ~is_filled(columns[self.layout.last_named])
        padded = short.any() and ((short & ~is_filled(columns[0])).any() or not self._is_plainly_even())
        multiline = self.file.dialect.quote and any("\n" in "".join(c) for c in columns if c.dtype == object)
        if padded or multiline or is_filled(columns[width]).any():
            count, _ = self._check_rows()
            if count < len(columns[0]):
                filled = np.logical_or.reduce(list(map(is_filled, columns)))
                if count != filled.sum() and len(text) < width:  # rows of missing values look blank too
                    return self._read_columns(set(range(width)))
                columns = [column[filled] for column in columns]
        return columns[:width]

    def _parse(self, text: set[int], width: int) -> list[np.ndarray]:
        """Parse the body with pandas. ``width`` leaves a spare column, in which cells beyond the header show."""
        import pandas as pd
        from pandas.api.types import infer_dtype

        # pandas is twice as fast where it infers the types, and mostly gets them right.
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            columns = self._read_csv(width, text, typed=False)
        found = {position for position, column in enumerate(columns) if column.dtype.kind not in "iuf"}
        verbatim = all(position in found and infer_dtype(columns[position]) == "string" for position in text | found)
        zeros = any((np.asarray(columns[position]) == 0).any() for position in set(range(width)) - found)
        text = text | found
        if not verbatim or (zeros and self.file.has_negative_zero()):
            columns = self._read_csv(width, text, typed=True)
        return [self._as_text(own) if at in text else np.asarray(own, np.float64) for at, own in enumerate(columns)]

    def _read_csv(self, width: int, text: set[int], *, typed: bool) -> list[Any]:
        import pandas as pd

        path, options, dialect = self.file.path, self.file.options, self.file.dialect
        marks = list(_spellings(options.missing))
        na_values = {position: marks if position < self.layout.width else [""] for position in range(width)}
        na_values |= {position: [] for position in text}
        dtypes = {position: object if position in text else np.float64 for position in range(width)}
        # Before 3.1, the default parser of pandas may round the last digit wrongly.
        exact = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)
        with _open(path, options.encoding) as file:
            deque(islice(file, self.first_line - 1), maxlen=0)
            aligned = dialect.separator == " "
            # pandas reads a file faster by its name, but counts lines in its own way where there is more than a header.
            simple = self.first_line <= 2 and file.newlines != "\r" and options.encoding is None
            by_name = simple and not aligned and not _is_gzipped(path)
            source = io.BytesIO(_OTHER_SPACE.sub(" ", file.read()).encode()) if aligned else file
            frame = pd.read_csv(
                path if by_name else source,
                skiprows=self.first_line - 1 if by_name else 0,
                compression=None,
                sep=r"\s+" if aligned else dialect.separator,
                quotechar=dialect.quote,
                quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
                escapechar=dialect.escape,
                skipinitialspace=dialect.quote is not None,
                header=None,
                names=range(width),
                dtype=dtypes if typed else None,
                na_values=na_values,
                keep_default_na=False,
                decimal=self.decimal or ".",
                **({} if exact else {"float_precision": "round_trip"}),
            )
        return [column for _, column in frame.items()]

    def _as_text(self, column: Any) -> np.ndarray:
        codes, distinct = column.factorize()
        cleaned = [self.file.dialect.clean(cell).replace("\r\n", "\n") for cell in distinct.tolist()]
        return np.array([*cleaned, ""], dtype=object)[codes]  # the code -1 is an empty cell

    def _is_plainly_even(self) -> bool:
        """Tell whether counting separators, which is quicker than parsing, shows that no row is short."""
        separator = self.file.dialect.separator
        if self.file.dialect.quote or separator == " ":
            return False
        counts = {line.count(separator) for line in self.file.lines(self.first_line) if line != "\n"}
        return counts == {self.layout.width - 1}

    def _check_rows(self) -> tuple[int, int]:
        """Check every row's length. Return how many rows there are, and how many cells the widest has."""
        count = 0
        widest = self.layout.width
        for line, row in self.file.rows(self.first_line):
            count += 1
            if len(row) != self.layout.width:
                fit_row((line, list(map(self.file.dialect.clean, row))), self.layout.rows[0], self.layout.source)
                widest = max(widest, len(row))
        return count, widest


def _spellings(missing: Collection[str]) -> set[str]:
    """Return the usual spellings of the marks of a missing value. Others are found in a column of text."""
    return {spelling for mark in missing for spelling in (mark, mark.lower(), mark.upper(), mark.title())}


@dataclass(frozen=True)
class _Dialect:
    """How cells are separated and quoted. " " stands for any white space, and without a ``quote`` quotes are text."""

    separator: str
    quote: str | None = '"'
    escape: str | None = None

    def reader(self, lines: Iterable[str], *, strict: bool = False) -> Any:
        if self.separator == " ":
            lines = (_OTHER_SPACE.sub(" ", line).strip() + "\n" for line in lines)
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


def _find_dialect(lines: Sequence[str], separator: str | None) -> _Dialect:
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

    def quoting(mark: str) -> tuple[_Dialect, int]:
        double = _Dialect(mark)
        count = _count_agreeing(lines, double) if mark in text or mark == " " else 0
        if "'" in text and _SINGLE_QUOTED.search(text):
            single = _Dialect(mark, "'", "\\" if "\\'" in text else None)
            single_count = _count_agreeing(lines, single, strict=True)
            if single_count > count or (single_count == count > 0 and '"' not in text):
                return single, single_count
        return double, count

    if separator is not None:
        return quoting(separator)[0]
    found = [quoting(mark) for mark in _SEPARATORS]
    # A title may happen to have as many commas as a row has decimal commas.
    enough = 0.7 * max(count for _, count in found)
    best, count = next((pair for pair in found if pair[1] > enough), (_Dialect(","), 0))
    if best.separator == "\t" or not count:
        spaced, spaced_count = quoting(" ")
        rows = [line for line in lines if line.strip()]
        if spaced_count >= max(count, 0.7 * len(rows)) and _is_aligned(rows, best, spaced_count > count):
            return spaced
    return best


def _count_agreeing(lines: Sequence[str], dialect: _Dialect, *, strict: bool = False) -> int:
    """Count the rows that have the commonest number of cells, if that is more than one."""
    try:
        widths = Counter(map(len, filter(any, dialect.reader(lines, strict=strict))))
    except csv.Error:
        return 0
    width, count = max(widths.items(), key=lambda pair: pair[::-1], default=(0, 0))
    return count if width > 1 else 0


def _is_aligned(rows: Sequence[str], dialect: _Dialect, more_regular: bool) -> bool:
    """Tell whether white space separates the cells.

    Single spaces are as likely within a cell. Padding tells, and so do several numbers in what would be one cell.
    """
    if more_regular and any(re.search(r"\S\s\s+\S", row) for row in rows):
        return True

    def several_numbers(cell: str) -> bool:
        return as_number(cell.strip()) is None and sum(as_number(part) is not None for part in cell.split()) > 1

    last = rows[-10:]
    return 2 * sum(any(map(several_numbers, row.split(dialect.separator))) for row in last) > len(last)
