"""Reading ARFF files by the rules of Weka's own reader."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..._utils import limits
from ..columns import join_columns
from .delimited import read_chunks
from .sheet import Sheet

# Commas separate tokens just as white space does. A quoted token keeps its quotes until it is used.
_QUOTED = r"""'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?"""
_TOKEN = re.compile(rf"""{_QUOTED}|[{{}}]|%.*|[^\x00-\x20,'"{{}}%]+""")
_TOKEN_WITH_PERCENT = re.compile(rf"""{_QUOTED}|[{{}}]|%.*|[^\x00-\x20,'"{{}}]+""")
_SPECIAL = re.compile(r"""[^ -~\t]|['"{}%]""")
_ESCAPE = re.compile(r"\\([0-3][0-7]{2}|[0-7]{1,2}|u[0-9a-fA-F]{4}|.)")
_CONTROLS = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_NUMERIC = ("numeric", "real", "integer")

# The directives of strptime for Java's pattern letters. A run of letters has its own entry, or else that of its letter.
_DIRECTIVES = {
    "yy": "%y",
    "y": "%Y",
    "MMMM": "%B",
    "MMM": "%b",
    "M": "%m",
    "d": "%d",
    "D": "%j",
    "EEEE": "%A",
    "E": "%a",
    "a": "%p",
    "H": "%H",
    "h": "%I",
    "m": "%M",
    "s": "%S",
    "S": "%f",
    "z": "%Z",
    "Z": "%z",
    "X": "%z",
}
_LEFT_OVER = re.compile(r"unconverted data remains: (\D.*)")


@dataclass(frozen=True)
class _Attribute:
    name: str
    kind: str
    levels: tuple[str, ...] = ()
    date_format: str = "yyyy-MM-dd'T'HH:mm:ss"


def read_arff(path: Path, encoding: str | None) -> Sheet:
    lines = enumerate("".join(read_chunks(path, encoding)).split("\n"), 1)
    attributes = _read_header(lines, path)
    body = [(number, line) for number, line in lines if line.strip()[:1] not in ("", "%")]
    limits.check_cells(len(attributes) * len(body), limits.TEXT_CELLS, path)  # sparse rows are filled in
    cells, numbers = _read_rows(body, attributes, path)
    columns = [_convert(cells[:, at], attribute, numbers, path) for at, attribute in enumerate(attributes)]
    frame = join_columns(columns, [attribute.name for attribute in attributes])
    declared = {at: attribute.kind for at, attribute in enumerate(attributes)}
    return Sheet(str(path), frame, numbers, declared=declared)


def _tokenize(line: str, percent: bool = False) -> list[str]:
    """Split a line into tokens. With ``percent``, a % within a word is part of it and starts no comment."""
    if not _SPECIAL.search(line):
        return line.replace(",", " ").split()
    tokens = (_TOKEN_WITH_PERCENT if percent else _TOKEN).findall(line)
    return tokens[:-1] if tokens and tokens[-1][0] == "%" else tokens


def _unquote(token: str) -> str:
    def unescape(match: re.Match[str]) -> str:
        code = match[1]
        if code[0] in "01234567":
            return chr(int(code, 8))
        return chr(int(code[1:], 16)) if len(code) == 5 else _CONTROLS.get(code, code)

    return _ESCAPE.sub(unescape, token[1:].removesuffix(token[0])) if token[0] in "'\"" else token


def _read_header(lines: Iterator[tuple[int, str]], path: Path) -> list[_Attribute]:
    """Read the attributes, up to and including ``@data``."""
    attributes: list[_Attribute] = []
    depth = 0  # within the declarations of a relational attribute
    for number, line in lines:
        tokens = _tokenize(line)
        if "{" in tokens and "}" not in tokens:  # other programs leave {10%,20%} unquoted
            tokens = _tokenize(line, percent=True)
        keyword = tokens[0].lower() if tokens else None
        if keyword == "@data" and attributes and not depth and len(tokens) == 1:
            return attributes
        if keyword == "@attribute":
            attribute = _read_attribute(tokens[1:], f"line {number} of {path}")
            if not depth:
                attributes.append(attribute)
            depth += attribute.kind == "relational"
        elif keyword == "@end" and depth:
            depth -= 1
        elif keyword not in (None, "@relation"):
            raise ValueError(
                f"an ARFF header has @relation, @attribute lines and then @data, but line {number} of {path} "
                f"is {line.strip()[:60]!r}"
            )
    raise ValueError(f"{path} has no line @data, so it is not a whole ARFF file")


def _read_attribute(tokens: list[str], where: str) -> _Attribute:
    """Read one declaration. What follows the type, such as a range or a weight, is ignored."""
    name, kind = (_unquote(tokens[0]), _unquote(tokens[1]).lower()) if len(tokens) > 1 else ("", "")
    if kind == "{" and "}" in tokens:
        return _Attribute(name, "nominal", tuple(map(_unquote, tokens[2 : tokens.index("}")])))
    if kind == "date" and tokens[2:3] not in ([], ["{"]):
        return _Attribute(name, kind, date_format=_unquote(tokens[2]))
    if kind in (*_NUMERIC, "string", "date", "relational"):
        return _Attribute(name, kind)
    raise ValueError(
        f"{where} must declare a name, quoted if it has spaces, and then numeric, real, integer, string, date, "
        f"relational or {{values}} on one line, but has {' '.join(tokens)[:60]!r}"
    )


