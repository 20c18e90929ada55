"""The rows of a torch ``Dataset`` of ``(input, label)`` pairs: read into memory once, or lazily, on demand."""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import pickle
import signal
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, cached_property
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
from .features import Inputs, map_inputs, match_inputs, read_inputs, tensors_in
from .labels import label_array

# Row numbers, and the seed of the generators while those rows are read.
Request = tuple[Sequence[int], int]
Batch = tuple[Inputs, list[Any]]

_CPU = torch.device("cpu")
_DEFAULT_START = multiprocessing.get_all_start_methods()[0]
_SCAN_BATCH = 16
_SAMPLED_ROWS = 64
_TEXTS_TRIED_AS_FOLDERS = 100  # the nearest, which are the dataset's own attributes
_IDLE_SECONDS = 120  # after which a worker that was not forked ends
_SOURCES_KEPT = 8
# In such a worker, the latest sources by their keys. Each holds a dataset, which is too large to send every time.
_SOURCES: dict[str, _ByRequest] = {}


@dataclass(frozen=True, eq=False)
class LazyRows:
    """Inputs that stay in their dataset. ``example`` is a batch of the first row.

    ``generators`` are the dataset's own, such as a transform's, which are seeded along with the global ones.
    ``read_digest`` is a hash of the rows that were read at first.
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
        """The text that stands for the rows in a sweep's fingerprint."""
        unread = None if self.all_read else _sources(self.dataset)
        return f"lazy rows {value_digest([self.read_digest, unread])}"

    def read(self, rows: Sequence[int]) -> Batch:
        """Read a batch and its labels. Random transforms draw from the generators as they stand."""
        x, labels = _unzip([_read_row(self.dataset, self.name, row) for row in rows])
        name = f"a batch of {self.name}"
        return match_inputs(self.example, read_inputs(x, name), name), labels

    def read_seeded(self, request: Request) -> Batch:
        """Read a batch that is the same in any process, and leave no trace in the generators."""
        rows, seed = request
        with _seeded(seed, self.generators):
            return self.read(rows)

    def batches(self, requests: Iterable[Request]) -> Iterator[Batch]:
        """Yield ``read_seeded`` of each request in turn, read ahead by the workers."""
        # A daemon, such as a worker of multiprocessing.Pool, may start no processes.
        workers = 0 if multiprocessing.current_process().daemon else self.workers
        if workers and (multiprocessing.get_start_method(allow_none=True) or _DEFAULT_START) != "fork":
            yield from _read_in_lasting_workers(_ByRequest(self), self._key, requests, workers)
            return
        yield from DataLoader(
            _ByRequest(self),
            batch_size=None,
            sampler=requests,
            num_workers=workers,
            collate_fn=tuple,
            worker_init_fn=_ignore_interrupts,
            generator=torch.Generator(),  # or it would draw from the global one
        )

    @cached_property
    def _key(self) -> str:
        return uuid.uuid4().hex

    def __getstate__(self) -> bytes:
        """Pickle by value, as transforms are often lambdas, and datasets classes of a script that workers lack."""
        import cloudpickle

        return bytes(cloudpickle.dumps(vars(self)))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


def example_of(x: Inputs | LazyRows) -> Inputs:
    """Return rows in memory that have the types and shapes of ``x``."""
    return x.example if isinstance(x, LazyRows) else x


def layout(x: Inputs | LazyRows) -> str:
    if isinstance(x, LazyRows):
        return f"read on demand, each row as {features.layout(map_inputs(lambda t: t[0], x.example))}"
    return features.layout(x)


def read_rows(x: Any, name: str) -> Inputs | LazyRows:
    return x if isinstance(x, LazyRows) else read_inputs(x, name)


def match_rows(pool: Inputs | LazyRows, x: Any, name: str) -> Inputs | LazyRows:
    """Read ``x`` as inputs like the pool's."""
    if isinstance(x, LazyRows):
        return replace(x, example=match_inputs(example_of(pool), x.example, name))
    return match_inputs(example_of(pool), read_inputs(x, name), name)


def take_rows(x: Inputs | LazyRows, rows: Tensor | np.ndarray) -> Inputs | LazyRows:
    if isinstance(x, LazyRows):
        return replace(x, dataset=Subset(x.dataset, rows.tolist()))
    return map_inputs(lambda tensor: tensor[rows], x)


