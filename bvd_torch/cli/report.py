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

from .._utils.atomic import write_atomically
from ..report import figures, page
from ..report.layout import Canvas
from ..report.rows import axes_of, caption, show
from ..report.tables import RESULTS, as_csv, as_latex, as_text, frame, of_results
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
    suspects = None  # by the grid point that predicts unseen rows best
    for entry in result._entries:
        if entry.load is not None and not entry.failure:
            run = entry.load()
            decomposition = decomposition or run.losses[0]
            facts.append(page.facts_of(entry.point, run))
            if run._pool is not None and run._pool.scored and run.output != "scores":
                own = page.Suspects(entry.point, run)
                suspects = own if suspects is None or own.misfit < suspects.misfit else suspects
    if decomposition is None or not facts:
        raise ValueError(f"no grid point of {folder} has results yet: {result.failed[0][1]}")

    # The table and the figures share their rows, which are most of the work.
    rows = figures.figure_rows(result._entries, decomposition, _LEVEL, **options)
    axes = axes_of(rows)
    reference = _read_baseline(baseline, axes) if baseline else None
    drawn = {"figure": figures.plot(rows, decomposition, Canvas(xlabel=xlabel, ylabel=ylabel), x, hue, terms)}
    varying = [name for name, values in axes.items() if len(values) > 1]
    if len(varying) == 2 and {x, hue} <= {None, *varying}:
        drawn["heat_map"] = figures.heat_map(rows, decomposition, Canvas(xlabel=xlabel), x, hue, terms)
    shown = {"Results": of_results(rows)}
    texts = {"table.csv": as_csv(frame(rows, RESULTS)._without_noise()), "table.tex": as_latex(shown["Results"])}

    if reference is not None:
        compared = [term for term in terms or () if term != "train_error"] or None
        differences = result._differences(decomposition, reference, compared, level=_LEVEL, **options)
        drawn["comparison"] = differences.plot(Canvas())
        shown["Comparison"] = differences.display()
        texts["comparison.csv"] = as_csv(differences.frame())
        texts["comparison.tex"] = as_latex(shown["Comparison"])

    if suspects is not None:
        shown["Suspect rows"] = suspects.display()
        texts["suspect_rows.csv"] = as_csv(suspects.table)

    files = {f"{name}.{kind}": _render(figure, kind) for name, figure in drawn.items() for kind in ("png", "pdf")}
    images = {name: files[f"{name}.png"] for name in drawn}
    texts["report.html"] = page.html(caption(rows), shown, images, facts)
    files |= {name: text.encode() for name, text in texts.items()}
    for name, content in files.items():
        write_atomically(out / name, content)
    print(*map(as_text, shown.values()), sep="\n\n")
    print(f"Wrote {', '.join(files)} in {out}", file=sys.stderr)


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