def _read_rows(body: list[tuple[int, str]], attributes: list[_Attribute], path: Path) -> tuple[np.ndarray, list[int]]:
    """Return the tokens as ``(rows, attributes)``, with '' where a sparse row has none, and each row's line."""
    width = len(attributes)
    percent = any("%" in level for attribute in attributes for level in attribute.levels)
    cells = np.full((len(body), width), "", dtype=object)
    numbers: list[int] = []
    weights = set()
    for number, line in body:
        tokens = _tokenize(line, percent)
        if not tokens:
            continue
        weighted = len(tokens) > 3 and tokens[-3] == "{" and tokens[-1] == "}"
        weights.add(_as_float(tokens[-2]) if weighted else 1.0)
        tokens = tokens[:-3] if weighted else tokens
        row = cells[len(numbers)]
        if tokens[0] == "{":
            row[_sparse_positions(tokens, width, f"line {number} of {path}")] = tokens[2:-1:2]
        else:
            row[:] = tokens if len(tokens) == width else _with_empty_cells(line, width, f"line {number} of {path}")
        numbers.append(number)
    if len(weights) > 1:
        raise ValueError(
            f"{path} gives its rows different weights, such as {{2}}, but every row counts once here; remove the "
            "weights, and repeat rows where they are counts"
        )
    return cells[: len(numbers)], numbers


def _sparse_positions(tokens: list[str], width: int, where: str) -> list[int]:
    positions = [int(token) if token.isdecimal() else width for token in tokens[1:-1:2]]
    if tokens[-1] != "}" or len(tokens) % 2 or max(positions, default=0) >= width:
        raise ValueError(f"{where} must be a sparse row {{index value, ...}} with indices from 0 to {width - 1}")
    if len(set(positions)) < len(positions):
        raise ValueError(f"{where} is a sparse row that repeats an index")
    return positions


def _with_empty_cells(line: str, width: int, where: str) -> list[str]:
    """Read a row such as ``1,,3``, which Weka refuses, but in which other programs write a missing value."""
    cells = [_tokenize(cell) or ["?"] for cell in re.findall(rf"(?:^|,)((?:{_QUOTED}|[^,'\"])*)", f" {line}")]
    if len(cells) != width or any(len(cell) > 1 for cell in cells):
        raise ValueError(
            f"{where} has {len(_tokenize(line))} value(s), but {width} attributes are declared; quote values that "
            "hold spaces, commas, quotes or %"
        )
    return [cell[0] for cell in cells]


def _convert(tokens: np.ndarray, attribute: _Attribute, lines: Sequence[int], path: Path) -> Any:
    import pandas as pd

    codes, distinct = pd.factorize(tokens)
    levels = set(attribute.levels)
    values = []
    for code, token in enumerate(distinct):
        try:
            values.append(None if token == "?" else _read_value(token, attribute, levels))
        except ValueError as error:
            where = f"line {lines[int((codes == code).argmax())]} of {path}"
            raise ValueError(f"{where} has {token!r} for {attribute.name!r}, which {error}") from None
    dtypes = dict.fromkeys(_NUMERIC, "float64") | {"nominal": "category", "date": "datetime64[us]"}
    return pd.Series(values, dtype=dtypes.get(attribute.kind, object)).take(codes).reset_index(drop=True)


def _read_value(token: str, attribute: _Attribute, levels: set[str]) -> Any:
    """Read one cell. What a sparse row leaves out is 0: the first nominal value, or the start of 1970 for a date."""
    if attribute.kind == "date":
        return _parse_date(_unquote(token), attribute.date_format) if token else np.datetime64(0, "us")
    text = _unquote(token) if token else next(iter(attribute.levels), "0")
    if attribute.kind == "nominal" and text not in levels:
        raise ValueError(f"is not among its declared values {list(attribute.levels[:10])}; ? is a missing value")
    if attribute.kind not in _NUMERIC:
        return text
    if (number := _as_float(text)) is None:
        raise ValueError("is not a number; ? is a missing value")
    return number


def _as_float(text: str) -> float | None:
    try:
        return float(text[:-1] if text[-1:] in "dDfF" and text[-2:-1] in "0123456789." else text)  # Java reads 1.5f
    except ValueError:
        return None


def _parse_date(text: str, pattern: str) -> datetime:
    """Parse a date in a pattern of Java's, as UTC where it has an offset. The ``ValueError`` reads on from "which"."""
    directives = _translate(pattern)
    try:
        date = datetime.strptime(text, directives)
    except (ValueError, re.error) as error:
        if left_over := _LEFT_OVER.fullmatch(str(error)):  # Java ignores what follows a date
            return _parse_date(text.removesuffix(left_over[1]), pattern)
        raise ValueError(f"is not a date in the format {pattern!r}") from None
    if "%y" in directives:  # Java puts a year of two digits within 80 years before today and 20 after
        latest = datetime.now().year + 20
        date = date.replace(year=latest - (latest - date.year) % 100)
    return date.astimezone(UTC).replace(tzinfo=None) if date.tzinfo else date


@cache
def _translate(pattern: str) -> str:
    def directive(match: re.Match[str]) -> str:
        part = match[0]
        if part[0] in "'%":
            return part.strip("'").replace("%", "%%") or "'"
        if part[0] not in _DIRECTIVES:
            raise ValueError(f"has the date format {pattern!r}, whose letter {part[0]!r} is not supported")
        return _DIRECTIVES.get(part, _DIRECTIVES[part[0]])

    return re.sub(r"'[^']*'|%|([A-Za-z])\1*", directive, pattern)