def concatenate(sets: Sequence[Any]) -> Any:
    """Join the rows of several sets, on the first's device. The result is lazy if the first is."""
    if isinstance(sets[0], Tensor):
        return torch.cat([own.to(sets[0].device) for own in sets])
    if isinstance(sets[0], dict):
        return {name: concatenate([own[name] for own in sets]) for name in sets[0]}
    joined: Dataset[Any] = ConcatDataset(own.dataset if isinstance(own, LazyRows) else _InMemory(own) for own in sets)
    return replace(sets[0], dataset=joined, name="the joined evaluation sets", generators=tuple(generators_in(joined)))


class _InMemory(Dataset[Any]):
    def __init__(self, x: Inputs) -> None:
        self._x = x

    def __len__(self) -> int:
        return features.count_rows(self._x)

    def __getitem__(self, row: int) -> tuple[Inputs, None]:
        return map_inputs(lambda tensor: tensor[row].cpu(), self._x), None


def collect(datasets: Mapping[str, Any]) -> list[tuple[Any, list[Any]]]:
    """Read each dataset's inputs and labels, or refuse at once if the first rows show that they cannot fit."""
    needed = 0
    with _seeded(0):
        for name, dataset in datasets.items():
            if _is_indexed(dataset, name) and len(dataset):
                needed += len(dataset) * _count_bytes(_read_row(dataset, name, 0)[0])
                _check_fits(needed, name)
    with _seeded(0):
        return [_unzip(list(_read_all(dataset, name))) for name, dataset in datasets.items()]


def _read_all(dataset: Any, name: str) -> Iterator[tuple[Inputs, Any]]:
    declared = len(dataset) if hasattr(dataset, "__len__") else 0
    items = (dataset[row] for row in range(declared)) if _is_indexed(dataset, name) else dataset
    checked = 0
    for row, item in enumerate(items):
        x, label = _read_pair(item, name, row)
        if row == checked:  # a stream may not tell its length
            checked = max(declared, row + 1 + row // 8)
            _check_fits(checked * _count_bytes(x), name)
        yield x, label


def _count_bytes(x: Inputs) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(x))


def _check_fits(needed: int, name: str) -> None:
    # The rows are held twice while they are stacked.
    limits.check_memory(2 * needed, f"reading {name}", "pass lazy=True to read rows on demand")


