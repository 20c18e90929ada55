"""Ready data sets. Each function returns a ``Data``."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ._utils import seeds
from ._utils.arguments import check_choice, check_int
from .data import Data
from .data.cells import MISSING
from .data.eval_sets import check_names
from .data.io.arrays import read_npz
from .data.io.delimited import TextOptions
from .data.io.formats import read_openml, read_sheet, suffix_of
from .data.io.selection import Names, Selection, check_no_pool, listed
from .data.io.sheet import POSITION

__all__ = ["cifar10", "cifar100", "digits", "fashion_mnist", "mnist", "mnist1d", "npz", "openml", "table"]

StrPath = str | os.PathLike[str]


def digits(*, pool: int = 1000, seed: int = 0) -> Data:
    """Load scikit-learn's 1,797 digits as 64 features, all standardised alike. It needs no download."""
    from sklearn.datasets import load_digits

    raw = Data.split(*load_digits(return_X_y=True), pool=pool, seed=seed)
    return _standardised(raw.x.numpy(), raw.y, raw.x_eval.numpy(), raw.y_eval)


def mnist1d(*, pool: int = 20_000, points: int = 12_000, seed: int = 42) -> Data:
    """Generate MNIST-1D (Greydanus and Kobak), 40 features, with its authors' code. It needs no download."""
    from mnist1d.data import get_dataset_args, make_dataset

    pool = check_int(pool, "pool")
    total = pool + check_int(points, "points")
    settings = get_dataset_args()
    settings.num_samples = -(-total // 10) * 10  # the generator makes equally many of each class
    settings.train_split = 1.0
    settings.seed = check_int(seed, "seed", least=0)
    with seeds.fork_rng(torch.device("cpu")):
        made = make_dataset(settings)
    return _standardised(made["x"][:pool], made["y"][:pool], made["x"][pool:total], made["y"][pool:total])


def _standardised(x: np.ndarray, y: Any, x_eval: np.ndarray, y_eval: Any) -> Data:
    """Make data of float32 inputs, with the pool's one mean and deviation removed."""
    pool, points = (((rows - x.mean()) / x.std()).astype(np.float32) for rows in (x, x_eval))
    return Data(pool, y, points, y_eval)


def mnist(root: StrPath, *, normalize: Any = "pool") -> Data:
    """Load MNIST (LeCun, Cortes and Burges) as uint8 ``(rows, 1, 28, 28)``, kept under ``root``."""
    return _torchvision("MNIST", root, normalize)


def fashion_mnist(root: StrPath, *, normalize: Any = "pool") -> Data:
    """Load Fashion-MNIST (Xiao, Rasul and Vollgraf) as uint8 ``(rows, 1, 28, 28)``, kept under ``root``."""
    return _torchvision("FashionMNIST", root, normalize)


def cifar10(root: StrPath, *, normalize: Any = "pool") -> Data:
    """Load CIFAR-10 (Krizhevsky, Nair and Hinton) as uint8 ``(rows, 3, 32, 32)``, kept under ``root``."""
    return _torchvision("CIFAR10", root, normalize)


def cifar100(root: StrPath, *, normalize: Any = "pool") -> Data:
    """Load CIFAR-100 (Krizhevsky, Nair and Hinton) as uint8 ``(rows, 3, 32, 32)``, kept under ``root``."""
    return _torchvision("CIFAR100", root, normalize)


def _torchvision(name: str, root: StrPath, normalize: Any) -> Data:
    import torchvision

    source = getattr(torchvision.datasets, name)
    folder = Path(root).expanduser().absolute()
    cifar = name.startswith("CIFAR")
    try:
        # download=True also unpacks archives that are already there, without a network.
        with redirect_stdout(sys.stderr):
            parts = [source(str(folder), train=train, download=True) for train in (True, False)]
    except (OSError, RuntimeError, EOFError) as error:
        files = [source.filename] if cifar else [file for file, _ in source.resources]
        raise OSError(
            f"could not download or read {name} ({' '.join(str(error).split())}). Get {', '.join(files)} "
            f"from {source.url if cifar else source.mirrors[0]} and put {'it' if cifar else 'them'} in the "
            f"writable folder {folder if cifar else folder / name / 'raw'}"
        ) from error
    x, x_eval = (part.data.transpose(0, 3, 1, 2) if cifar else part.data[:, None] for part in parts)
    return Data(x, parts[0].targets, x_eval, parts[1].targets, normalize=normalize)


def npz(
    path: StrPath,
    *,
    pool: int | None = None,
    seed: int = 0,
    task: str | None = None,
    normalize: Any = "pool",
    clusters: str | None = None,
    out_of_bag: bool = False,
) -> Data:
    """Load the arrays ``x``, ``y``, ``x_eval`` and ``y_eval`` of a ``.npz`` file; or ``x`` and ``y``, to split.

    Names may be in any letter case. ``normalize`` applies to uint8 images; other arrays are left as they are.

    Args:
        pool, out_of_bag: for ``x`` and ``y`` alone, give one; see ``Data.split`` and ``Data.out_of_bag``.
        clusters: the name of the array with each row's cluster. That of ``x_eval``'s has ``_eval`` after it.
    """
    rows = ["x", "y"] if clusters is None else ["x", "y", clusters.lower()]
    arrays = read_npz(Path(path).expanduser(), rows, [*rows, *(f"{name}_eval" for name in rows)])
    if isinstance(normalize, str) and normalize == "pool":
        normalize = "pool" if arrays["x"].dtype == np.uint8 and arrays["x"].ndim > 2 else None
    options: dict[str, Any] = {"task": task, "normalize": normalize, "clusters": clusters and arrays[rows[-1]]}
    if "x_eval" in arrays:
        if pool is not None or out_of_bag:
            given = "out_of_bag" if out_of_bag else f"pool={pool}"
            raise ValueError(f"{path} has its own points (x_eval), so {given} cannot apply")
        eval_clusters = clusters and arrays[f"{rows[-1]}_eval"]
        return Data(
            arrays["x"], arrays["y"], arrays["x_eval"], arrays["y_eval"], eval_clusters=eval_clusters, **options
        )
    check_no_pool(pool, out_of_bag)
    if out_of_bag:
        return Data.out_of_bag(arrays["x"], arrays["y"], **options)
    if pool is None:
        raise ValueError(f"{path} has no x_eval and y_eval, so pass pool= (--pool), the number of rows to train on")
    return Data.split(arrays["x"], arrays["y"], pool=pool, seed=seed, **options)


def table(
    path: StrPath,
    target: Names | None = None,
    *,
    pool: int | None = None,
    seed: int = 0,
    task: str | None = None,
    nominal: Names = (),
    numeric: Names = (),
    drop: Names = (),
    keep: Names = (),
    drop_unlabelled: bool = False,
    clusters: str | int | None = None,
    out_of_bag: bool = False,
    eval_sets: Mapping[str, StrPath] | None = None,
    totals: bool | None = None,
    missing: str | Sequence[str] = MISSING,
    header: bool | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
) -> Data:
    """Read a CSV, TSV or ARFF file, gzipped or not, or a Parquet or Excel file. ``describe()`` says how it was read.

    Args:
        target: the column to predict, by name or by position from 0 (-1 is the last); several for a regression
            with several outputs. In ARFF it is the last by default.
        pool: the rows to draw training sets from, chosen by ``seed``; by default two thirds. The rest are the points.
        task: by default words and a few whole numbers are classes, and other numbers are regression.
        nominal: columns to take as nominal whatever they hold, or ``"all"``.
        numeric: columns to take as numbers, without their unit, as in ``181 mm``.
        drop: columns to leave out of the inputs. A run in memory still has them, in ``Run.columns``.
        keep: columns to store with a run. By default a stored run holds none of the table's cells.
        drop_unlabelled: leave out the rows without a target, which are otherwise refused.
        clusters: the column, such as a patient's id, that says which rows belong together. It is no input.
        out_of_bag: in place of a split, put all rows in the pool, as ``Data.out_of_bag`` does.
        eval_sets: by name, further files with the same columns to evaluate at; see ``Run.on``.
        missing: the cells that mean a missing value, in any letter case. An empty one always does.
        totals: whether the table has a row of totals, which is left out; for where the file does not show it.
        header, separator, decimal, encoding, sheet: for where the file does not show them.
    """
    if decimal is not None:
        check_choice(decimal, "decimal", (".", ","))
    options = TextOptions(header, separator, decimal, encoding, ("", *map(str, listed(missing))))
    if target is None and suffix_of(Path(path)) == ".arff":
        target = -1
    named = next((name for name in listed(target) if isinstance(name, str) and not POSITION.fullmatch(name)), None)
    selection = Selection(target, nominal, numeric, drop, keep, clusters, drop_unlabelled, totals, options.missing)
    found = read_sheet(Path(path).expanduser(), named, options, sheet)
    data = selection.as_data(found, pool=pool, seed=seed, task=task, out_of_bag=out_of_bag)
    for name, other in check_names(eval_sets or {}).items():
        data = selection.with_eval_set(data, name, read_sheet(Path(other).expanduser(), named, options, sheet))
    return data


def openml(
    id: int,
    *,
    target: Names | None = None,
    pool: int | None = None,
    seed: int = 0,
    task: str | None = None,
    nominal: Names = (),
    numeric: Names = (),
    drop: Names = (),
    keep: Names = (),
    drop_unlabelled: bool = False,
    clusters: str | int | None = None,
    out_of_bag: bool = False,
    totals: bool | None = None,
    root: StrPath | None = None,
) -> Data:
    """Download the data set with this number on OpenML into ``root``, by scikit-learn. See ``table``."""
    found, default_targets = read_openml(check_int(id, "id"), None if root is None else os.fspath(root))
    target = default_targets if target is None else target
    selection = Selection(target, nominal, numeric, drop, keep, clusters, drop_unlabelled, totals)
    return selection.as_data(found, pool=pool, seed=seed, task=task, out_of_bag=out_of_bag)
