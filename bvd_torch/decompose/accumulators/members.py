"""All points, a member at a time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from .. import inputs, votes
from ..call import Call, cluster_numbers, read_call
from ..compute import compute, excusing_zero_weights, prepare
from ..points import Points
from ..prepared import Inputs, RunningMean, Terms, check_overflow, complete
from ..spec import get_loss
from ..stats.moments import Moments, squared_norm
from ..terms import Decomposition, average
from .state import once_confirmed, read_settings, state_of

_ONLY_MEANS = "a MemberAccumulator keeps only running means, so it has error bars only over='points'"
# A group's "mean" (points, values) and sum of squares "scatter" (points,) in float64, and its "count": one number,
# or (points,) once a member has not counted everywhere.
Running = dict[str, Any]


class MemberAccumulator:
    """Gives what ``decomposition`` would on all the members together.

    For hard votes it keeps each member's votes ``(points,)``. For cross-entropy and the other Bregman losses it keeps
    each member's outputs, which the jackknife needs. It then has every error bar. For squared loss, soft votes and a
    Bregman loss with ``unbiased=False``, it keeps only a running mean ``(points, outputs)`` for each group, and has
    error bars only ``over="points"``. It keeps no gradients.

    ``options`` go to the function, as do ``weights``, ``clusters``, ``noise`` and ``repeats``. So ``class_dim``
    counts a first axis of members, which the predictions given to ``update`` lack.

    >>> accumulator = MemberAccumulator("squared", [1.0, 2.0])
    >>> accumulator.update([3.0, 4.0])
    >>> accumulator.update([3.0, 4.0])
    >>> accumulator.compute()
    squared loss 4 = bias 4 + variance 0 + noise 0 (the bias includes the noise)
    """

    def __init__(self, decomposition: Any, target: Any = None, *, weights: Any = None, **options: Any) -> None:
        self._spec = get_loss(decomposition)
        truth = {"target": target, "weights": weights} | {key: options.pop(key, None) for key in ("noise", "repeats")}
        if (clusters := options.pop("clusters", None)) is not None:
            truth["clusters"] = cluster_numbers(clusters, validate=True)
        self._settings = read_settings("MemberAccumulator", self._spec, options, without=("groups",))
        self._options = options
        self._text = self._spec.text and (votes.is_text(target) or votes.is_text(truth["repeats"]))
        if self._text:
            truth = {key: votes.number_each(value) if votes.is_text(value) else value for key, value in truth.items()}
        self._truth = {
            key: inputs.as_tensor(value, key).detach().clone() for key, value in truth.items() if value is not None
        }
        self.reset()

    def reset(self) -> None:
        self._groups: list[Any] = []
        self._masks: list[Tensor | None] = []
        self._kept: list[Tensor] = []
        self._running: dict[Any, Running] = {}
        self._first: Tensor | None = None  # one value, expanded to the first member's shape

    def _read(self, members: Tensor, **options: Any) -> Call:
        return read_call(self._spec, members, self._truth | self._options | options)

    @torch.no_grad()
    def update(self, predictions: Any, *, group: Any = None, mask: Any = None) -> None:
        """Add one member's ``(points, ...)``, with its row of the mask. A member that is refused changes nothing."""
        predictions = votes.number_each(predictions) if self._text else predictions
        member = inputs.as_tensor(predictions, "predictions").detach()[None]
        if member.device.type == "mps":  # it has no float64, in which the running means are kept
            member = member.cpu()
        self._check_shape(member)
        confirmed = once_confirmed(self._spec, self._settings) if self._groups else {}
        call = self._read(member, mask=None if mask is None else inputs.as_tensor(mask, "mask")[None], **confirmed)
        try:
            prepared, points, excused = excusing_zero_weights(lambda attempt: self._check(attempt, call), call)
        except inputs.NotFinite:
            raise inputs.NotFinite([len(self._groups)]) from None
        group = group.item() if hasattr(group, "item") else group
        running_mean = prepared.running_mean
        if running_mean is None or (self._settings.get("unbiased") and not self._spec.quadratic):
            self._kept.append(prepared.compress(prepared.predictions)[0])
        else:
            mean = running_mean.summarize(prepared.predictions[0].double(), *prepared.truth).clone()
            count = 1 if points.counted is None else points.counted.double()
            self._join(group, {"count": count, "mean": mean, "scatter": torch.zeros_like(mean[:, 0])})
        self._groups.append(group)
        self._masks.append(points.counted if excused or mask is not None else None)
        self._first = member.new_zeros(()).expand_as(member) if self._first is None else self._first

    def _check(self, attempt: Call, call: Call) -> tuple[Inputs, Points, bool]:
        """One member's inputs and points, and whether those of weight 0 had to be left out."""
        alone = {"unbiased": False} if "unbiased" in self._settings else {}
        prepared, points = prepare(self._spec, replace(attempt, options={**attempt.options, **alone}))
        if attempt.validate:
            inputs.check_members_finite(prepared.predictions, logits=prepared.logits)
        return prepared, points, attempt is not call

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
        # Stand-ins with the members' shape and type give the checked target and what the result says of itself.
        call = self._read(self._first.expand(len(self._groups), *self._first.shape[1:]), groups=self._groups)
        device = self._first.device
        if any(mask is not None for mask in self._masks):
            everywhere = torch.ones(call.predictions.shape[1], dtype=torch.bool, device=device)
            masks = [everywhere if mask is None else mask.to(device) for mask in self._masks]
            call = replace(call, mask=torch.stack(masks))
        if self._kept:
            kept = torch.stack([member.to(device) for member in self._kept])
            return compute(self._spec, replace(call, predictions=kept))
        unchecked = replace(call, options={**call.options, "validate": False})
        prepared, points = prepare(self._spec, unchecked, stand_ins=True)
        assert prepared.running_mean is not None
        exact = complete(self._terms(prepared, prepared.running_mean))
        terms = {name: values.to(prepared.dtype) for name, values in exact.items()}
        if call.validate:
            # Only a logit of -inf makes a mean infinite.
            finite = torch.stack([running["mean"].to(device).isfinite().all(1) for running in self._running.values()])
            weights = points.net_weights()
            check_overflow(terms, finite.all(0) if weights is None else finite.all(0) & (weights > 0))
        return average(prepared.kind, terms, points, _ONLY_MEANS, call.validate)

    def _terms(self, prepared: Inputs, running_mean: RunningMean) -> Terms:
        device = prepared.predictions.device
        total = reduce(_combine, self._running.values())
        mean = total["mean"].to(device)
        plug_in = total["scatter"].to(device) / prepared.groups.count(mean).clamp(min=1)
        within = torch.stack([running["scatter"].to(device) for running in self._running.values()]).sum(0)
        variance = within / prepared.groups.degrees(within).clamp(min=1)
        return running_mean.terms(Moments(mean, torch.zeros_like(mean), plug_in, variance), *prepared.truth)

    def merge(self, other: MemberAccumulator | Mapping[str, Any]) -> MemberAccumulator:
        """Add the members of another accumulator over the same points, or of its ``state_dict``."""
        state = self._checked(other)
        if state["first"] is None:
            return self
        first = state["first"].expand(state["shape"])
        self._check_shape(first)
        self._first = first if self._first is None else self._first
        self._masks += state["masks"]
        self._groups += state["groups"]
        self._kept += state["votes"]
        for group, running in state["running"].items():
            self._join(group, running)
        return self

    def _checked(self, other: Any) -> Mapping[str, Any]:
        state = state_of(other, self._settings)
        for key in self._truth | state["truth"]:
            ours = self._truth.get(key)
            theirs = state["truth"].get(key)
            if ours is None or theirs is None or not torch.equal(ours.cpu().nan_to_num(), theirs.nan_to_num()):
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
            "masks": [None if mask is None else mask.cpu() for mask in self._masks],
            "votes": [member.cpu() for member in self._kept],
            "running": {group: on_host(running) for group, running in self._running.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._checked(state)
        self.reset()
        self.merge(state)


def _combine(a: Running, b: Running) -> Running:
    """Chan, Golub and LeVeque's update, which never subtracts large sums of squares."""
    b = {key: value.to(a["mean"].device) if isinstance(value, Tensor) else value for key, value in b.items()}
    count = a["count"] + b["count"]
    if isinstance(count, Tensor):
        share = b["count"] / count.clamp(min=1)
        # A side with no members at a point may hold -inf there, which a share of 0 would turn into NaN.
        ours = a["mean"].where(share[:, None] < 1, 0) * (1 - share[:, None])
        mean = ours + b["mean"].where(share[:, None] > 0, 0) * share[:, None]
        mean = mean.where(count[:, None] > 0, a["mean"])
    else:
        share = b["count"] / count
        mean = torch.add(a["mean"] * (1 - share), b["mean"], alpha=share)
    between = squared_norm(b["mean"] - a["mean"]) * (a["count"] * share)
    return {"count": count, "mean": mean, "scatter": a["scatter"] + b["scatter"] + between}
