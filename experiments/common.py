"""What the scripts share: their flags, their three sizes, their data and their output."""

import argparse
import math
import shutil
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import bvd_torch as bvd

T = TypeVar("T")
DOWNLOADS = Path("~/.cache/bvd_torch").expanduser()
BIAS, VARIANCE, NOISE = "#0072B2", "#D55E00", "#009E73"

# Kohavi and Wolpert's data sets: the file under uci/, its target, its number on OpenML, and a member's rows.
UCI: dict[str, tuple[str, str, int | None, int]] = {
    "anneal": ("anneal.arff", "class", 2, 100),
    "chess": ("chess.arff", "class", 3, 250),
    "DNA": ("dna.tsv.gz", "target", 40670, 100),
    "LED-24": ("led24.tsv.gz", "target", 40677, 250),
    "hypothyroid": ("hypothyroid.csv", "class", None, 250),
    "segment": ("segment.arff", "class", 36, 250),
    "satimage": ("satimage.tsv.gz", "target", 182, 250),
    "soybean": ("soybean.arff", "class", 42, 100),
    "tic-tac-toe": ("tic-tac-toe.arff", "Class", 50, 100),
}
MNIST_PARTS = ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1")
HYPOTHYROID = "https://archive.ics.uci.edu/ml/machine-learning-databases/thyroid-disease/hypothyroid.data"


class Experiment:
    """A script's command line. Its sweeps are stored under ``--out``, so an interrupted run resumes."""

    def __init__(self, description: str | None, *, takes_widths: bool = False) -> None:
        self.name = Path(sys.argv[0]).stem
        self._start = time.perf_counter()
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--data", metavar="DIR", type=Path, help="see docs/gallery.md (default: download)")
        parser.add_argument("--out", metavar="DIR", type=Path, default="runs", help="(default: runs)")
        parser.add_argument("--device", metavar="D", help="(default: cuda where there is one)")
        sizes = parser.add_mutually_exclusive_group()
        sizes.add_argument("--full", dest="size", action="store_const", const="full", help="the paper's size")
        sizes.add_argument("--tiny", dest="size", action="store_const", const="tiny", help="a size for tests")
        if takes_widths:
            parser.add_argument("--widths", metavar="N", type=int, nargs="+", help="in place of the size's own")
        flags = parser.parse_args()
        self.widths: list[int] | None = getattr(flags, "widths", None)
        if flags.data is not None and not flags.data.is_dir():
            parser.error(f"--data must be a folder, but there is no folder {flags.data}")
        self._data = flags.data
        self._out = flags.out
        self.device = flags.device
        self._size = flags.size or "default"

    def pick(self, tiny: T, default: T, full: T) -> T:
        return {"tiny": tiny, "default": default, "full": full}[self._size]

    def sweep(self, setup: Callable[..., Any], grid: Mapping[str, Iterable[Any]], part: str = "sweep") -> bvd.Sweep:
        return bvd.sweep(setup, grid, out=self.folder(part), device=self.device)

    def folder(self, part: str = "sweep") -> Path:
        return Path(self._out, self.name, f"{self._size}-{part}")

    def save(self, table: pd.DataFrame, figure: Figure) -> None:
        self._out.mkdir(parents=True, exist_ok=True)
        stem = self._out / self.name
        table.to_csv(f"{stem}.csv", index=False)
        figure.savefig(f"{stem}.png", dpi=100)
        print(table.drop(columns=table.filter(regex="stderr|caveat").columns).to_string(index=False))
        print(f"Wrote {stem}.csv and {stem}.png in {time.perf_counter() - self._start:.0f} s", file=sys.stderr)

    def uci(self) -> dict[str, bvd.Data]:
        """Load the nine data sets, or two at the tiny size, each with a pool of twice a member's rows."""
        return {name: self._uci(name) for name in self.pick(["anneal", "hypothyroid"], list(UCI), list(UCI))}

    def _uci(self, name: str) -> bvd.Data:
        file, target, number, size = UCI[name]
        nominal = "all" if name in ("DNA", "LED-24") else ()  # their values are written 0 and 1
        options: dict[str, Any] = {"pool": 2 * size, "task": "classification", "nominal": nominal}
        if self._data is not None:
            return bvd.datasets.table(self._data / "uci" / file, target, **options)
        if number is not None:
            return bvd.datasets.openml(number, root=DOWNLOADS, **options)
        with tempfile.TemporaryDirectory() as folder:
            path = urllib.request.urlretrieve(HYPOTHYROID, Path(folder, file))[0]
            return bvd.datasets.table(path, 0, header=False, **options)

    def mnist(self, normalize: tuple[float, float] = (0, 1)) -> bvd.Data:
        """Load MNIST, by default with pixels from 0 to 1."""
        if self._data is None:
            data = bvd.datasets.mnist(DOWNLOADS, normalize=normalize)
        elif all((self._data / f"MNIST/raw/{part}-ubyte").exists() for part in MNIST_PARTS):
            data = bvd.datasets.mnist(self._data, normalize=normalize)
        else:
            with tempfile.TemporaryDirectory() as folder:  # torchvision unpacks in place, and --data may be read-only
                Path(folder, "MNIST/raw").mkdir(parents=True)
                for archive in (f"MNIST/raw/{part}-ubyte.gz" for part in MNIST_PARTS):
                    shutil.copyfile(self._data / archive, Path(folder, archive))
                data = bvd.datasets.mnist(folder, normalize=normalize)
        return self._cut(data, 1000, 100, normalize) if self._size == "tiny" else data

    def cifar10(self) -> bvd.Data:
        """Load CIFAR-10; the default size takes the first 6,500 training and 2,000 test images."""
        subset = self._data and self._data / "cifar10-subset.npz"
        if self._size != "full" and subset and subset.exists():
            data = bvd.datasets.npz(subset)
        else:
            data = bvd.datasets.cifar10(self._data or DOWNLOADS)
        return self._cut(data, *self.pick((200, 50), (6500, 2000), (50_000, 10_000)), "pool")

    @staticmethod
    def _cut(data: bvd.Data, pool: int, points: int, normalize: Any) -> bvd.Data:
        return bvd.Data(data.x[:pool], data.y[:pool], data.x_eval[:points], data.y_eval[:points], normalize=normalize)


