"""``evaluate``: make a run from models that were trained elsewhere."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler

from ._utils import limits, seeds
from ._utils.arguments import check_int, resolve_device
from ._utils.calling import invoke, output_tensor
from ._utils.progress import progress_bar
from .data import Data
from .data.features import Inputs, map_inputs, tensors_in
from .data.labels import label_array
from .results import external
from .results.record import fields_at
from .results.run import Run
from .training import CPU, dataset_of, floating_type, widened


@dataclass(frozen=True, eq=False)
class _Points:
    """The points that every model predicts at.

    ``batches(device, dtype)`` gives the same ``count`` inputs each time that it is called, and ``run_fields`` turns
    the members' outputs at them into the fields of a run.
    """

    count: int
    batches: Callable[[torch.device, torch.dtype], Iterable[Inputs]]
    run_fields: Callable[..., dict[str, Any]]


def evaluate(
    models: Iterable[nn.Module],
    data: Any,
    *,
    output: str | None = None,
    class_dim: int | None = None,
    batch_size: int = 256,
    device: str | torch.device | None = None,
    progress: bool = True,
) -> Run:
    """Predict with models that were trained elsewhere, and return them as the members of a run.

    Their training sets are not known, so the variance is that among these models, and the error bars take them for
    independent draws. Each predicts in evaluation mode, and is left in the mode and on the device that it came in.

    Args:
        models: any iterable of modules. From a generator that loads each checkpoint, one is held at a time.
        data: a ``Data``, whose points and evaluation sets are used; or a ``Dataset`` or ``DataLoader`` of
            ``(input, label)`` pairs, or of dicts with the label under ``"labels"`` or ``"label"``. Those are read into
            memory once, so that every model gets the same points, in the dataset's order even if the loader shuffles.
        output, class_dim: as for ``Run.from_predictions``.
        batch_size: the rows at a time, unless ``data`` is a ``DataLoader``.
    """
    external.check_options(output, class_dim)
    batch_size = check_int(batch_size, "batch_size")
    found = resolve_device(device)
    single = isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList)
    if single or isinstance(models, Mapping | str) or not isinstance(models, Iterable):
        raise ValueError(f"models must be a list or a generator of modules, not a {type(models).__name__}")
    points = _points_of_data(data, batch_size) if isinstance(data, Data) else _points_of_loader(data, batch_size)
    run_fields = partial(points.run_fields, output=output, class_dim=class_dim)

    outputs: list[Tensor] = []
    total = operator.length_hint(models)  # a generator has no length, and then each model gets a bar of its own
    with progress_bar(f"{total} models", max(total, 1), progress and total > 0) as whole_bar:
        for model in models:  # enumerate would hold on to one while the next is loaded
            name = f"model {len(outputs)}"
            with progress_bar(name, 1, progress and not total) as own_bar:
                outputs.append(_predict(model, name, points, found, (whole_bar if total else own_bar).advance))
            parameters = sum(parameter.numel() for parameter in model.parameters())
            del model
            if outputs[-1].shape != outputs[0].shape:
                raise ValueError(f"{name} returns {tuple(outputs[-1].shape)}, but model 0 {tuple(outputs[0].shape)}")
            if len(outputs) == 1:  # outputs that do not go with the labels are refused before the next model loads
                run_fields(outputs[0][None])
    if not outputs:
        raise ValueError("models is empty; a generator can be used only once")
    run = Run(**run_fields(torch.stack(outputs)))
    return replace(run, parameters=parameters, provenance=external.provenance(found))


def _predict(model: Any, name: str, points: _Points, device: torch.device, advance: Callable[[float], None]) -> Tensor:
    """Return one model's outputs ``(points, ...)`` on the host."""
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"{name} must be a torch.nn.Module, not {type(model).__name__}; for files or state dicts, pass a "
            "generator that builds a module, calls load_state_dict and yields it"
        )
    parts = []
    with seeds.fork_rng(device), torch.no_grad(), _borrowing(model, device):
        for batch in points.batches(device, floating_type(model, torch.float32)):
            rows = len(tensors_in(batch)[0])
            part = output_tensor(invoke(model, batch))
            if part.shape[:1] != (rows,) and rows == 1:  # the model squeezed the batch's axis away
                part = part[None]
            if part.shape[:1] != (rows,):
                raise ValueError(f"for {rows} rows, {name} returns shape {tuple(part.shape)}")
            parts.append(widened(part).to("cpu", copy=True))
            advance(rows / points.count)
    if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
        raise ValueError(f"{name} must return one shape for every row, but returns {sorted(shapes)}; pad the batches")
    return torch.cat(parts)


