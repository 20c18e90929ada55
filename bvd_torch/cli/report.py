"""``bvd report``: the table, the figures and a page, from stored predictions."""

from __future__ import annotations

import io
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..report import page, tables
from ..results import storage
from ..sweeps import Sweep, load_sweep

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def run(arguments: Namespace) -> int:
    folder = arguments.folder.expanduser()
    out = folder / "report" if arguments.out is None else arguments.out.expanduser()
    name, options = decomposition_of(arguments)
    write_report(load_sweep(folder), folder, out, name, x=arguments.x, hue=arguments.hue, **options)
    return 0


def decomposition_of(arguments: Namespace) -> tuple[str | None, dict[str, Any]]:
    """From ``--loss``, ``--definition`` and ``--soft``. None leaves the choice to the predictions."""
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
    **options: Any,
) -> None:
    import matplotlib

    matplotlib.use("Agg")
    failed = [point for point, _ in result.failed]
    facts = []
    for point in (point for point in result.points if point not in failed):
        run = result.run(**point)
        decomposition = decomposition or run.losses[0]
        facts.append(page.facts_of(point, run))
    if decomposition is None or not facts:
        raise ValueError(f"no point of {folder} has results yet: {result.failed[0][1]}")

    table = result.table(decomposition, **options)
    figures = {"figure": result.plot(decomposition, x=x, hue=hue, **options)}
    if sum(table[name].nunique() > 1 for name in table.columns[: table.columns.get_loc("parameters")]) == 2:
        figures["heat_map"] = result.plot_heat_map(decomposition, x=x, y=hue, **options)
    files = {f"{name}.{kind}": _render(figure, kind) for name, figure in figures.items() for kind in ("png", "pdf")}
    title = f"{decomposition.replace('_', '-')} loss" + "".join(f", {name}={value}" for name, value in options.items())
    images = {name: files[f"{name}.png"] for name in figures}
    files["table.csv"] = tables.as_csv(table).encode()
    files["report.html"] = page.html(folder.resolve().name, title, table, images, facts).encode()
    for name, content in files.items():
        storage.write_atomically(out / name, content)
    print(tables.as_text(table))
    print(f"The table is of {title}. Wrote {', '.join(files)} in {out}", file=sys.stderr)


def _render(figure: Figure, kind: str) -> bytes:
    from matplotlib import pyplot, rc_context

    with rc_context({"pdf.fonttype": 42}):  # journals refuse the default, Type 3 fonts
        figure.savefig(buffer := io.BytesIO(), format=kind, dpi=150)
    pyplot.close(figure)
    return buffer.getvalue()
