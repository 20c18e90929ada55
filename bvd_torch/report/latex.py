"""A table for LaTeX's booktabs. Everything that comes from a user is escaped."""

from __future__ import annotations

import re

from .display import Display

_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    # At the start of a row, these would be taken as options of the \\ before them.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
_NUMBER = r"-?\d[\d,]*(\.\d+)?(e[+-]\d\d+)?"
_NUMBERS = re.compile(rf"(< )?{_NUMBER}( ± {_NUMBER})?|\[{_NUMBER}, {_NUMBER}\]")


def escape(text: str) -> str:
    words = "".join(_ESCAPES.get(character, character if character.isprintable() else " ") for character in text)
    return re.sub(r"([-,'])(?=\1)", r"\1{}", words)  # or -- would become a dash


def as_latex(table: Display, caption: str | None = None, label: str | None = None) -> str:
    """A ``tabular``, inside a floating ``table`` if there is a caption or a label."""
    if label is not None and not re.fullmatch(r"[\w:.+/ -]+", label):
        raise ValueError(f"label may hold letters, digits, spaces and _:.+/- only, but is {label!r}")
    count = len(table.header)
    header = [escape(name) for name in table.header[: table.axes]]
    header += [escape(name.replace("train_error", "training error")) for name in table.header[table.axes :]]
    lines = [
        rf"\begin{{tabular}}{{{'l' * table.axes}{'r' * (count - table.axes)}}}",
        r"\toprule",
        _row(header),
        r"\midrule",
        *(_row([_cell(cell) for cell in cells]) for cells in table.cells),
        r"\bottomrule",
        *(_row([rf"\multicolumn{{{count}}}{{p{{0.6\linewidth}}}}{{\footnotesize {escape(n)}}}"]) for n in table.notes),
        r"\end{tabular}",
    ]
    if caption is not None or label is not None:
        head = [r"\begin{table}", r"\centering", rf"\caption{{{escape(caption or '')}}}"]
        head += [] if label is None else [rf"\label{{{label}}}"]
        lines = [*head, *lines, r"\end{table}"]
    return "\n".join(lines) + "\n"


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _cell(text: str) -> str:
    """Numbers are set as mathematics, for their minus signs and powers of ten."""
    if not _NUMBERS.fullmatch(text):
        return escape(text)
    text = re.sub(r"e([+-]\d+)", lambda found: rf" \times 10^{{{int(found[1])}}}", text)
    text = re.sub(r",(?=\d)", "{,}", text)
    return "$" + text.replace("±", r"\pm") + "$"