def panels(columns: int, rows: int = 1, *, width: float = 5.0, height: float = 3.8) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def legend_below(figure: Figure) -> None:
    """Draw one legend for all panels."""
    keys = {label: handle for ax in figure.axes for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)}
    figure.legend(keys.values(), keys, loc="outside lower center", ncols=len(keys), frameon=False)


def both_losses(result: bvd.Sweep, title: str, **options: Any) -> tuple[pd.DataFrame, Figure]:
    """Make the table and the figure of a sweep over one axis, under squared and zero-one loss."""
    figure, axes = panels(2, height=4.1)
    for ax, name in zip(axes, ("squared", "zero_one"), strict=True):
        result.plot(name, ax=ax, legend=False, **options)
    legend_below(figure)
    figure.suptitle(title)
    return both_tables(result), figure


def both_tables(result: bvd.Sweep) -> pd.DataFrame:
    return pd.concat([result.table(name) for name in ("squared", "zero_one")], ignore_index=True)


def stack(column: str, tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Put tables below each other, told apart by a first column."""
    return pd.concat(tables, names=[column]).reset_index(column).reset_index(drop=True)


def bars(table: pd.DataFrame, x: str, title: str) -> Figure:
    """Draw a panel for each data set, with the variance stacked on the bias and the loss's standard error."""
    sets = table.groupby("data", sort=False)
    figure, axes = panels(3, math.ceil(len(sets) / 3), width=3.2, height=2.4)
    for ax, (name, rows) in zip(axes, sets, strict=False):
        places = rows[x].astype(str)
        ax.bar(places, rows.bias, color=BIAS, label="bias")
        top: dict[str, Any] = {"color": VARIANCE, "hatch": "//", "edgecolor": "white", "linewidth": 0}
        ax.bar(places, rows.variance, bottom=rows.bias, yerr=rows.loss_stderr, label="variance", **top)
        ax.set(title=name, xlabel=x, ylabel="zero-one loss")
    legend_below(figure)
    figure.suptitle(title)
    return figure
