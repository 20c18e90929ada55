"""Delimited text. Its first rows show the layout, and ``pandas.read_csv`` reads the body."""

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
from .sheet import SAMPLE, Grid, Layout, Sheet, as_categories, find_layout, is_empty, make_sheet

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


# Digits that a float would not give back, as in 007 or a long id, stay text.
_PLAIN_NUMBER = re.compile(r"(?!0\d+$|\d{16,}$)[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_NEGATIVE_ZERO = re.compile(r"-0+[^.\d]")


@dataclass(frozen=True)
class TextOptions:
    """What a file may not show; see ``datasets.table``."""

    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    missing: Collection[str] = MISSING


class _StrayQuote(ValueError):
    """A quotation mark that neither opens nor closes a cell."""


@dataclass(frozen=True)
class _File:
    path: Path
    encoding: str | None
    dialect: Dialect
    has_quotes: bool

    def has_negative_zero(self) -> bool:
        """Look for -0, whose sign pandas would lose among integers, so that a stored sweep would see other data."""
        chunks = chain([""], read_chunks(self.path, self.encoding), ["\n"])
        return any(_NEGATIVE_ZERO.search(before[-8:] + chunk) for before, chunk in pairwise(chunks))

    def rows(self, first_line: int = 1) -> Iterator[tuple[int, list[str]]]:
        """Yield the rows that are not blank, with the line on which each starts."""
        with open_text(self.path, self.encoding) as file:
            reader = self.dialect.reader(islice(file, first_line - 1, None), strict=True)
            line = first_line
            try:
                for row in reader:
                    if any(map(self.dialect.clean, row)):
                        yield line, row
                    line = first_line + reader.line_num
            except csv.Error as error:
                raise _StrayQuote(
                    f"line {line} of {self.path} has a quote that is not closed, or text after one ({error}); "
                    "double each quote within a cell, and put that cell in quotes"
                ) from error


def read_delimited(path: Path, name: str | None, options: TextOptions) -> Sheet:
    """Read a delimited file as a sheet. ``name`` is that of a column, which shows the header wherever it stands."""
    length = 0
    has_quotes = False
    for chunk in read_chunks(path, options.encoding):
        length += len(chunk)
        has_quotes = has_quotes or '"' in chunk or "'" in chunk
    lines = _first_lines(path, options.encoding)
    file = _File(path, options.encoding, find_dialect(lines, options.separator), has_quotes)
    separator = file.dialect.separator
    if separator != " " and length > limits.TEXT_CELLS:
        cells = sum(chunk.count(separator) + chunk.count("\n") for chunk in read_chunks(path, options.encoding))
        limits.check_cells(cells, limits.TEXT_CELLS, path)
    try:
        return _read(file, len(lines), name, options)
    except _StrayQuote:
        if separator != "\t":
            raise
    # Most programs write tab-separated text without any quoting.
    return _read(replace(file, dialect=Dialect(separator, None)), len(lines), name, options)


def _read(file: _File, sample: int, name: str | None, options: TextOptions) -> Sheet:
    separator = file.dialect.separator
    head = list(islice(file.rows(), sample))
    rows = [list(map(file.dialect.clean if file.has_quotes else str.strip, row)) for _, row in head]
    grid = Grid(str(file.path), rows, [line for line, _ in head], separator)
    decimal = options.decimal or vote_decimal(cell for row in rows for cell in row)
    layout = find_layout(grid, name, options.header, decimal or ".", options.missing)

    # With no decimal mark in sight, a later 1.234 after a semicolon could have either.
    text = set(range(layout.width))
    if decimal or separator != ";":
        text = _text_columns(rows[layout.body :][:50], layout, decimal or ".", options.missing)
    body = _Body(file, layout, grid.lines[layout.body], decimal, options.missing)
    return body.read(text)


def _first_lines(path: Path, encoding: str | None) -> list[str]:
    """Return the lines that show the layout: fewer in a wide file, but always more than a title has."""
    lines: list[str] = []
    length = 0
    with open_text(path, encoding) as file:
        for line in islice(filter(str.strip, file), SAMPLE):
            lines.append(line)
            length += len(line)
            if length > 2**18 and len(lines) > 20:
                break
    return lines


def _text_columns(rows: list[list[str]], layout: Layout, decimal: str, missing: Collection[str]) -> set[int]:
    marks = _spellings(missing)
    return {
        position
        for row in rows
        for position, cell in enumerate(row[: layout.width])
        if cell not in marks and not _PLAIN_NUMBER.fullmatch(cell.replace(decimal, "."))
    }


def _spellings(missing: Collection[str]) -> set[str]:
    """Return the usual spellings of the marks of a missing value. Others are found in a column of text."""
    return {spelling for mark in missing for spelling in (mark, mark.lower(), mark.upper(), mark.title())}


def _holds_strings(column: Any) -> bool:
    from pandas.api.types import infer_dtype

    return bool(infer_dtype(column) == "string")


@dataclass(frozen=True)
class _Body:
    file: _File
    layout: Layout
    first_line: int
    decimal: str | None
    missing: Collection[str]

    def read(self, text: set[int]) -> Sheet:
        """Read the columns in ``text``, and any that need it, as categories of text, and the others as float64."""
        columns = self._read_columns(text)
        text = {position for position, column in enumerate(columns) if column.dtype == "category"}
        decimal = self.decimal
        if decimal is None:
            cells = (cell for position in sorted(text) for cell in columns[position].categories[:20_000])
            decimal = find_decimal(cells, self.file.dialect.separator, self.file.path)
            if decimal == "," and len(text) < len(columns):
                return replace(self, decimal=decimal).read(text)
        sheet, kept = make_sheet(self.layout, columns, decimal, self._line_of)
        return replace(sheet, reread=lambda positions: self.read(text | {kept[at] for at in positions}))

    def _read_columns(self, text: set[int]) -> list[Any]:
        """Read the body's columns.

        pandas pads short rows and forgives stray quotes. Where either may have happened, each row is checked.
        """
        import pandas as pd

        width = self.layout.width
        try:
            columns = self._parse(text, width + 1)
        except pd.errors.ParserError:
            columns = self._parse(text, self._check_rows()[1] + 1)
        short = is_empty(columns[self.layout.filled_width - 1])
        padded = short.any() and ((short & is_empty(columns[0])).any() or not self._plainly_even())
        texts = (column.categories for column in columns if column.dtype == "category")
        multiline = self.file.has_quotes and any("\n" in "".join(column) for column in texts)
        if padded or multiline or not is_empty(columns[width]).all():
            count, _ = self._check_rows()
            if count < len(columns[0]):
                blank = np.logical_and.reduce(list(map(is_empty, columns)))
                if count != (~blank).sum() and len(text) < width:  # rows of missing values look blank too
                    return self._read_columns(set(range(width)))
                columns = [column[~blank] for column in columns]
        return columns[:width]

    def _parse(self, text: set[int], width: int) -> list[Any]:
        """Parse the body with pandas. ``width`` leaves a spare column, in which cells beyond the header show."""
        import pandas as pd

        # pandas is twice as fast where it infers the types, and mostly gets them right.
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = self._read_csv(width, text, typed=False)
        columns = [column for _, column in frame.items()]
        found = {position for position, column in enumerate(columns) if column.dtype.kind not in "iuf"}
        verbatim = all(position in found and _holds_strings(columns[position]) for position in text | found)
        zeros = any((np.asarray(columns[position]) == 0).any() for position in set(range(width)) - found)
        text = text | found
        if not verbatim or (zeros and self.file.has_negative_zero()):
            columns = [column for _, column in self._read_csv(width, text, typed=True).items()]
        return [
            self._clean(column) if position in text else np.asarray(column, np.float64)
            for position, column in enumerate(columns)
        ]

    def _read_csv(self, width: int, text: set[int], *, typed: bool) -> Any:
        import pandas as pd

        dialect = self.file.dialect
        marks = list(_spellings(self.missing))
        na_values = {position: marks if position < self.layout.width else [""] for position in range(width)}
        na_values |= {position: [] for position in text}
        dtypes = {position: object if position in text else np.float64 for position in range(width)}
        # Before 3.1, the default parser of pandas may round the last digit wrongly.
        exact = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)
        with open_text(self.file.path, self.file.encoding) as file:
            deque(islice(file, self.first_line - 1), maxlen=0)
            aligned = dialect.separator == " "
            # pandas reads a file faster by its name, but counts lines in its own way where there is more than a header.
            simple = self.first_line <= 2 and file.newlines != "\r" and self.file.encoding is None
            by_name = simple and not aligned and self.file.path.suffix.lower() != ".gz"
            source = io.BytesIO(plain_spaces(file.read()).encode()) if aligned else file
            return pd.read_csv(
                self.file.path if by_name else source,
                skiprows=self.first_line - 1 if by_name else 0,
                compression=None,
                sep=r"\s+" if aligned else dialect.separator,
                quotechar=dialect.quote,
                quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
                escapechar=dialect.escape,
                skipinitialspace=self.file.has_quotes,
                header=None,
                names=range(width),
                dtype=dtypes if typed else None,
                na_values=na_values,
                keep_default_na=False,
                decimal=self.decimal or ".",
                **({} if exact else {"float_precision": "round_trip"}),
            )

    def _clean(self, column: Any) -> Any:
        import pandas as pd

        codes, distinct = pd.factorize(column)
        cleaned = [self.file.dialect.clean(cell).replace("\r\n", "\n") for cell in distinct.tolist()]
        return as_categories(np.array([*cleaned, ""], dtype=object))[codes]  # the code -1 is an empty cell

    def _plainly_even(self) -> bool:
        """Tell whether counting separators, which is quicker than parsing, shows that no row is short."""
        separator = self.file.dialect.separator
        if self.file.has_quotes or separator == " ":
            return False
        with open_text(self.file.path, self.file.encoding) as file:
            counts = {line.count(separator) for line in islice(file, self.first_line - 1, None) if line != "\n"}
        return counts == {self.layout.width - 1}

    def _check_rows(self) -> tuple[int, int]:
        """Check every row's length. Return how many rows there are, and how many cells the widest has."""
        count = 0
        widest = self.layout.width
        for line, row in self.file.rows(self.first_line):
            count += 1
            if len(row) != self.layout.width:
                self.layout.check_row([self.file.dialect.clean(cell) for cell in row], line)
                widest = max(widest, len(row))
        return count, widest

    def _line_of(self, row: int) -> int:
        return next(islice(self.file.rows(self.first_line), row, None))[0]
