"""The fields of a run whose members were trained elsewhere, from their outputs and the labels."""

from __future__ import annotations

import platform
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils.arguments import check_choice
from .._utils.choices import DEFAULT_LOSSES
from .._version import __version__
from ..data import labels
from ..data.splitting import read_clusters
from ..decompose import inputs

_ENOUGH_TO_TELL = 100  # binary logits this many do not all lie between 0 and 1 by chance


def provenance(device: torch.device) -> dict[str, Any]:
    """Note the versions and the device that a run is made with."""
    return {
        "bvd_torch": __version__,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
    }


def check_options(output: str | None, class_dim: int | None) -> None:
    """Refuse an ``output`` or a ``class_dim`` that has no meaning."""
    if output is not None:
        check_choice(output, "output", list(DEFAULT_LOSSES))
    if class_dim not in (None, 1, -1):
        raise ValueError(f"class_dim must be 1 or -1, an axis of one member's outputs, not {class_dim!r}")


def run_fields(
    outputs: Any,
    target: Any,
    output: str | None,
    class_dim: int | None,
    clusters: Any = None,
    ignore_index: int | None = None,
    task: str | None = None,
    classes: tuple[Any, ...] | None = None,
) -> dict[str, Any]:
    """Check the arguments of ``Run.from_predictions``, and return its fields. The last two are those of a ``Data``."""
    check_options(output, class_dim)
    outputs = inputs.as_tensor(outputs, "outputs").detach().cpu()
    if outputs.ndim < 2 or not outputs.numel():
        raise ValueError(f"outputs must be (members, points) or (members, points, ...), not {tuple(outputs.shape)}")
    array = labels.label_array(target)
    if array.shape[:1] != outputs.shape[1:2]:
        raise ValueError(f"the target has shape {array.shape}, but the outputs have {outputs.shape[1]} points")
    if not outputs.is_floating_point():
        raise ValueError(f"outputs must be floating-point, not {outputs.dtype}; votes go to bvd.zero_one as they are")
    outputs = outputs.to(inputs.working_dtype(outputs), copy=True)

    one_each = outputs[0].numel() == array.size
    if one_each and output in (None, "logits", "probabilities") and _are_distributions(array):
        raise ValueError(
            "the target's rows are one-hot or sum to 1, so they look like classes; pass target.argmax(1), or "
            "output='values' if they are values"
        )
    if output is None and one_each and array.dtype.kind != "f":
        raise ValueError(
            "there is one output for each label, which could mean several things; say which with "
            "output='binary_logits', 'probabilities', 'log_rate' or 'values'"
        )
    over_classes = not one_each and task != "regression" and output in (None, "logits", "probabilities", "values")
    binary = one_each and output in ("binary_logits", "probabilities")
    if over_classes or (binary and array.dtype.kind != "f"):
        truth, names = _read_classes(array)
    else:
        truth, names = labels.read_values(target, "target").clone(), None
    outputs = _classes_last(outputs, truth, over_classes, 2 if output == "gaussian" else 1, class_dim)
    inputs.check_members_finite(outputs.flatten(1, -2), logits=over_classes and output in (None, "logits"))

    if truth.is_floating_point():
        ignore_index = labels.find_ignore_index(ignore_index)
        if task == "classification":
            raise ValueError(
                f"output={output!r} with one output for each label is for regression, but these are classes"
            )
    else:
        ignore_index = labels.find_ignore_index(ignore_index, truth)
        count = outputs.shape[-1] if over_classes else 2
        classes = classes or names or tuple(range(count))
        if len(classes) != count:
            raise ValueError(
                f"the outputs are for {count} classes, but the labels have {len(classes)}: {classes!r:.200}"
            )
        labels.check_class_numbers(truth, "the target", count, ignore_index)
    if over_classes:
        output = _meaning_over_classes(outputs.flatten(1, -2), output)
    else:
        output = _meaning_by_label(outputs, truth if ignore_index is None else truth[truth != ignore_index], output)
    members = len(outputs)
    return {
        "outputs": outputs,
        "target": truth,
        "task": "regression" if classes is None else "classification",
        "classes": classes,
        "output": output,
        "clusters": read_clusters(clusters, "clusters", len(truth)),
        "ignore_index": ignore_index,
        "rows": torch.empty(members, 0, dtype=torch.int64, device="cpu"),
        "train_error": outputs.new_full((members,), torch.nan),
        "parameters": 0,
        "engine": "external",
        "seed": 0,
        "settings": {"plan": {"type": None}},
        "provenance": provenance(torch.device("cpu")),
    }


