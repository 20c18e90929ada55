"""Inputs that stay in a torch ``Dataset`` and are read on demand, by ``DataLoader`` workers."""

from __future__ import annotations

import hashlib
import multiprocessing
import pickle
import signal
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, get_worker_info

from .._utils import seeds
from .._utils.arguments import check_int
from . import features
from .features import Inputs
from .labels import label_array
from .torch_datasets import by_key, check_dataset, is_indexed, read_pair

# Row numbers, and the seed of the global generators while those rows are read.
Request = tuple[Sequence[int], int]

_CPU = torch.device("cpu")
_SCAN_BATCH = 16
_SAMPLED_ROWS = 64


@dataclass(frozen=True, eq=False)
class LazyRows:
    """``example`` is a batch of the first row. ``digest`` stands for the rows in a sweep's fingerprint."""

    dataset: Any
    name: str
    workers: int
    example: Inputs
    digest: str = ""

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, rows: Sequence[int]) -> tuple[Inputs, list[Any]]:
        """A batch and its labels. Random transforms draw from the global generators as they stand."""
        inputs = []
        labels = []
        for row in rows:
            try:
                x, label = read_pair(self.dataset[row], self.name, row)
            except Exception as error:
                error.add_note(f"at row {row} of {self.name}")
                raise
            inputs.append(x)
            labels.append(label)
        name = f"a batch of {self.name}"
        return features.match_inputs(self.example, features.read_columns(by_key(inputs), name), name), labels

    def read_seeded(self, request: Request) -> tuple[Inputs, list[Any]]:
        """The same in any process, and without a trace in its generators."""
        rows, seed = request
        # A worker has no generators to protect, and may have been forked while another thread held their lock.
        with seeds.fork_rng(_CPU) if get_worker_info() is None else nullcontext():
            seeds.seed_everything(seed, _CPU)
            return self.read(rows)

    def batches(self, requests: Iterable[Request]) -> Iterator[tuple[Inputs, list[Any]]]:
        """``read_seeded`` of each request in turn, read ahead by the workers."""
        # A daemon, such as a worker of multiprocessing.Pool, may start no processes.
        workers = 0 if multiprocessing.current_process().daemon else self.workers
        loader = DataLoader(
            _ByRequest(self),
            batch_size=None,
            sampler=requests,
            num_workers=workers,
            collate_fn=tuple,
            worker_init_fn=_ignore_interrupts,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        yield from loader

    def subset(self, rows: Sequence[int]) -> LazyRows:
        return replace(self, dataset=Subset(self.dataset, rows))

    def __getstate__(self) -> bytes:
        """By value, as transforms are often lambdas, and datasets classes of a script that workers lack."""
        import cloudpickle

        return bytes(cloudpickle.dumps(vars(self)))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


def _ignore_interrupts(worker: int) -> None:
    """Ctrl-C reaches every process, but a stored sweep needs its workers until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


class _ByRequest(Dataset[Any]):
    def __init__(self, rows: LazyRows) -> None:
        self._rows = rows

    def __getitem__(self, request: Any) -> Any:
        x, labels = self._rows.read_seeded(request)
        # A tensor from a worker keeps a file open for as long as it lives.
        return x, [label_array(label).copy() if isinstance(label, torch.Tensor) else label for label in labels]


def open_lazily(datasets: Mapping[str, Any], workers: Any, labels: Sequence[Any]) -> list[tuple[Any, Any]]:
    """The rows and labels of each dataset. Every row is read once or, where ``labels`` has the set's, only a few."""
    workers = min(8, torch.get_num_threads() - 1) if workers is None else check_int(workers, "num_workers", least=0)
    return [_open(dataset, name, workers, own) for (name, dataset), own in zip_longest(datasets.items(), labels)]


def _open(dataset: Any, name: str, workers: int, labels: Any) -> tuple[LazyRows, Any]:
    check_dataset(dataset, name)
    if not is_indexed(dataset):
        raise ValueError(f"lazy=True reads rows by number, so {name} needs __getitem__ and __len__, not only __iter__")
    if not len(dataset):
        raise ValueError(f"{name} has no rows")
    with seeds.fork_rng(_CPU):
        seeds.seed_everything(0, _CPU)
        example = features.read_columns(by_key([read_pair(dataset[0], name, 0)[0]]), name)
    lazy = LazyRows(dataset, name, workers, example)
    count = len(lazy) if labels is None else min(len(lazy), _SAMPLED_ROWS)
    rows = [place * len(lazy) // count for place in range(count)]
    digest = hashlib.sha256(f"{len(lazy)} rows like {features.layout(example)}".encode())
    found = []
    for x, own in lazy.batches((rows[start : start + _SCAN_BATCH], start) for start in range(0, count, _SCAN_BATCH)):
        found += own
        for tensor in features.tensors_in(x):
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    _check_labels_repeat(found[:_SAMPLED_ROWS], rows[:_SAMPLED_ROWS], lazy)
    if labels is not None:
        _check_given_labels(labels, found, rows, lazy)
    return replace(lazy, digest=f"lazy rows #{digest.hexdigest()[:16]}"), found if labels is None else labels


def _check_labels_repeat(labels: list[Any], rows: list[int], lazy: LazyRows) -> None:
    """A mask that is flipped with its image would be kept as it was first drawn, beside other draws of the image."""
    for row, label in zip(rows, labels, strict=True):
        _, (again,) = lazy.read_seeded(([row], seeds.derive(row, "again")))
        if repr(label_array(label).tolist()) != repr(label_array(again).tolist()):  # as text, NaN equals NaN
            raise ValueError(
                f"lazy=True reads labels once, but row {row} of {lazy.name} gave two different ones; move a random "
                "transform that changes the label, such as a flip of an image with its mask, into a Custom fit"
            )


def _check_given_labels(given: Any, found: list[Any], rows: list[int], lazy: LazyRows) -> None:
    if len(given) != len(lazy):
        raise ValueError(f"{lazy.name} has {len(lazy)} rows, but {len(given)} labels are given for it")
    for row, ours, theirs in zip(rows, label_array(given)[rows], label_array(found), strict=True):
        if not np.array_equal(np.ravel(ours), np.ravel(theirs).astype(np.ravel(ours).dtype)):
            raise ValueError(f"row {row} of {lazy.name} has the label {theirs}, but {ours} is given for it")


def example_of(x: Inputs | LazyRows) -> Inputs:
    """Rows in memory that have the types and shapes of ``x``."""
    return x.example if isinstance(x, LazyRows) else x


def count_rows(x: Inputs | LazyRows) -> int:
    return len(x) if isinstance(x, LazyRows) else features.count_rows(x)


def layout(x: Inputs | LazyRows) -> str:
    if isinstance(x, LazyRows):
        return f"read on demand, each row as {features.layout(features.map_inputs(lambda t: t[0], x.example))}"
    return features.layout(x)


def take_rows(x: Inputs | LazyRows, rows: torch.Tensor) -> Inputs | LazyRows:
    return x.subset(rows.tolist()) if isinstance(x, LazyRows) else features.map_inputs(lambda t: t[rows], x)


def concatenate(parts: Sequence[Any]) -> Inputs | LazyRows:
    """Lazy if the first part is."""
    if not isinstance(parts[0], LazyRows):
        return features.concatenate(parts)
    datasets = [part.dataset if isinstance(part, LazyRows) else _InMemory(part) for part in parts]
    return replace(parts[0], dataset=ConcatDataset(datasets), name="the joined evaluation sets")


class _InMemory(Dataset[Any]):
    def __init__(self, x: Inputs) -> None:
        self._x = x

    def __len__(self) -> int:
        return features.count_rows(self._x)

    def __getitem__(self, row: int) -> tuple[Inputs, None]:
        return features.map_inputs(lambda tensor: tensor[row].cpu(), self._x), None
