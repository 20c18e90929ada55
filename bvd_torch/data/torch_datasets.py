"""Reading a torch ``Dataset`` of ``(input, label)`` pairs, and holding it in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from .._utils import limits, seeds
from ..decompose.inputs import as_tensor
from .features import Inputs, check_dense_numbers, tensors_in

_CPU = torch.device("cpu")


def is_indexed(dataset: Any) -> bool:
    return hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


def check_dataset(dataset: Any, name: str) -> None:
    if isinstance(dataset, DataLoader):
        raise ValueError(f"{name} must be a Dataset of rows, not a DataLoader of batches; pass its .dataset")


def read_pair(item: Any, name: str, row: int) -> tuple[Inputs, Any]:
    """Return one row's input, as a tensor or a dict of them, and its label."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise ValueError(f"{name} must give (input, label) pairs, but row {row} is {item!r:.80}")
    x, label = item
    if isinstance(x, Mapping):
        return {key: _read_input(value, name) for key, value in x.items()}, label
    return _read_input(x, name), label


def _read_input(value: Any, name: str) -> Tensor:
    check_dense_numbers(value, f"an input of {name}")
    tensor = as_tensor(value, name)
    is_image = hasattr(value, "getbands")
    return torch.atleast_3d(tensor).permute(2, 0, 1) if is_image else tensor


def by_key(rows: Sequence[Any]) -> Any:
    """Turn a list of dicts into a dict of lists. A list of tensors stays one."""
    if rows and isinstance(rows[0], dict):
        return {key: [row[key] for row in rows] for key in rows[0]}
    return rows


def read_datasets(
    train_dataset: Any, eval_dataset: Any, eval_sets: Mapping[str, Any], read: Callable[[dict[str, Any]], list[Any]]
) -> tuple[Any, Any, dict[str, Any]]:
    """Read ``(x, y)`` of the first two, and ``(x, y, clusters)`` of each further set.

    ``read`` takes them all by name.
    """
    datasets = {"train_dataset": train_dataset, "eval_dataset": eval_dataset}
    clusters = {}
    for name, given in eval_sets.items():
        has_clusters = isinstance(given, tuple) and len(given) == 2
        datasets[f"eval_sets[{name!r}]"], clusters[name] = given if has_clusters else (given, None)
    pool, points, *others = read(datasets)
    return pool, points, {name: (*pair, clusters[name]) for name, pair in zip(eval_sets, others, strict=True)}


def collect(datasets: Mapping[str, Any]) -> list[tuple[Any, list[Any]]]:
    """Read each dataset's inputs and labels, or refuse at once if its first row shows that it cannot fit."""
    with seeds.fork_rng(_CPU):
        seeds.seed_everything(0, _CPU)
        needed = 0
        for name, dataset in datasets.items():
            check_dataset(dataset, name)
            if is_indexed(dataset) and len(dataset):
                needed += len(dataset) * _count_bytes(read_pair(dataset[0], name, 0)[0])
                _check_fits(needed, name)
        seeds.seed_everything(0, _CPU)
        return [_collect(dataset, name) for name, dataset in datasets.items()]


def _collect(dataset: Any, name: str) -> tuple[Any, list[Any]]:
    items: Iterable[Any] = (dataset[row] for row in range(len(dataset))) if is_indexed(dataset) else dataset
    declared = len(dataset) if hasattr(dataset, "__len__") else 0
    inputs = []
    labels = []
    checked = 0
    for row, item in enumerate(items):
        x, label = read_pair(item, name, row)
        if row == checked:  # a stream may not tell its length
            checked = max(declared, row + 1 + row // 8)
            _check_fits(checked * _count_bytes(x), name)
        inputs.append(x)
        labels.append(label)
    return by_key(inputs), labels


def _count_bytes(x: Inputs) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(x))


def _check_fits(needed: int, name: str) -> None:
    # The rows are held twice while they are stacked.
    limits.check_memory(2 * needed, f"reading {name}", "pass lazy=True to read rows on demand")