def _are_distributions(array: np.ndarray) -> bool:
    """Tell whether each row of a target is one-hot, or sums to 1."""
    several = array.ndim == 2 and array.shape[1] > 1 and array.dtype.kind in "biuf"
    return several and bool(array.min() >= 0) and np.allclose(array.sum(1), 1, atol=1e-3)


def _read_classes(array: np.ndarray) -> tuple[Tensor, tuple[Any, ...] | None]:
    """Read labels. Numbers are the outputs' columns, whichever of them occur, and text is numbered in sorted order."""
    if array.dtype.kind == "f" and (array % 1 != 0).any():
        raise ValueError(f"the target of shape {array.shape} holds no class numbers, nor a value for each output")
    if array.dtype.kind in "biuf":
        return labels.read_class_numbers(array, "the target"), None
    names, truth, _ = labels.number_classes(labels.read_labels(array, "the target"), [], None)
    return truth, names


def _classes_last(outputs: Tensor, truth: Tensor, over_classes: bool, width: int, class_dim: int | None) -> Tensor:
    """Lay the outputs out as a run has them: ``(members, points, ..., outputs)``."""
    shape = tuple(outputs.shape[1:])
    wanted = tuple(truth.shape)
    if not over_classes and truth.ndim <= 2:
        if outputs.ndim <= 3 and outputs[0].numel() == width * truth.numel():
            return outputs.reshape(*outputs.shape[:2], -1)
    elif not over_classes and width == 1:
        if [n for n in shape if n != 1] == [n for n in wanted if n != 1]:
            return outputs.reshape(len(outputs), *wanted, 1)
    else:
        layouts = {1: (shape[0], *shape[2:]), -1: shape[:-1]}
        fitting = [dim for dim, rest in layouts.items() if rest == wanted and class_dim in (None, dim)]
        if len(fitting) == 2 and len(shape) > 2:
            raise ValueError(f"in outputs of shape {shape}, either axis could hold the classes; pass class_dim=1 or -1")
        if fitting:
            moved = outputs.movedim(2 if fitting[0] == 1 else -1, -1).contiguous()
            if over_classes or moved.shape[-1] == width:
                return moved
    raise ValueError(f"a member's outputs of shape {shape} do not go with a target of shape {wanted}")


def _meaning_over_classes(outputs: Tensor, output: str | None) -> str:
    """Return what ``(members, points, classes)`` mean, and refuse values that contradict the caller or the default."""
    if output is None and len(inputs.members_like_probabilities(outputs)) == len(outputs):
        output = "probabilities"
    if output is None and _within_unit(outputs):
        raise ValueError(
            "the outputs lie between 0 and 1 but do not sum to 1, so they may not be logits; say what they are "
            "with output='logits' or 'values'"
        )
    if output == "probabilities":
        inputs.check_probabilities(outputs, "with output='probabilities', the outputs")
    elif output != "values":
        inputs.check_logits(outputs, "pass output='probabilities' if all members give those")
    return output or "logits"


def _meaning_by_label(outputs: Tensor, truth: Tensor, output: str | None) -> str:
    """Return what outputs for each label mean, and refuse outputs or labels that contradict it."""
    if output == "logits":
        raise ValueError("output='logits' needs one for each class; for one logit a label, pass output='binary_logits'")
    if output in ("binary_logits", "probabilities") and not _within_unit(truth):
        raise ValueError(f"output={output!r} with one output for each label needs labels from 0 to 1")
    if output == "probabilities" and not _within_unit(outputs):
        raise ValueError("output='probabilities' needs outputs from 0 to 1; logits are output='binary_logits'")
    if output == "binary_logits" and _within_unit(outputs) and outputs.numel() >= _ENOUGH_TO_TELL:
        raise ValueError("the outputs all lie between 0 and 1, so they are no logits; pass output='probabilities'")
    if output == "log_rate" and truth.min() < 0:
        raise ValueError(f"output='log_rate' needs counts of at least 0, but the target holds {truth.min():g}")
    if output is None and ((truth == 0) | (truth == 1)).all():
        raise ValueError(
            "the labels are 0 and 1, so say what the outputs are: output='binary_logits', 'probabilities' or 'values'"
        )
    return output or "values"


def _within_unit(values: Tensor) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)
