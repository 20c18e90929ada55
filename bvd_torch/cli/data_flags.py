"""From the flags of ``bvd sweep`` to the data."""

from __future__ import annotations

import warnings
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from .. import datasets
from ..data import Data
from ..data.loaders import read_npz

_GENERATED = ("digits", "mnist1d")
_DOWNLOADED = ("mnist", "fashion_mnist", "cifar10", "cifar100")
_OF_FILES = ("missing", "header", "separator", "decimal", "encoding", "sheet")
_OF_TABLES = (
    "target",
    "pool",
    "task",
    "nominal",
    "numeric",
    "drop",
    "keep",
    "drop_unlabelled",
    "totals",
    "clusters",
    "out_of_bag",
)


def load_data(arguments: Namespace) -> Data:
    load, takes = _find_loader(arguments)
    given = {flag: value for flag in _OF_TABLES + _OF_FILES if (value := getattr(arguments, flag)) is not None}
    if stray := [flag for flag in given if flag not in takes]:
        raise ValueError(f"--{stray[0].replace('_', '-')} does not apply to --data {arguments.data}")
    if "--root" in arguments.given and "root" not in takes:
        warnings.warn(f"--root has no effect, as --data {arguments.data} is not downloaded", stacklevel=1)
    if "root" in takes:
        given["root"] = arguments.root.expanduser()
    eval_files = _name_eval_files(arguments.eval_set)
    if "eval_sets" in takes:
        return load(**given, eval_sets=eval_files)
    data = load(**given)
    if eval_files and data.columns is not None:
        raise ValueError(f"--eval-set does not apply to --data {arguments.data}; give its ARFF file as --data")
    return data.with_eval_sets({name: _read_eval_arrays(file) for name, file in eval_files.items()})


def _find_loader(arguments: Namespace) -> tuple[Callable[..., Data], tuple[str, ...]]:
    """The function that loads ``--data``, and the keyword arguments that it takes."""
    name = arguments.data.lower().replace("-", "_")
    if name in _GENERATED:
        return getattr(datasets, name), ("pool",)
    if name in _DOWNLOADED:
        return getattr(datasets, name), ("root",)
    if name.startswith("openml:") and name[7:].isdigit():
        return partial(datasets.openml, int(name[7:])), (*_OF_TABLES, "root")
    path = Path(arguments.data).expanduser()
    if not path.is_file():
        known = ", ".join([*_GENERATED, *_DOWNLOADED, "openml:ID"])
        raise ValueError(f"--data must be one of {known} or a file, but there is no file {path}")
    if path.suffix.lower() == ".npz":
        return partial(datasets.npz, path), ("pool", "task", "clusters", "out_of_bag")
    return partial(datasets.table, path), (*_OF_TABLES, *_OF_FILES, "eval_sets")


def _name_eval_files(given: list[str]) -> dict[str, Path]:
    files = {}
    for text in given:
        name, _, file = text.partition("=")
        if not file or name in files:
            raise ValueError(f"--eval-set must be NAME=FILE, with a name of its own, not {text!r}")
        files[name] = Path(file).expanduser()
    return files


def _read_eval_arrays(path: Path) -> list[Any]:
    arrays = read_npz(path, ["x", "y"], ["x", "y", "clusters"])
    return [arrays[name] for name in ("x", "y", "clusters") if name in arrays]
