"""Small tables of results, as text and for notebooks."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

Rows = Sequence[Sequence[str]]


def text_table(title: str, rows: Rows, notes: Sequence[str]) -> str:
    """Lay out a table as text. The first of ``rows`` is the header, here and below."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    return "\n".join([title, *lines, *(f"Note: {note}." for note in notes)])


def html_table(title: str, rows: Rows, notes: Sequence[str]) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    table = (
        f"<table><caption>{escape(title)}</caption><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
    )
    remarks = "".join(f"<li>{escape(note)}</li>" for note in notes)
    # These classes keep a notebook from reading text between dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{table}{f"<ul>{remarks}</ul>" if remarks else ""}</div>'


def show_interval(interval: tuple[float, float]) -> str:
    return f"{interval[0]:.4g} to {interval[1]:.4g}"
