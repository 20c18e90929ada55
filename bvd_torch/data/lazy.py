"""Inputs that stay in a torch ``Dataset`` and are read on demand, by ``DataLoader`` workers."""

from __future__ import annotations

import functools
import hashlib
import multiprocessing
import os
import pickle
import signal
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, get_worker_info

from .._utils import limits, seeds
from .._utils.arguments import check_int
from .._utils.processes import exit_with_parent
from ..decompose.inputs import as_tensor
from ..identity import generators_in, is_user_code, parts, value_digest, walk
from . import features
from .features import Inputs, check_dense_numbers, tensors_in
from .labels import label_array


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


_IDLE_SECONDS = 120
_FUNCTIONS_KEPT = 8
# In each worker, the latest functions by their keys. Each holds a dataset, which is too large to send every time.
_FUNCTIONS: dict[str, Callable[[Any], Any]] = {}


def map_ahead(function: Callable[[Any], Any], key: str, requests: Iterable[Any], workers: int) -> Iterator[Any]:
    """Yield the function's result for each request, computing two for each worker ahead. ``key`` names the function."""
    pool = _pool(workers)
    pending: deque[tuple[Any, Future[Any]]] = deque()

    def oldest_result() -> Any:
        request, future = pending.popleft()
        return future.result() or pool.submit(_call, key, request, pickle.dumps(function)).result()

    try:
        for request in requests:
            pending.append((request, pool.submit(_call, key, request)))
            if len(pending) > 2 * workers:
                yield oldest_result()
        while pending:
            yield oldest_result()
    except BrokenExecutor:
        _pool.cache_clear()  # so that the next call starts new workers
        raise


def ignore_interrupts(_: object) -> None:
    """Ctrl-C reaches every process, but a stored sweep needs its workers until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


@functools.cache
def _pool(workers: int) -> Any:
    from joblib.externals.loky import ProcessPoolExecutor

    return ProcessPoolExecutor(workers, timeout=_IDLE_SECONDS, initializer=_start, initargs=(os.getpid(),))


def _start(parent: int) -> None:
    exit_with_parent(parent)
    ignore_interrupts(None)
    torch.set_num_threads(1)


def _call(key: str, request: Any, pickled: bytes | None = None) -> Any:
    """Return None if this worker does not have the function yet."""
    if pickled is not None:
        _FUNCTIONS[key] = pickle.loads(pickled)
        for old in list(_FUNCTIONS)[:-_FUNCTIONS_KEPT]:
            del _FUNCTIONS[old]
    return _FUNCTIONS[key](request) if key in _FUNCTIONS else None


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
            yield from map_ahead(_ByRequest(self).__getitem__, self._key, requests, workers)
            return
        loader = DataLoader(
            _ByRequest(self),
            batch_size=None,
            sampler=requests,
            num_workers=workers,
            collate_fn=tuple,
            worker_init_fn=ignore_interrupts,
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