def open_lazily(datasets: Mapping[str, Any], workers: Any, labels: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Return the rows and labels of each dataset. Every row is read once or, where its labels are given, only a few."""
    workers = min(8, torch.get_num_threads() - 1) if workers is None else check_int(workers, "num_workers", least=0)
    return [_open(dataset, name, workers, own) for (name, dataset), own in zip_longest(datasets.items(), labels)]


def _open(dataset: Any, name: str, workers: int, labels: Any) -> tuple[LazyRows, Any]:
    if not _is_indexed(dataset, name):
        raise ValueError(f"lazy=True reads rows by number, so {name} needs __getitem__ and __len__, not only __iter__")
    if not len(dataset):
        raise ValueError(f"{name} has no rows")
    generators = tuple(generators_in(dataset))
    with _seeded(0, generators):
        example = read_inputs(_unzip([_read_row(dataset, name, 0)])[0], name)
    lazy = LazyRows(dataset, name, workers, example, generators)
    count = len(lazy) if labels is None else min(len(lazy), _SAMPLED_ROWS)
    rows = [place * len(lazy) // count for place in range(count)]
    digest = hashlib.sha256(f"{len(lazy)} rows like {features.layout(example)}".encode())
    found = []
    for x, own in lazy.batches((rows[start : start + _SCAN_BATCH], start) for start in range(0, count, _SCAN_BATCH)):
        found += own
        for tensor in tensors_in(x):
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    _check_labels_repeat(found[:_SAMPLED_ROWS], rows[:_SAMPLED_ROWS], lazy)
    if labels is not None:
        _check_given_labels(labels, found, rows, lazy)
    lazy = replace(lazy, read_digest=digest.hexdigest(), all_read=count == len(lazy))
    return lazy, found if labels is None else labels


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


@contextmanager
def _seeded(seed: int, generators: Sequence[Any] = ()) -> Iterator[None]:
    # A worker has no generators to protect, and may have been forked while another thread held their lock.
    with seeds.fork_rng(_CPU) if get_worker_info() is None else nullcontext(), seeds.including(generators):
        seeds.seed_everything(seed, _CPU)
        yield


def _is_indexed(dataset: Any, name: str) -> bool:
    """Tell whether a dataset's rows can be read by number. A ``DataLoader`` is refused."""
    if isinstance(dataset, DataLoader):
        raise ValueError(f"{name} must be a Dataset of rows, not a DataLoader of batches; pass its .dataset")
    return hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


def _read_row(dataset: Any, name: str, row: int) -> tuple[Inputs, Any]:
    try:
        return _read_pair(dataset[row], name, row)
    except Exception as error:
        error.add_note(f"at row {row} of {name}")
        raise


def _read_pair(item: Any, name: str, row: int) -> tuple[Inputs, Any]:
    """Return one row's input, as a tensor or a dict of them, and its label."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise ValueError(f"{name} must give (input, label) pairs, but row {row} is {item!r:.80}")
    x, label = item
    if isinstance(x, Mapping):
        return {key: _read_input(value, name) for key, value in x.items()}, label
    return _read_input(x, name), label


def _read_input(value: Any, name: str) -> Tensor:
    features.check_dense_numbers(value, f"an input of {name}")
    tensor = as_tensor(value, name)
    is_image = hasattr(value, "getbands")
    return torch.atleast_3d(tensor).permute(2, 0, 1) if is_image else tensor


def _unzip(pairs: Sequence[tuple[Any, Any]]) -> tuple[Any, list[Any]]:
    """Return the pairs' inputs, as a list or as a dict of lists, and their labels."""
    x: Any = [own for own, _ in pairs]
    if x and isinstance(x[0], dict):
        x = {key: [own[key] for own in x] for key in x[0]}
    return x, [label for _, label in pairs]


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
        elif isinstance(value, np.ndarray | Tensor) and value.ndim and len(value) in sizes:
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


class _ByRequest(Dataset[Any]):
    """Lazy rows as a worker sees them: a dataset whose keys are requests, and whose items are batches."""

    def __init__(self, rows: LazyRows) -> None:
        self._rows = rows

    def __getitem__(self, request: Any) -> Batch:
        x, labels = self._rows.read_seeded(request)
        # A tensor from a worker keeps a file open for as long as it lives.
        return x, [label_array(label).copy() if isinstance(label, Tensor) else label for label in labels]


def _read_in_lasting_workers(
    source: _ByRequest, key: str, requests: Iterable[Request], workers: int
) -> Iterator[Batch]:
    """Yield each request's batch, reading two for each worker ahead, where processes cannot be forked.

    A ``DataLoader`` would start its own for each member, and each would import torch and run the user's script again.
    These are started once and run no script. ``key`` names the source to them.
    """
    pool = _pool(workers)
    pending: deque[tuple[Request, Future[Any]]] = deque()

    def oldest_batch() -> Any:
        request, future = pending.popleft()
        return future.result() or pool.submit(_read_in_worker, key, request, pickle.dumps(source)).result()

    try:
        for request in requests:
            pending.append((request, pool.submit(_read_in_worker, key, request)))
            if len(pending) > 2 * workers:
                yield oldest_batch()
        while pending:
            yield oldest_batch()
    except BrokenExecutor:
        _pool.cache_clear()  # so that the next call starts new workers
        raise


def _read_in_worker(key: str, request: Request, pickled: bytes | None = None) -> Batch | None:
    """Read a batch, or return None if this worker does not have the source yet."""
    if pickled is not None:
        _SOURCES[key] = pickle.loads(pickled)
        for old in list(_SOURCES)[:-_SOURCES_KEPT]:
            del _SOURCES[old]
    return _SOURCES[key][request] if key in _SOURCES else None


@cache
def _pool(workers: int) -> Any:
    from joblib.externals.loky import ProcessPoolExecutor

    return ProcessPoolExecutor(workers, timeout=_IDLE_SECONDS, initializer=_start_worker, initargs=(os.getpid(),))


def _start_worker(parent: int) -> None:
    exit_with_parent(parent)
    _ignore_interrupts(None)
    torch.set_num_threads(1)


def _ignore_interrupts(_: object) -> None:
    """Ignore Ctrl-C, which reaches every process, as a stored sweep needs its workers until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
