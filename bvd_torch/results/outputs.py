"""What a run's outputs mean: their logits and their probabilities."""

from __future__ import annotations

import torch
from torch import Tensor

from ..decompose.spec import Predictions

_UNKNOWN_OUTPUTS = (
    "the outputs may not be logits, as the model returns probabilities or its loss changes when a constant is added "
    'to them; say what they are with output="logits", "probabilities" or "values" on Net or Custom'
)


def as_logits(probabilities: Tensor, target: Tensor) -> tuple[Tensor, str]:
    """Return the logits of probabilities, and which kind they are: over classes, or one for each binary label.

    A sigmoid rounds to 1 already at a logit of 17, so a binary 0 or 1 is taken as the nearest number that is neither.
    """
    if probabilities[0].numel() == target.numel():
        limits = torch.finfo(probabilities.dtype)
        return probabilities.clamp(limits.tiny, 1 - limits.eps / 2).logit(), "binary_logits"
    return probabilities.log(), "logits"


def has_logits(run: Predictions) -> bool:
    return run.output in ("logits", "binary_logits")


def has_votes(run: Predictions) -> bool:
    return run.task == "classification" or run.output == "binary_logits"


def check_known_outputs(run: Predictions) -> None:
    """Refuse outputs of which only the argmax has a known meaning."""
    if run.output == "scores":
        raise ValueError(_UNKNOWN_OUTPUTS)


def class_probabilities(run: Predictions) -> Tensor:
    """Return each class's probability, along the last axis. Values are cut off at 0, and scaled to sum to 1."""
    check_known_outputs(run)
    if has_logits(run):
        return run.scores().softmax(-1)
    shares = run.outputs.clamp(min=torch.finfo(run.outputs.dtype).tiny)
    return shares / shares.sum(-1, keepdim=True)
