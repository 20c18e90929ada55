"""Inputs that stay in a torch ``Dataset`` and are read on demand, by ``DataLoader`` workers."""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import pickle
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, get_worker_info

from .._utils import seeds
from .._utils.arguments import check_int
from ..identity import generators_in, is_user_code, parts, walk
from ..identity.description import value_digest
from . import features, readers
from .features import Inputs
from .labels import label_array
from .torch_datasets import by_key, check_dataset, is_indexed, read_pair

# Row numbers, and the seed of the global generators while those rows are read.
Request = tuple[Sequence[int], int]

_CPU = torch.device("cpu")
_DEFAULT_START = multiprocessing.get_all_start_methods()[0]
_SCAN_BATCH = 16
_SAMPLED_ROWS = 64
_TEXTS_TRIED_AS_FOLDERS = 100  # the nearest, which are the dataset's own attributes


@dataclass(frozen=True, eq=False)
class LazyRows:
    """``example`` is a batch of the first row, and ``read_digest`` a hash of the rows that were read at first.

    ``generators`` are the dataset's own, such as a transform's, which are seeded along with the global ones.
    """

    dataset: Any
    name: str
    workers: int
    example: Inputs
    generators: tuple[Any, ...] = ()
    read_digest: str = ""
    all_read: bool = True

    def __len__(self) -> int:
        return len(self.dataset)

    @cached_property
    def digest(self) -> str:
        """What stands for the rows in a sweep's fingerprint."""
        unread = None if self.all_read else _sources(self.dataset)
        return f"lazy rows {value_digest([self.read_digest, unread])}"

    def read(self, rows: Sequence[int]) -> tuple[Inputs, list[Any]]:
        """Read a batch and its labels. Random transforms draw from the global generators as they stand."""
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
        """Read a batch that is the same in any process, and leave no trace in the generators."""
        rows, seed = request
        # A worker has no generators to protect, and may have been forked while another thread held their lock.
        with seeds.fork_rng(_CPU) if get_worker_info() is None else nullcontext(), seeds.including(self.generators):
            seeds.seed_everything(seed, _CPU)
            return self.read(rows)

    def batches(self, requests: Iterable[Request]) -> Iterator[tuple[Inputs, list[Any]]]:
        """Yield ``read_seeded`` of each request in turn, read ahead by the workers."""
        # A daemon, such as a worker of multiprocessing.Pool, may start no processes.
        workers = 0 if multiprocessing.current_process().daemon else self.workers
        if workers and (multiprocessing.get_start_method(allow_none=True) or _DEFAULT_START) != "fork":
            yield from readers.map_ahead(_ByRequest(self).__getitem__, self._key, requests, workers)
            return
        loader = DataLoader(
            _ByRequest(self),
            batch_size=None,
            sampler=requests,
            num_workers=workers,
            collate_fn=tuple,
            worker_init_fn=readers.ignore_interrupts,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        yield from loader

    @cached_property
    def _key(self) -> str:
        return uuid.uuid4().hex

    def subset(self, rows: Sequence[int]) -> LazyRows:
        return replace(self, dataset=Subset(self.dataset, rows))

    def __getstate__(self) -> bytes:
        """Pickle by value, as transforms are often lambdas, and datasets classes of a script that workers lack."""
        import cloudpickle

        return bytes(cloudpickle.dumps(vars(self)))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


class _ByRequest(Dataset[Any]):
    def __init__(self, rows: LazyRows) -> None:
        self._rows = rows

    def __getitem__(self, request: Any) -> Any:
        x, labels = self._rows.read_seeded(request)
        # A tensor from a worker keeps a file open for as long as it lives.
        return x, [label_array(label).copy() if isinstance(label, torch.Tensor) else label for label in labels]


def open_lazily(datasets: Mapping[str, Any], workers: Any, labels: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Return the rows and labels of each dataset. Every row is read once or, where its labels are given, only a few."""
    workers = min(8, torch.get_num_threads() - 1) if workers is None else check_int(workers, "num_workers", least=0)
    return [_open(dataset, name, workers, own) for (name, dataset), own in zip_longest(datasets.items(), labels)]


def _open(dataset: Any, name: str, workers: int, labels: Any) -> tuple[LazyRows, Any]:
    check_dataset(dataset, name)
    if not is_indexed(dataset):
        raise ValueError(f"lazy=True reads rows by number, so {name} needs __getitem__ and __len__, not only __iter__")
    if not len(dataset):
        raise ValueError(f"{name} has no rows")
    generators = tuple(generators_in(dataset))
    with seeds.fork_rng(_CPU), seeds.including(generators):
        seeds.seed_everything(0, _CPU)
        example = features.read_columns(by_key([read_pair(dataset[0], name, 0)[0]]), name)
    lazy = LazyRows(dataset, name, workers, example, generators)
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
    lazy = replace(lazy, read_digest=digest.hexdigest(), all_read=count == len(lazy))
    return lazy, found if labels is None else labels


def _sources(dataset: Any) -> list[Any]:
    """List what a dataset's rows come from, without reading them.

    That is each array, table or list that has an entry for each row, and the name, size and time of each file that
    the dataset names, by a whole path or within one of its folders. No path counts, so the files may move.
    """
    found = list(walk([("", dataset)], lambda value: parts(value, inputs=True)))
    sizes = {len(value) for _, value, _ in found if hasattr(type(value), "__getitem__") and _is_dataset(value)}
    per_row = []
    texts: dict[str, None] = {}
    for _, value, held in found:
        if isinstance(value, np.memmap):
            texts[str(value.filename)] = None
        elif hasattr(type(value), "iloc"):
            per_row.append(value)
            texts |= dict.fromkeys(cell for cell in np.ravel(value) if isinstance(cell, str))
        elif isinstance(value, np.ndarray) and value.dtype.kind == "U":
            texts |= dict.fromkeys(value.ravel().tolist())
        elif isinstance(value, np.ndarray | torch.Tensor) and value.ndim and len(value) in sizes:
            per_row.append(value)
        elif isinstance(value, list | tuple) and len(value) in sizes:
            per_row.append([item for item in value if isinstance(item, int | float)])
        texts |= dict.fromkeys(part for _, part in held if isinstance(part, str))
    folders = ["", *(text for text in list(texts)[:_TEXTS_TRIED_AS_FOLDERS] if text and os.path.isdir(text))]
    return [per_row, hashlib.sha256(ascii([_file_facts(text, folders) for text in texts]).encode()).hexdigest()]


def _is_dataset(value: Any) -> bool:
    return hasattr(type(value), "__len__") and (isinstance(value, Dataset) or is_user_code(type(value)))


def _file_facts(text: str, folders: list[str]) -> object:
    for folder in folders:
        if os.path.isfile(path := os.path.join(folder, text)):
            status = os.stat(path)
            return os.path.basename(path), status.st_size, status.st_mtime_ns
    return None if os.path.isdir(text) else text


def _check_labels_repeat(labels: list[Any], rows: list[int], lazy: LazyRows) -> None:
    """Refuse random labels: a mask that is flipped with its image would be kept beside other draws of the image."""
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
    """Return rows in memory that have the types and shapes of ``x``."""
    return x.example if isinstance(x, LazyRows) else x


def count_rows(x: Inputs | LazyRows) -> int:
    return len(x) if isinstance(x, LazyRows) else features.count_rows(x)


def layout(x: Inputs | LazyRows) -> str:
    if isinstance(x, LazyRows):
        return f"read on demand, each row as {features.layout(features.map_inputs(lambda t: t[0], x.example))}"
    return features.layout(x)


def take_rows(x: Inputs | LazyRows, rows: torch.Tensor) -> Inputs | LazyRows:
    return x.subset(rows.tolist()) if isinstance(x, LazyRows) else features.map_inputs(lambda t: t[rows], x)


def concatenate(sets: Sequence[Any]) -> Inputs | LazyRows:
    """Join the rows of several sets. The result is lazy if the first is."""
    if not isinstance(sets[0], LazyRows):
        return features.concatenate(sets)
    joined: Dataset[Any] = ConcatDataset(own.dataset if isinstance(own, LazyRows) else _InMemory(own) for own in sets)
    return replace(sets[0], dataset=joined, name="the joined evaluation sets", generators=tuple(generators_in(joined)))


class _InMemory(Dataset[Any]):
    def __init__(self, x: Inputs) -> None:
        self._x = x

    def __len__(self) -> int:
        return features.count_rows(self._x)

    def __getitem__(self, row: int) -> tuple[Inputs, None]:
        return features.map_inputs(lambda tensor: tensor[row].cpu(), self._x), None
