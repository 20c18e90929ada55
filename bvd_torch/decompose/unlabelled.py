"""What can be measured without labels."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._utils.choices import LOSSES
from . import inputs
from .call import layout_of
from .spec import LossSpec, get_loss

_OF_MEMBERS = ("soft", "definition", "from_logits", "log_input", "groups", "class_dim", "unbiased", "validate")


def variance(predictions: Any, decomposition: Any = None, **options: Any) -> Tensor:
    """Compute the variance term on unlabelled points, as a 0-dim tensor. It does not depend on the target.

    ``decomposition`` is a tensor function such as ``zero_one``, or its name, and gets ``options``.
    It may be left out for predictions ``(members, points)``: floats mean ``squared``, and others are votes.

    >>> variance(torch.tensor([[0], [0], [1]]))
    tensor(0.3333, dtype=torch.float64)
    """
    if options.get("definition", "kohavi-wolpert") != "kohavi-wolpert":
        raise ValueError(f"the variance under {options['definition']!r} depends on the labels, so it needs them")
    if options.get("ignore_index") is not None:
        raise ValueError("ignore_index needs labels; without them, leave points out with weights of 0")
    values = _read(predictions)
    layout = layout_of(values, options.get("class_dim", -1))
    spec = _choose(values, layout.class_dim, decomposition)
    target = spec.placeholder_target(layout.predictions(values).detach())
    target = target.reshape(*layout.points, *target.shape[1:])
    if layout.class_dim is not None and target.ndim > len(layout.points):
        target = target.movedim(-1, layout.class_dim - 1)
    return spec.function(values, target, **options).variance


def estimate_error(predictions: Any, target: Any, unlabelled: Any, decomposition: Any = None, **options: Any) -> Tensor:
    """Add the variance at unlabelled points to the bias and noise at labelled ones, as Kohavi and Wolpert propose.

    ``predictions`` and ``unlabelled`` are the same members' predictions at either. ``weights``, ``mask``,
    ``ignore_index`` and ``noise`` among the ``options`` are of the labelled points.
    """
    labelled = _read(predictions)
    values = _read(unlabelled)
    if (labelled.shape[:1], labelled.shape[2:]) != (values.shape[:1], values.shape[2:]):
        raise ValueError(
            "predictions and unlabelled must have the same members and outputs, but have shapes "
            f"{tuple(labelled.shape)} and {tuple(values.shape)}"
        )
    spec = _choose(labelled, layout_of(labelled, options.get("class_dim", -1)).class_dim, decomposition)
    of_members = {key: options[key] for key in _OF_MEMBERS if key in options}
    unlabelled_variance = variance(values, spec.name, **of_members)
    terms = spec.function(predictions, target, **options)
    return terms.loss - terms.variance + unlabelled_variance


def _read(predictions: Any) -> Tensor:
    return inputs.as_tensor(
        inputs.number_text(predictions) if inputs.is_text(predictions) else predictions, "predictions"
    )


def _choose(predictions: Tensor, class_dim: int | None, decomposition: Any) -> LossSpec:
    if decomposition is not None:
        return get_loss(decomposition)
    if class_dim is not None:
        raise ValueError(f"for predictions of shape {tuple(predictions.shape)}, name the decomposition: {LOSSES}")
    return get_loss("squared" if predictions.is_floating_point() else "zero_one")