@contextmanager
def _borrowing(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Put the caller's model on the device and in evaluation mode, and afterwards back as it was."""
    home = next((own.device for own in itertools.chain(model.parameters(), model.buffers())), device)
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.to(device).eval()
        yield
    finally:
        model.to(home)
        for module, training in modes:
            module.training = training


def _points_of_data(data: Data, batch_size: int) -> _Points:
    """Return the points of a ``Data``, followed by those of its evaluation sets."""
    if data._out_of_bag:
        raise ValueError(
            "Data.out_of_bag needs each member's training rows, which are not known for models trained elsewhere; "
            "pass points that none of them trained on"
        )
    joined = data._also_at(list(data.eval_sets.values()))
    dataset = dataset_of(joined.x_eval, joined._normalization, joined._sections)

    def batches(device: torch.device, dtype: torch.dtype) -> Iterator[Inputs]:
        ready = dataset.on(device, dtype, on_host=True)
        return (source.take(rows) for source, rows in ready.read_ahead(ready.in_order(batch_size)))

    def run_fields(outputs: Tensor, **options: Any) -> dict[str, Any]:
        known: dict[str, Any] = {"task": data.task, "classes": data.classes, "ignore_index": data.ignore_index}
        fields = external.run_fields(outputs, joined.y_eval, **known, **options)
        return fields | fields_at(data, fields["outputs"])

    return _Points(len(dataset), batches, run_fields)


def _points_of_loader(data: Any, batch_size: int) -> _Points:
    """Read a ``Dataset`` or a ``DataLoader`` into memory."""
    if not isinstance(data, DataLoader):
        if not (hasattr(data, "__getitem__") or isinstance(data, Dataset)) or isinstance(data, Tensor | tuple | str):
            raise ValueError(f"data must be a bvd.Data, a Dataset or a DataLoader, not a {type(data).__name__}")
        data = DataLoader(data, batch_size)
    inputs: list[Inputs] = []
    labels = []
    held = 0
    with seeds.fork_rng(CPU):
        seeds.seed_everything(0, CPU)
        loader, numbers = _in_order(data)
        for batch in loader:
            x, y = _split_batch(batch)
            inputs.append(map_inputs(lambda tensor: tensor.detach().to("cpu", copy=True), x))
            labels.append(label_array(y).copy())
            held += sum(tensor.nbytes for tensor in tensors_in(x))
            advice = "pass bvd.Data.from_torch(train_dataset, eval_dataset, lazy=True) to read them on demand"
            limits.check_memory(2 * held, "holding the points", advice)
    if not inputs:
        raise ValueError("data has no points")
    if len(shapes := {own.shape[1:] for own in labels}) > 1:
        raise ValueError(f"every point needs labels of one shape, but they have {sorted(shapes)}; pad them with -100")
    target = np.concatenate(labels)

    def batches(device: torch.device, dtype: torch.dtype) -> Iterator[Inputs]:
        def send(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)

        return (map_inputs(send, x) for x in inputs)

    def run_fields(outputs: Tensor, **options: Any) -> dict[str, Any]:
        if len(numbers) != len(target):  # a stream, or a collate function that drops rows
            return external.run_fields(outputs, target, **options)
        rows, order = np.unique(numbers, return_index=True)
        fields = external.run_fields(outputs[:, order], target[order], **options)
        return fields | {"row_numbers": torch.from_numpy(rows)}

    return _Points(len(target), batches, run_fields)


def _in_order(loader: DataLoader[Any]) -> tuple[DataLoader[Any], list[int]]:
    """Return a loader of the same rows, none dropped and none shuffled, and the number of each row that it gives."""
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return loader, []
    if loader.batch_size is None:  # the caller's own batches, such as texts of one length
        batches = [[int(row) for row in batch] for batch in loader.batch_sampler]
    else:
        shuffles_all = isinstance(loader.sampler, RandomSampler) and len(loader.sampler) == len(loader.dataset)  # type: ignore[arg-type]
        rows = range(len(loader.sampler)) if shuffles_all else sorted({int(row) for row in loader.sampler})  # type: ignore[arg-type]
        batches = [list(rows[start : start + loader.batch_size]) for start in range(0, len(rows), loader.batch_size)]
    ordered = DataLoader(
        loader.dataset,
        batch_sampler=batches,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
    return ordered, [row for batch in batches for row in batch]


def _split_batch(batch: Any) -> tuple[Inputs, Any]:
    """Return a batch's inputs and its labels."""
    x = y = None
    if isinstance(batch, Mapping) and (key := next((key for key in ("labels", "label") if key in batch), None)):
        x, y = {name: value for name, value in batch.items() if name != key and isinstance(value, Tensor)}, batch[key]
    elif isinstance(batch, tuple | list) and len(batch) == 2:
        x, y = batch
    x = dict(x) if isinstance(x, Mapping) else x
    if not (isinstance(x, Tensor) or (isinstance(x, dict) and x and all(map(torch.is_tensor, x.values())))):
        raise ValueError(
            "data must give (input, label) pairs whose input is a tensor or a dict of them, or dicts with the key "
            f"'labels', but a batch is a {type(batch).__name__}"
            + (f" of {len(batch)} items" if isinstance(batch, Sized) else "")
        )
    return x, y
