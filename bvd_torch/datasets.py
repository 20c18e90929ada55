"""Ready data sets. Each function returns a ``Data``."""

from __future__ import annotations

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ._utils import seeds
from ._utils.arguments import check_int
from .data.data import Data
from .data.features import standardise
from .data.io.arrays import read_npz
from .data.io.tables import openml, table

__all__ = ["cifar10", "cifar100", "digits", "fashion_mnist", "mnist", "mnist1d", "npz", "openml", "table"]


StrPath = str | os.PathLike[str]


def digits(*, pool: int = 1000, seed: int = 0) -> Data:
    """Load scikit-learn's 1,797 digits as 64 features, all standardised alike. It needs no download."""
    from sklearn.datasets import load_digits

    raw = Data.split(*load_digits(return_X_y=True), pool=pool, seed=seed)
    x, x_eval = standardise(raw.x.numpy(), raw.x_eval.numpy())
    return Data(x, raw.y, x_eval, raw.y_eval)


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
    x, x_eval = standardise(made["x"][:pool], made["x"][pool:total])
    return Data(x, made["y"][:pool], x_eval, made["y"][pool:total])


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
    if out_of_bag:
        if pool is not None:
            raise ValueError(f"pool={pool} cannot apply with out_of_bag, which puts every row in the pool")
        return Data.out_of_bag(arrays["x"], arrays["y"], **options)
    if pool is None:
        raise ValueError(f"{path} has no x_eval and y_eval, so pass pool= (--pool), the number of rows to train on")
    return Data.split(arrays["x"], arrays["y"], pool=pool, seed=seed, **options)
