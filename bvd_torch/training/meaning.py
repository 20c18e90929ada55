"""Checking that a model's outputs mean what they are taken to mean, by their values and by the user's loss.

A loss or a model may be any code, so each is judged by what it does to made-up inputs.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from .._utils import seeds
from ..data import Data
from ..identity import preserved
from .forward import Forward, Head
from .job import Job

# Classes' scores of which only the largest is known to mean anything.
SCORES = "scores"
_ROWS = 16
_RANDOM_WEIGHTS = 4


def check_values(
    head: Head, declared: bool, outputs: Tensor, predict: Callable[[], Tensor], weights: Iterable[nn.Parameter]
) -> str:
    """Return the name of what ``outputs`` are, or refuse them if they contradict a ``declared`` head.

    ``predict`` gives the outputs for a few rows under the model's present ``weights``.
    """
    outputs = outputs.double()
    within_unit = not ((outputs < 0) | (outputs > 1 + 1e-6)).any()
    normalised = within_unit and not ((outputs.sum(-1) - 1).abs() > 0.02).any()  # bfloat16 rounds that much
    if not outputs.isfinite().all():
        return head.name  # that is reported as a divergence
    if head.name == "probabilities" and not (normalised if head.classifies else within_unit):
        rule = "lie from 0 to 1 and sum to 1" if head.classifies else "lie from 0 to 1"
        raise ValueError(
            f"output='probabilities' needs outputs that {rule}, but the model's lie from {outputs.min():.3g} to "
            f"{outputs.max():.3g}; for logits, give output={'logits' if head.classifies else 'binary_logits'!r}"
        )
    like_probabilities = normalised if declared and head.name == "logits" else within_unit
    if not (head.name in ("logits", "binary_logits") and like_probabilities and _stays_within_unit(predict, weights)):
        return head.name
    if declared:
        raise ValueError(
            f"the model returns probabilities, as after a softmax or a sigmoid, but they would be taken as "
            f"{head.name.replace('_', ' ')}; give output='probabilities', or leave out that last function"
        )
    return SCORES


@torch.no_grad()
def _stays_within_unit(predict: Callable[[], Tensor], weights: Iterable[nn.Parameter]) -> bool:
    """Tell probabilities from logits that are merely small: only they stay from 0 to 1 under any weights."""
    originals = [(weight, weight.data) for weight in weights if weight.is_floating_point()]
    generator = torch.Generator().manual_seed(0)
    try:
        for _ in range(_RANDOM_WEIGHTS):
            for weight, original in originals:
                weight.data = 3 * torch.randn(original.shape, generator=generator, device="cpu").to(original)
            outputs = predict()
            if ((outputs < 0) | (outputs > 1.01)).any():
                return False
    finally:
        for weight, original in originals:
            weight.data = original
    return True


def check_outputs(job: Job, data: Data) -> str:
    """Return the name of what the members' outputs will be, or refuse a model or loss that contradicts the head."""
    config = job.config
    head = job.forward.head
    module = job.probe_model.eval()
    rows = job.sets.rows[0, :_ROWS]

    def predict() -> Tensor:
        with torch.no_grad():
            return job.forward(module, job.pool.sample(rows, job.device, job.pool.dtype))

    with preserved(config.model):
        outputs = predict()
        # A built-in loss depends on the meaning, as a declared head does.
        declared = config.output is not None or not callable(config.loss)
        name = check_values(head, declared, outputs, predict, module.parameters())
    if not callable(config.loss) or job.forward.raw_in_training:
        return name
    labels = _some_labels(job, data)
    if not head.classifies:
        if config.output != "values":
            _check_loss_of_values(job, labels)
        return name
    log_probabilities = outputs.logsumexp(-1).abs().max() < 1e-2  # these are logits, whatever the loss
    outputs = outputs[torch.arange(len(labels), device=job.device) % len(outputs)]
    is_torchs = str(getattr(config.loss, "__module__", "")).startswith("torch.nn.")
    if is_torchs and getattr(config.loss, "reduction", None) != "none":  # that is refused with its own remedy
        _check_takes_classes(job, outputs, labels)
    if config.output is not None or log_probabilities:
        return name
    return SCORES if _ignores_constants(job, outputs, labels) is False else name


def _check_takes_classes(job: Job, outputs: Tensor, labels: Tensor) -> None:
    """Refuse a loss of torch's that needs other labels than class numbers."""
    try:
        _call_loss(job, outputs, labels)
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"the loss cannot take outputs of shape {tuple(outputs.shape)} and class numbers of shape "
            f"{tuple(labels.shape)}: {error}. For the squared error against one-hot labels, give loss='squared'"
        ) from error


