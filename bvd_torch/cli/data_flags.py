"""From the flags of ``bvd sweep`` to the data and the plan."""

from __future__ import annotations

import warnings
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from .. import datasets
from ..data import Data
from ..data.io.arrays import read_arrays
from ..data.loaders import read_npz
from ..plans import Bootstrap, Disjoint, Fixed, Indices, Plan, Subsample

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
_DRAWN: dict[str, Any] = {"subsample": Subsample, "disjoint": Disjoint, "bootstrap": Bootstrap}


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
    """Return the function that loads ``--data``, and the keyword arguments that it takes."""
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


def make_plan(arguments: Namespace, values: Namespace, pool: int) -> Plan:
    """Make the plan. ``values`` has the numeric flags at one grid point."""
    plan = _drawn_plan(arguments, values, pool) if arguments.indices is None else _given_plan(arguments, values)
    if plan.members < 2:
        flag = "--members" if arguments.indices is None else "the members of --indices"
        raise ValueError(f"{flag} must be at least 2 to tell bias from variance, not {plan.members}")
    return plan


def _drawn_plan(arguments: Namespace, values: Namespace, pool: int) -> Plan:
    if arguments.plan == "fixed":
        _refuse(arguments, ["--size", "--stratify"], "--plan fixed, which gives each member the whole pool")
        return Fixed(values.members, label_noise=values.label_noise)
    size = values.size
    if size and size > pool and arguments.plan != "bootstrap":
        raise ValueError(f"--size must not exceed the pool of {pool} rows, but is {size}")
    if size and 2 * size > pool and "--plan" not in arguments.given:
        raise ValueError(
            f"--size {size} is above half the pool of {pool} rows, so members would share rows and their variance "
            f"would come out too low. Use at most {pool // 2}, or pass --plan subsample for the terms given this pool"
        )
    if arguments.plan == "subsample":
        size = size or max(1, pool // 2)
    plan: Plan = _DRAWN[arguments.plan](
        values.members, size, label_noise=values.label_noise, stratify=arguments.stratify
    )
    return plan


def _given_plan(arguments: Namespace, values: Namespace) -> Plan:
    _refuse(arguments, ["--plan", "--members", "--size", "--stratify"], "--indices, which gives each member's rows")
    path: Path = arguments.indices.expanduser()
    if path.suffix.lower() != ".npy":
        raise ValueError(f"--indices must be a .npy file of row numbers (members, size), not {path}")
    return Indices(read_arrays(path)[""], label_noise=values.label_noise)


def _refuse(arguments: Namespace, flags: list[str], beside: str) -> None:
    for flag in flags:
        if flag in arguments.given:
            raise ValueError(f"{flag} does not apply to {beside}")
