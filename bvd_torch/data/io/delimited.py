"""Delimited text. Its first rows show the dialect and the layout, and pyarrow parses the body."""

from __future__ import annotations

import csv
import gzip
import re
import zlib
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from ..._utils import limits
from ..cells import MISSING, as_number, find_decimal, vote_decimal
from .sheet import SAMPLE, Layout, Row, Sheet, find_layout, fit_row, is_filled

# In the order that settles a tie: a comma may also be a decimal mark.
_SEPARATORS = "\t;|,"
_PLAIN_SPACES = {code: " " for code in range(0x3001) if chr(code).isspace()}  # Unicode's last space is U+3000
_SPARSE_ROW = re.compile(r"#.*\s*|\s*[-+\d.,eE]+(?:\s+(?:\d+|qid):[-+\d.eE]+)*\s*(?:#.*\s*)?")
_SINGLE_QUOTED = re.compile(r"(?:^|[\s,;|])'[^'\n]+'(?=$|[\s,;|])")
# Digits that a float would not give back, as in 007 or a long id, stay text.
_PLAIN_NUMBER = re.compile(r"(?!0\d+$|\d{16,}$)[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_BATCH_CELLS = 2**16  # that are Python strings at one time

# The lines on which the rows start, and the columns: float64, or text with "" for an empty cell.
_Body = tuple[np.ndarray, list[np.ndarray]]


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
    """A file whose dialect is known. Its body is parsed in one call if it is regular, and otherwise row by row."""

    path: Path
    options: TextOptions
    dialect: _Dialect

    def read(self, sample: int, name: str | None) -> Sheet:
        """Find the layout in the first ``sample`` rows, and read the body."""
        head = islice(self._rows(1, strict=True), sample)
        rows = [(line, list(map(self.dialect.clean, row))) for line, row in head]
        decimal = self.options.decimal or vote_decimal(cell for _, row in rows for cell in row)
        layout = find_layout(str(self.path), rows, name, self.options.header, decimal or ".", self.options.missing)
        if decimal is None and self.dialect.separator == ";":  # a later 1.234 could have either mark
            return self._read_body(layout, None, set(range(layout.width)))
        marks = _spellings(self.options.missing)
        text = {
            position
            for _, row in layout.body[:50]
            for position, cell in enumerate(row[: layout.width])
            if cell not in marks and not _PLAIN_NUMBER.fullmatch(cell.replace(decimal or ".", "."))
        }
        return self._read_body(layout, decimal, text)

    def _read_body(self, layout: Layout, decimal: str | None, text: set[int]) -> Sheet:
        """Read the columns in ``text``, and any that hold a word, as text, and the others as float64."""
        mark = decimal or "."
        body = self._parse_regular(layout, mark, text)
        if body is None or (self.dialect.quote and not is_filled(body[1][layout.last_named]).all()):
            self._check_quotes(layout)
        lines, columns = body or self._parse_by_row(layout, mark, text)
        text = {position for position, column in enumerate(columns) if column.dtype == object}
        if decimal is None:
            distinct = (cell for at in sorted(text) for cell in islice(dict.fromkeys(columns[at]), 20_000))
            decimal = find_decimal(distinct, self.dialect.separator, self.path)
            if decimal == "," and len(text) < len(columns):
                return self._read_body(layout, decimal, text)
        return layout.make_sheet(columns, lines, decimal, lambda more: self._read_body(layout, decimal, text | more))

    def _parse_regular(self, layout: Layout, decimal: str, text: set[int]) -> _Body | None:
        """Parse a body with pyarrow, or return None unless each of its lines is blank or a row like the first ones."""
        import pyarrow as pa
        from pyarrow import compute
        from pyarrow import csv as arrow

        separator, quote, encoding = self.dialect.separator, self.dialect.quote, self.options.encoding or "utf8"
        if separator != " ":
            source = pa.input_stream(str(self.path), "gzip" if _is_gzipped(self.path) else None)
        elif quote is None:
            source = pa.BufferReader("".join(" ".join(line.split()) + "\n" for line in self._lines(1)).encode(encoding))
        else:  # runs of spaces within quotes must stay
            return None
        quoting = {"quote_char": quote or False, "escape_char": self.dialect.escape or False}
        first = layout.body[0][0]
        types = {str(at): pa.string() if at in text else pa.float64() for at in range(layout.width)}
        marks = _spellings(self.options.missing)
        try:
            columns = arrow.read_csv(
                source,
                arrow.ReadOptions(use_threads=False, skip_rows=first - 1, column_names=list(types), encoding=encoding),
                arrow.ParseOptions(delimiter=separator, ignore_empty_lines=False, **quoting),
                arrow.ConvertOptions(column_types=types, null_values=marks, decimal_point=decimal),
                pa.system_memory_pool(),  # which NumPy can use again
            ).columns
        except (ValueError, OSError):
            return None
        if quote and any(np.any(compute.starts_with(compute.utf8_ltrim(columns[at], " "), quote)) for at in text):
            return None  # pyarrow takes a quote that follows a space for text
        for position, cells in enumerate(columns):  # in place, to free the cells
            columns[position] = self._as_text(cells) if position in text else np.array(cells)
        filled = np.logical_or.reduce(list(map(is_filled, columns)))
        # pyarrow forgives a quote that is not closed, and gives a row of missing values as it does a blank one.
        if (quote or not filled.all()) and not self._has_rows_on(first, filled.tolist()):
            return None
        return first + np.flatnonzero(filled), columns if filled.all() else [column[filled] for column in columns]

    def _has_rows_on(self, first_line: int, filled: list[bool]) -> bool:
        """Tell whether just these lines from ``first_line`` on are not blank, and the last closes its quotes."""
        seen = []
        for line in self._lines(first_line):
            seen.append(bool(line.strip(f"{self.dialect.separator} \t\n")))
        return seen == filled and not (self.dialect.quote and line.count(self.dialect.quote) % 2)

    def _check_quotes(self, layout: Layout) -> None:
        """Refuse a stray quote in the body if it may have moved cells: where rows are uneven or span lines."""
        first = layout.body[0][0]
        last = layout.last_named
        marks = _spellings(self.options.missing)
        if self.dialect.quote and any(
            len(row) != layout.width or row[last].strip() in marks or "\n" in "".join(row)
            for _, row in self._rows(first)
        ):
            deque(self._rows(first, strict=True), maxlen=0)

    def _parse_by_row(self, layout: Layout, decimal: str, text: set[int]) -> _Body:
        """Parse any body with Python's ``csv``, or refuse a row by its line."""
        import pyarrow as pa

        def fitted(line: int, row: list[str]) -> list[str]:
            return fit_row((line, list(map(self.dialect.clean, row))), layout.rows[0], layout.source)

        lines = []
        batches = []
        rows = self._rows(layout.body[0][0])
        while batch := list(islice(rows, 1 + _BATCH_CELLS // layout.width)):
            lines += [line for line, _ in batch]
            even = (row if len(row) == layout.width else fitted(line, row) for line, row in batch)
            batches.append([pa.array(cells) for cells in zip(*even, strict=True)])
        columns = []
        for position, cells in enumerate(map(pa.chunked_array, zip(*batches, strict=True))):
            numbers = None if position in text else _as_floats(cells, decimal, _spellings(self.options.missing))
            columns.append(self._as_text(cells) if numbers is None else numbers)
        return np.array(lines), columns

    def _lines(self, first_line: int) -> Iterator[str]:
        with _open(self.path, self.options.encoding) as file:
            yield from islice(file, first_line - 1, None)

    def _rows(self, first_line: int, *, strict: bool = False) -> Iterator[Row]:
        # With one more line break, a quote that is open at the end of the file spans lines too.
        reader = self.dialect.reader(chain(self._lines(first_line), "\n"), strict=strict)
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

    def _as_text(self, cells: Any) -> np.ndarray:
        coded = cells.combine_chunks().dictionary_encode()
        return np.array(list(map(self.dialect.clean, coded.dictionary.to_pylist())), dtype=object)[coded.indices]


def _as_floats(cells: Any, decimal: str, marks: Collection[str]) -> np.ndarray | None:
    """Read a pyarrow column as float64 with NaN for the ``marks``, or return None if it holds anything else."""
    import pyarrow as pa
    from pyarrow import compute

    cells = compute.if_else(compute.is_in(cells, pa.array(marks)), None, compute.ascii_trim_whitespace(cells))
    if decimal == ",":  # a full stop must then spoil a number
        cells = compute.replace_substring(compute.replace_substring(cells, ".", ";"), ",", ".")
    try:
        return np.array(cells.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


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
            lines = (line.translate(_PLAIN_SPACES).strip() + "\n" for line in lines)
        return csv.reader(
            lines,
            delimiter=self.separator,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=self.escape,
            skipinitialspace=self.quote is not None or self.separator == " ",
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
