"""``bvd report``: the table, the figures and a page, from stored predictions."""

from __future__ import annotations

import io
import re
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..decompose.spec import get_loss
from ..report import comparison, figures, forest, heat_map, page, suspects, tables
from ..report.rows import Row, axes_of, caption, show
from ..report.tables import as_latex, as_text, of_results
from ..results import storage
from ..sweeps import Sweep, load_sweep

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEVEL = 0.95


def run(arguments: Namespace) -> int:
    folder = arguments.folder.expanduser()
    out = folder / "report" if arguments.out is None else arguments.out.expanduser()
    name, options = decomposition_of(arguments)
    write_report(
        load_sweep(folder),
        folder,
        out,
        name,
        x=arguments.x,
        hue=arguments.hue,
        terms=arguments.terms and [term.replace("-", "_") for term in arguments.terms],
        xlabel=arguments.xlabel,
        ylabel=arguments.ylabel,
        baseline=arguments.baseline,
        **({"calibrated": True} if arguments.calibrated else {}),
        **options,
    )
    return 0


def decomposition_of(arguments: Namespace) -> tuple[str | None, dict[str, Any]]:
    """Read ``--loss``, ``--definition`` and ``--soft``. None leaves the choice to the predictions."""
    options = {name: value for name in ("definition", "soft") if (value := getattr(arguments, name))}
    if options and arguments.loss not in (None, "zero-one"):
        raise ValueError(f"--{next(iter(options))} applies to --loss zero-one, not to {arguments.loss}")
    return "zero_one" if options else arguments.loss and arguments.loss.replace("-", "_"), options


def write_report(
    result: Sweep,
    folder: Path,
    out: Path,
    decomposition: str | None = None,
    *,
    x: str | None = None,
    hue: str | None = None,
    terms: Sequence[str] | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    baseline: Sequence[str] | None = None,
    **options: Any,
) -> None:
    """Write the tables, figures and page into ``out``, and print the tables. ``baseline`` is the flag's texts."""
    import matplotlib

    matplotlib.use("Agg")
    facts = []
    judged = None
    for entry in result._entries.values():
        if entry.load is not None and not entry.failure:
            run = entry.load()
            decomposition = decomposition or run.losses[0]
            facts.append(page.facts_of(entry.point, run))
            if run._pool is not None and run._pool.scored and run.output != "scores":
                judged = min(filter(None, [judged, suspects.Judged(entry.point, run.by_row())]), key=suspects.misfit)
    if decomposition is None or not facts:
        raise ValueError(f"no grid point of {folder} has results yet: {result.failed[0][1]}")

    # The table and the figures share their rows, which are most of the work.
    rows = result._figure_rows(decomposition, _LEVEL, **options)
    reference = _read_baseline(baseline, axes_of(rows)) if baseline else None
    label = get_loss(decomposition).label
    drawn = {"figure": figures.plot(rows, label, x=x, hue=hue, terms=terms, xlabel=xlabel, ylabel=ylabel)}
    if sum(len(values) > 1 for values in axes_of(rows).values()) == 2 and _varies(rows, x) and _varies(rows, hue):
        drawn["heat_map"] = heat_map.plot(rows, label, x=x, y=hue, terms=terms, xlabel=xlabel)
    shown = {"Results": of_results(rows)}
    texts = {
        "table.csv": tables.as_csv(tables.frame(rows, tables.RESULTS)._without_noise()),
        "table.tex": as_latex(shown["Results"]),
    }

    if reference is not None:
        differences = result._compare_rows(decomposition, reference, _LEVEL, **options)
        compared = comparison.terms_of(differences, [term for term in terms or () if term != "train_error"] or None)
        drawn["comparison"] = forest.plot(differences, label, reference, _LEVEL, compared)
        by_term = comparison.by_term(differences, compared)
        shown["Comparison"] = comparison.of_comparison(by_term, reference, _LEVEL)
        texts["comparison.csv"] = tables.as_csv(comparison.table(by_term))
        texts["comparison.tex"] = as_latex(shown["Comparison"])

    if judged is not None:
        shown["Suspect rows"] = suspects.display(judged)
        texts["suspect_rows.csv"] = tables.as_csv(suspects.table(judged))

    files = {f"{name}.{kind}": _render(figure, kind) for name, figure in drawn.items() for kind in ("png", "pdf")}
    images = {name: files[f"{name}.png"] for name in drawn}
    texts["report.html"] = page.html(caption(rows), shown, images, facts)
    files |= {name: text.encode() for name, text in texts.items()}
    for name, content in files.items():
        storage.write_atomically(out / name, content)
    print(*map(as_text, shown.values()), sep="\n\n")
    print(f"Wrote {', '.join(files)} in {out}", file=sys.stderr)


def _varies(rows: Sequence[Row], axis: str | None) -> bool:
    return axis is None or len(axes_of(rows)[axis]) > 1


def _read_baseline(texts: Sequence[str], axes: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Read texts such as ``method=none,lr=0.1``. A comma that no axis follows is part of a value."""
    names = "|".join(map(re.escape, axes))
    baseline = {}
    for part in (part for text in texts for part in re.split(rf",\s*(?=(?:{names})\s*=)", text)):
        found = re.fullmatch(rf"({names})\s*=(.*)", part, re.DOTALL)
        if found is None:
            raise ValueError(f"--baseline must be AXIS=VALUE with one of the axes {list(axes)}, not {part!r}")
        name, text = found.groups()
        if name in baseline:
            raise ValueError(f"--baseline names {name} twice")
        baseline[name] = _find_value(name, text.strip(), axes[name])
    return baseline


def _find_value(name: str, text: str, values: Sequence[Any]) -> Any:
    matches = [value for value in values if str(value) == text]
    with suppress(ValueError):
        matches += [value for value in values if value == float(text)]
    matches += [value for value in values if show(value) == text]  # as a table rounds it
    if not matches:
        raise ValueError(f"--baseline has {name}={text}, but the values of {name} are {', '.join(map(show, values))}")
    return matches[0]


def _render(figure: Figure, kind: str) -> bytes:
    from matplotlib import pyplot, rc_context

    with rc_context({"pdf.fonttype": 42}):  # journals refuse the default, Type 3 fonts
        figure.savefig(buffer := io.BytesIO(), format=kind, dpi=150)
    figure.set_layout_engine("none")  # the next format keeps this layout
    pyplot.close(figure)
    return buffer.getvalue()