def _check_loss_of_values(job: Job, labels: Tensor) -> None:
    """Refuse a loss that is lower at another head's perfect outputs than at those of the job's."""
    head = job.forward.head
    if head.name == "gaussian":
        return
    distributions = head.outputs > 1 and bool(((labels.sum(-1) - 1).abs() < 1e-3).all())
    one_class = head.outputs == 1 and job.make_loss().is_over_classes
    if one_class or (distributions and _ignores_constants(job, labels, labels)):
        raise ValueError(
            "the loss takes logits over classes, but the task is regression, as y holds floats; for "
            "class numbers give Data task='classification', and for one-hot rows y.argmax(1)"
        )
    own = "values" if head.name == "probabilities" else head.name
    names = ["values"]
    if (labels >= 0).all():
        names += ["log_rate", "binary_logits"] if (labels <= 1).all() else ["log_rate"]
    losses = {name: _loss_at(job, _perfect(name, labels), labels) for name in names}
    best = min(names, key=lambda name: (math.isnan(losses[name]), losses[name], name != own))
    if best != own and not math.isnan(losses[best]) and (best == "values" or own == "values"):
        raise ValueError(
            f"the loss is least where the outputs are the labels' {best.replace('_', ' ')}, but they would be taken "
            f"as {head.name.replace('_', ' ')}, which gives wrong terms; give Net output={best!r}"
        )
    if head.name != "values":
        return
    transforms = {"logarithms": labels.log1p(), "standard scores": (labels - labels.mean(0)) / labels.std(0)}
    for name, outputs in transforms.items():
        if 0 <= _loss_at(job, outputs, labels) < 0.1 * losses["values"]:
            raise ValueError(
                f"the loss is least where the outputs are the labels' {name}, but they would be compared with the "
                "labels themselves; transform y and not the loss, or give Net output='values' if they are values"
            )


def fit_layout_to_loss(job: Job, data: Data, row_shape: tuple[int, ...]) -> Forward:
    """Choose the shapes of the outputs and labels that the user's loss gets, where a position has one label.

    A loss may expect ``(batch, 1)`` or ``(batch,)`` of either, or the ``row_shape`` that the model gives a row. One
    that broadcasts pairs every output with every label, so it cannot tell perfect outputs from the same ones in
    another order. The shapes under which it tells them apart best are the right ones.
    """
    forward = job.forward
    head = forward.head
    if job.make_loss().custom is None or head.classifies:
        return forward
    labels = _some_labels(job, data)
    if labels.shape[-1] > 1:
        return forward
    if forward.raw_in_training:  # no outputs can be made up, so the labels are as a user's own loop has them
        return replace(forward, label_shape=head.positions)
    label_shapes = [head.positions] if head.positions else [(1,), ()]
    output_shapes: list[tuple[int, ...] | None] = [*label_shapes, row_shape] if head.outputs == 1 else [None]
    layouts = [replace(forward, output_shape=z, label_shape=y) for z in output_shapes for y in label_shapes]
    perfect = _perfect(head.name, labels)
    gaps = {}
    for layout in layouts:
        right, wrong = (_loss_at(replace(job, forward=layout), z, labels) for z in (perfect, perfect.flip(0)))
        if math.isfinite(right + wrong):
            gaps[layout] = 0.0 if math.isclose(right, wrong, rel_tol=1e-4) else abs(wrong - right)
    return next((layout for layout, gap in gaps.items() if gap >= 0.999 * max(gaps.values())), layouts[0])


def _some_labels(job: Job, data: Data) -> Tensor:
    """Return a batch of the pool's labels, from the least to the greatest."""
    labels = data.y
    order = labels.reshape(len(labels), -1)[:, 0].argsort()
    places = torch.linspace(0, len(labels) - 1, max(2, job.timeline.batch_size), device="cpu").round().long()
    return job.forward.head.shape_labels(labels[order[places]][None], job.pool.dtype)[0].to(job.device)


def _perfect(head: str, labels: Tensor) -> Tensor:
    """Return the outputs with which that head predicts the labels."""
    if head == "binary_logits":
        return labels.logit(1e-4)
    if head == "log_rate":
        return labels.clamp(min=1e-4).log()
    return torch.cat([labels, torch.ones_like(labels)], -1) if head == "gaussian" else labels


def _ignores_constants(job: Job, outputs: Tensor, labels: Tensor) -> bool | None:
    """Tell whether the loss stays the same when 1 is added to every output, or return None if it cannot be tried."""
    before, after = (_loss_at(job, outputs + constant, labels) for constant in (0, 1))
    tolerance = max(1e-4, 10 * torch.finfo(outputs.dtype).eps)
    return None if math.isnan(before) else math.isclose(before, after, rel_tol=tolerance)


def _loss_at(job: Job, outputs: Tensor, labels: Tensor) -> float:
    """Return the loss, or NaN if it raises an error. Training raises that again if it is one there too."""
    try:
        return _call_loss(job, outputs, labels)
    except Exception:
        return math.nan


def _call_loss(job: Job, outputs: Tensor, labels: Tensor) -> float:
    """Call a fresh copy of the loss, and leave no trace of that."""
    with preserved(job.config.loss), warnings.catch_warnings(action="ignore"), torch.no_grad():
        seeds.seed_everything(0, job.device)
        return float(job.make_loss().of_member(outputs.clone(), labels.clone()))
