"""All points, a member at a time."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from .. import inputs
from ..losses.zero_one import votes
from ..prepared import Inputs, RunningMean, Terms, complete
from ..spec import get_loss
from ..stats.groups import group_members
from ..stats.moments import Moments, squared_norm
from ..terms import Decomposition, average, compute
from .state import read_settings, state_of

_OPTIONS = ("soft", "definition", "from_logits", "unbiased", "validate")
# A group's "count", "mean" (points, outputs) and "scatter" (points,), in float64.
Running = dict[str, Any]


class MemberAccumulator:
    """Gives what ``decomposition`` would on all the members together.

    For hard votes it keeps each member's votes ``(points,)``, and has every error bar. Otherwise it keeps a
    running mean ``(points, outputs)`` for each group, and has error bars only ``over="points"``. It keeps no
    gradients. ``options`` go to the function, as do ``weights``, ``noise`` and ``repeats``.

    >>> accumulator = MemberAccumulator("squared", [1.0, 2.0])
    >>> accumulator.update([3.0, 4.0])
    >>> accumulator.update([3.0, 4.0])
    >>> accumulator.compute()
    squared loss 4 = bias 4 + variance 0 + noise 0 (the bias includes the noise)
    """

    def __init__(self, decomposition: Any, target: Any = None, *, weights: Any = None, **options: Any) -> None:
        self._spec = get_loss(decomposition)
        truth = {"target": target, "weights": weights} | {key: options.pop(key, None) for key in ("noise", "repeats")}
        self._settings = read_settings("MemberAccumulator", self._spec, options, _OPTIONS)
        self._options = options
        self._text = votes.is_text(target) or votes.is_text(truth["repeats"])
        self._truth = {
            key: inputs.as_tensor(votes.number_each(value) if votes.is_text(value) else value, key).detach().clone()
            for key, value in truth.items()
            if value is not None
        }
        self.reset()

    def reset(self) -> None:
        self._groups: list[Any] = []
        self._votes: list[Tensor] = []
        self._running: dict[Any, Running] = {}
        self._first: Tensor | None = None  # one value, expanded to the first member's shape

    def _prepare(self, predictions: Tensor, **options: Any) -> Inputs:
        truth = {key: value for key, value in self._truth.items() if key != "weights"}
        options = {"target": None} | truth | self._options | options
        return self._spec.prepare(predictions, **options)

    @torch.no_grad()
    def update(self, predictions: Any, *, group: Any = None) -> None:
        """Add one member's ``(points,)`` or ``(points, outputs)``. A member that is refused changes nothing."""
        predictions = votes.number_each(predictions) if self._text else predictions
        member = inputs.as_tensor(predictions, "predictions").detach()[None]
        self._check_shape(member)
        # One member has no unbiased estimate, and NaN is refused below, under the member's own number.
        alone = {"unbiased": False} if "unbiased" in self._settings else {}
        prepared = self._prepare(member, validate=False, **alone)
        if self._settings["validate"]:
            inputs.check_members_finite(member, logits=prepared.logits, first=len(self._groups))
            prepared = self._prepare(member, **alone)
        group = group.item() if hasattr(group, "item") else group
        if prepared.running_mean is None:
            self._votes.append(prepared.compress(member)[0])
        else:
            mean = prepared.running_mean.summarize(prepared.predictions[0].double(), *prepared.truth).clone()
            self._join(group, {"count": 1, "mean": mean, "scatter": torch.zeros_like(mean[:, 0])})
        self._groups.append(group)
        self._first = member.new_zeros(()).expand_as(member) if self._first is None else self._first

    def _check_shape(self, member: Tensor) -> None:
        if self._first is not None and member.shape != self._first.shape:
            raise ValueError(
                f"every member must have shape {tuple(self._first.shape[1:])}, not {tuple(member.shape[1:])}"
            )

    def _join(self, group: Any, more: Running) -> None:
        self._running[group] = _combine(self._running[group], more) if group in self._running else more

    def compute(self) -> Decomposition:
        if self._first is None:
            raise ValueError("there are no members yet; call update first")
        weights, validate = self._truth.get("weights"), self._settings["validate"]
        if self._votes:
            cast = torch.stack([member.to(self._first.device) for member in self._votes])
            return compute(self._prepare(cast, groups=self._groups), weights, validate)
        # Stand-ins with the members' shape and type give the checked target and what the result says of itself.
        prepared = self._prepare(self._first.expand(len(self._groups), *self._first.shape[1:]), validate=False)
        assert prepared.running_mean is not None
        found = complete(self._terms(prepared, prepared.running_mean))
        terms = {name: values.to(prepared.dtype) for name, values in found.items()}
        why = "a MemberAccumulator keeps only running means, so it has error bars only over='points'"
        return average(prepared.kind, terms, inputs.shares_of(weights, prepared.predictions, validate), why)

    def _terms(self, prepared: Inputs, running_mean: RunningMean) -> Terms:
        total, device = reduce(_combine, self._running.values()), prepared.predictions.device
        mean = total["mean"].to(device)
        group_members(self._groups, total["count"], prepared.groups.unbiased)
        plug_in = total["scatter"].to(device) / total["count"]
        within = sum(running["scatter"].to(device) for running in self._running.values())
        variance = within / (total["count"] - prepared.groups.unbiased * len(self._running))
        h = Moments(mean, torch.zeros_like(mean), plug_in, variance)
        return running_mean.terms(h, *prepared.truth)

    def merge(self, other: MemberAccumulator | Mapping[str, Any]) -> MemberAccumulator:
        """Add the members of another accumulator over the same points, or of its ``state_dict``."""
        state = self._checked(other)
        if state["first"] is None:
            return self
        first = state["first"].expand(state["shape"])
        self._check_shape(first)
        self._first = first if self._first is None else self._first
        self._groups += state["groups"]
        self._votes += state["votes"]
        for group, running in state["running"].items():
            self._join(group, running)
        return self

    def _checked(self, other: Any) -> Mapping[str, Any]:
        state = state_of(other, self._settings)
        for key in self._truth | state["truth"]:
            ours, theirs = self._truth.get(key), state["truth"].get(key)
            if ours is None or theirs is None or not torch.equal(ours.cpu(), theirs):
                raise ValueError(f"accumulators must be over the same points, but their {key} differs")
        return state

    def state_dict(self) -> dict[str, Any]:
        """Tensors on the host and plain values, which ``torch.load(weights_only=True)`` can read."""

        def on_host(values: Mapping[str, Any]) -> dict[str, Any]:
            return {key: value.cpu() if isinstance(value, Tensor) else value for key, value in values.items()}

        return {
            "settings": dict(self._settings),
            "truth": on_host(self._truth),
            "first": None if self._first is None else torch.zeros((), dtype=self._first.dtype),
            "shape": None if self._first is None else list(self._first.shape),
            "groups": list(self._groups),
            "votes": [member.cpu() for member in self._votes],
            "running": {group: on_host(running) for group, running in self._running.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._checked(state)
        self.reset()
        self.merge(state)


def _combine(a: Running, b: Running) -> Running:
    """Chan, Golub and LeVeque's update, which never subtracts large sums of squares."""
    count, theirs = a["count"] + b["count"], b["mean"].to(a["mean"].device)
    between = squared_norm(theirs - a["mean"]) * (a["count"] * b["count"] / count)
    mean = a["mean"] * (a["count"] / count) + theirs * (b["count"] / count)
    return {"count": count, "mean": mean, "scatter": a["scatter"] + b["scatter"].to(mean.device) + between}
