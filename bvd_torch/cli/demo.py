"""Double descent on scikit-learn's digits: what ``bvd demo`` runs."""

from __future__ import annotations

from argparse import Namespace
from functools import partial
from pathlib import Path

import torch

from .. import datasets, models
from ..data import Data
from ..learners import Net
from ..plans import Disjoint
from ..report.tables import as_text, of_results
from ..sweeps import Sweep, sweep

WIDTHS = (2, 3, 4, 6, 8, 10, 12, 16, 24, 40, 64, 128)
SIZE = 500
PLAN = Disjoint(members=50, size=SIZE, label_noise=0.2)
_TITLES = {"squared": "Squared loss of the softmax", "zero_one": "Zero-one loss (Kohavi and Wolpert)"}


def run(arguments: Namespace) -> int:
    data = datasets.digits()
    out = arguments.out.expanduser()

    def setup(width: int) -> tuple[Net, Data, Disjoint]:
        model = partial(models.mlp, 64, [width], 10)
        adam = partial(torch.optim.Adam, lr=0.03)
        return Net(model, steps=1000, batch_size=SIZE, optimizer=adam), data, PLAN

    result = sweep(setup, {"width": WIDTHS}, out=out, device=arguments.device)
    _draw(result, out / "double_descent.png")
    for decomposition, title in _TITLES.items():
        print(f"{title}\n{as_text(of_results(result._rows(decomposition)))}\n")
    print(f"Wrote {out / 'results.csv'} and {out / 'double_descent.png'}")
    return 0


def _draw(result: Sweep, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    for ax, (decomposition, title) in zip(figure.subplots(1, 2), _TITLES.items(), strict=True):
        result.plot(decomposition, ax=ax, legend=False)
        ax.set_title(title)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.suptitle(
        f"Digits, one hidden layer: {PLAN.members} members a width, each trained on {SIZE} rows with "
        f"{PLAN.label_noise:.0%} wrong labels. Bands are 95% intervals.",
        fontsize="medium",
    )
    figure.savefig(path, dpi=130)
