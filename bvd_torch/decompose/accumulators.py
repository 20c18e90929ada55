"""Decompositions of predictions that arrive in pieces: a batch of points, or a member, at a time."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import reduce
from math import prod
from typing import Any

import torch
from torch import Tensor

from . import inputs
from . import inputs as targets
from .call import TARGETS, Call, cluster_numbers, read_call
from .compute import compute, evaluate, prepare, retry_without_zero_weights
from .prepared import Inputs, Kind, Points, RunningMean, Terms, check_overflow, complete, signature
from .spec import LossSpec, get_loss
from .stats import jackknife
from .stats.groups import Moments, squared_norm
from .stats.jackknife import MemberSums, NoErrorBar
from .terms import Decomposition, average

_SHARED = {"ignore_index": None, "class_dim": -1}


def read_settings(
    kind: str, spec: LossSpec, options: Mapping[str, Any], without: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Lay ``options`` over the function's defaults, as plain values that two accumulators can compare."""
    parameters = inspect.signature(spec.prepare).parameters.values()
    of_points = (*TARGETS, "noise", *without)
    defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in of_points} | _SHARED
    if unknown := [key for key in options if key not in defaults]:
        raise ValueError(f"a {kind} of {spec.name} takes the options {list(defaults)}, not {unknown[0]!r}")
    plain = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in options.items()}
    return {"accumulator": kind, "decomposition": spec.name, **defaults, **plain}


def once_confirmed(spec: LossSpec, settings: Mapping[str, Any]) -> dict[str, bool]:
    """Return the options for updates after the first, whose outputs passed as logits or log rates.

    A small batch or a weak member could look like probabilities by chance.
    """
    return {key: True for key in ("from_logits", "log_input") if not spec.quadratic and settings.get(key, 0) is None}


def state_of(other: Any, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the state of an accumulator, or a state itself, if it has these settings."""
    state = other.state_dict() if hasattr(other, "state_dict") else other
    if not isinstance(state, Mapping) or "settings" not in state:
        raise ValueError(f"expected an accumulator or its state_dict, not {type(other).__name__}")
    for key, ours in settings.items():
        theirs = state["settings"].get(key)
        if key != "validate" and theirs != ours:
            raise ValueError(
                f"accumulators must have the same settings, but {key} is {ours!r} here and {theirs!r} there"
            )
    return state


_PER_BATCH = ("weights", "clusters", "mask", "noise", "repeats", "member_targets")
_DEFAULTS = {"weights": 1.0, "counted": True, "too_few": False}  # for a batch without such a column
_NO_ERROR_BARS = "this accumulator has error_bars=False, so it has them only over='points'"


class PointAccumulator:
    """Gives what ``decomposition`` would on all the batches together, with every error bar.

    It keeps a few numbers for each point and each member, and no predictions or gradients. ``options`` go to
    the function. ``error_bars=False`` leaves out the error bars over members, which are most of an update's
    time and make it wait for the device.

    >>> accumulator = PointAccumulator("zero_one")
    >>> accumulator.update([[0], [0], [1]], [1])
    >>> accumulator.update([[2], [2], [2]], [2])
    >>> accumulator.compute()
    zero-one loss 0.3333 = bias 0.1667 + variance 0.1667 + noise 0 (the bias includes the noise)
    """

    def __init__(self, decomposition: Any, *, error_bars: bool = True, **options: Any) -> None:
        self._spec = get_loss(decomposition)
        self._options = options
        self._settings = read_settings("PointAccumulator", self._spec, options) | {"error_bars": error_bars}
        self.reset()

    def reset(self) -> None:
        self._layout: dict[str, Any] | None = None
        self._batches: list[dict[str, Tensor]] = []
        self._shapes: list[list[int]] = []
        self._vote_ranges: list[list[int]] = []
        self._sums: MemberSums | str | None = None
        # A named cluster can go on in a later batch, so its deviations wait for ``compute``.
        self._open_clusters: list[dict[str, Tensor]] = []

    @torch.no_grad()
    def update(self, predictions: Any, target: Any = None, **batch: Any) -> None:
        """Add ``(members, batch, ...)``.

        ``batch`` is its ``weights``, ``clusters``, ``mask``, ``noise``, ``repeats`` or ``member_targets``. A cluster
        may span batches.
        """
        if unknown := set(batch) - set(_PER_BATCH):
            raise ValueError(f"update takes {', '.join(_PER_BATCH)}, not {sorted(unknown)}")
        confirmed = once_confirmed(self._spec, self._settings) if self._batches else {}
        call = read_call(self._spec, predictions, {"target": target, **self._options, **confirmed, **batch})
        prepared, points, terms = evaluate(self._spec, call)
        named = batch.get("clusters") is not None
        columns = terms | _columns(points, named)
        if prepared.vote_range is not None:
            columns["least_label"] = prepared.truth[0].amin(1)
        shape = prepared.predictions.shape
        layout = {
            "members": shape[0],
            "outputs": list(shape[2:]),
            "use of clusters": named,
            "terms": sorted(terms),
            "kind": vars(prepared.kind),
        }
        self._check_layout(layout)
        sums, open_clusters = self._jackknife(prepared, points, named)
        vote_ranges = [] if prepared.vote_range is None else [list(prepared.vote_range)]
        self._add(layout, columns, [list(points.shape)], vote_ranges, sums, open_clusters)

    def _jackknife(
        self, prepared: Inputs, points: Points, named: bool
    ) -> tuple[MemberSums | str, list[dict[str, Tensor]]]:
        if not self._settings["error_bars"]:
            return _NO_ERROR_BARS, []
        try:
            sums = jackknife.no_sums(prepared.groups)
        except NoErrorBar as refusal:
            return str(refusal), []
        weights = _net_weights(points, prepared.predictions)
        if not named:
            return jackknife.member_sums(prepared, weights, points.clusters), []
        assert points.clusters is not None
        names, index = points.clusters.unique(return_inverse=True)
        deviations = jackknife.sum_by_cluster(
            lambda at: jackknife.weighted_deviations(prepared, weights, at), prepared.slices(more=8), index
        )
        sums = jackknife.add_scores(sums, prepared, weights)
        return sums, [{"names": names.cpu(), "deviations": deviations.cpu().double()}]

    def _check_layout(self, layout: Mapping[str, Any]) -> None:
        if self._layout is None:
            return
        ours = _comparable(self._layout)
        for key, theirs in _comparable(layout).items():
            if theirs != ours[key]:
                raise ValueError(f"every batch must have the same {key}, but one has {theirs} after {ours[key]}")

    def _add(
        self,
        layout: dict[str, Any],
        columns: Mapping[str, Tensor],
        shapes: list[list[int]],
        vote_ranges: list[list[int]],
        sums: MemberSums | str,
        open_clusters: list[dict[str, Tensor]],
    ) -> None:
        device = (self._batches[0] if self._batches else columns)["loss"].device
        self._batches.append({name: values.to(device) for name, values in columns.items()})
        self._shapes += shapes
        self._vote_ranges += vote_ranges
        self._open_clusters += open_clusters
        self._sums = self._sums + sums if isinstance(self._sums, MemberSums) and isinstance(sums, MemberSums) else sums
        self._layout = layout

    def _joined(self) -> dict[str, Tensor]:
        joined = {}
        for name in dict.fromkeys(name for batch in self._batches for name in batch):
            if name in _DEFAULTS:
                joined[name] = torch.cat([_column_or_default(batch, name) for batch in self._batches])
            elif all(name in batch for batch in self._batches):
                joined[name] = torch.cat([batch[name] for batch in self._batches])
        return joined

    def compute(self) -> Decomposition:
        if self._layout is None or self._sums is None:
            raise ValueError("there are no points yet; call update first")
        columns = self._joined()
        trailing = {tuple(shape[1:]) for shape in self._shapes}
        items = sum(shape[0] for shape in self._shapes)
        points = Points(
            shape=(items, *trailing.pop()) if len(trailing) == 1 else (len(columns["loss"]),),
            weights=columns.get("weights"),
            counted=columns.get("counted"),
            too_few=columns.get("too_few"),
            clusters=columns["clusters"] if "clusters" in columns else self._items(columns["loss"].device),
            target=columns.get("target"),
        )
        if "least_label" in columns:
            weights = _net_weights(points, columns["loss"])
            lows, highs = zip(*self._vote_ranges, strict=True)
            targets.check_against_labels(min(lows), max(highs), columns["least_label"].where(weights > 0, 1))
        terms = {name: columns[name] for name in self._layout["terms"]}
        kind = Kind(**self._layout["kind"])
        return average(
            kind, terms, points, self._closed_sums(points, columns["loss"]), self._settings.get("validate", True)
        )

    def _items(self, device: torch.device) -> Tensor | None:
        """Return each point's item, where outputs are dense."""
        if all(len(shape) == 1 for shape in self._shapes):
            return None
        sizes = torch.tensor([prod(shape[1:]) for shape in self._shapes for _ in range(shape[0])], device="cpu")
        return torch.repeat_interleave(sizes).to(device)

    def _closed_sums(self, points: Points, like: Tensor) -> MemberSums | str:
        sums = self._sums
        if not isinstance(sums, MemberSums):
            return str(sums)
        weights = _net_weights(points, like).cpu().double()
        if self._open_clusters and points.clusters is not None:
            names, index = points.clusters.cpu().unique(return_inverse=True)
            table = weights.new_zeros(*self._open_clusters[0]["deviations"].shape[:2], len(names))
            for part in self._open_clusters:
                table.index_add_(2, torch.searchsorted(names, part["names"]), part["deviations"])
            sums = jackknife.add_clusters(sums, table, index.bincount(weights))
        return sums.normalized(weights.sum())

    def merge(self, other: PointAccumulator | Mapping[str, Any]) -> PointAccumulator:
        """Add the points of another accumulator over the same members, or of its ``state_dict``."""
        state = state_of(other, self._settings)
        if state["layout"] is None:
            return self
        self._check_layout(state["layout"])
        self._add(
            state["layout"],
            state["points"],
            state["shapes"],
            state["vote_ranges"],
            state["sums"] if isinstance(state["sums"], str) else MemberSums(**state["sums"]),
            state["open_clusters"],
        )
        return self

    def state_dict(self) -> dict[str, Any]:
        """Return tensors on the host and plain values, which ``torch.load(weights_only=True)`` can read."""
        return {
            "settings": dict(self._settings),
            "layout": self._layout,
            "points": {name: values.cpu() for name, values in self._joined().items()} if self._batches else None,
            "shapes": list(self._shapes),
            "vote_ranges": list(self._vote_ranges),
            "sums": asdict(self._sums) if isinstance(self._sums, MemberSums) else self._sums,
            "open_clusters": list(self._open_clusters),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state_of(state, self._settings)
        self.reset()
        self.merge(state)


def _columns(points: Points, named: bool) -> dict[str, Tensor]:
    """Collect what is kept of each point, beside its terms."""
    columns = {
        "weights": None if points.weights is None else points.weights.clone(),
        "counted": points.counted,
        "too_few": points.too_few,
        "clusters": points.clusters if named else None,
        "target": None if points.target is None else signature(points.target),
    }
    return {name: values for name, values in columns.items() if values is not None}


def _column_or_default(batch: Mapping[str, Tensor], name: str) -> Tensor:
    return (
        batch[name] if name in batch else torch.full(batch["loss"].shape, _DEFAULTS[name], device=batch["loss"].device)
    )


def _net_weights(points: Points, like: Tensor) -> Tensor:
    weights = points.net_weights()
    return torch.ones(prod(points.shape), device=like.device) if weights is None else weights


def _comparable(layout: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "members": layout["members"],
        "outputs": layout["outputs"],
        "use of clusters": layout["use of clusters"],
        "kind of target": {"terms": layout["terms"], "noise known": layout["kind"]["noise_known"]},
    }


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
        self._text = self._spec.text and (targets.is_text(target) or targets.is_text(truth["repeats"]))
        if self._text:
            truth = {
                key: targets.number_each(value) if targets.is_text(value) else value for key, value in truth.items()
            }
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
        predictions = targets.number_each(predictions) if self._text else predictions
        member = inputs.as_tensor(predictions, "predictions").detach()[None]
        if member.device.type == "mps":  # it has no float64, in which the running means are kept
            member = member.cpu()
        self._check_shape(member)
        confirmed = once_confirmed(self._spec, self._settings) if self._groups else {}
        call = self._read(member, mask=None if mask is None else inputs.as_tensor(mask, "mask")[None], **confirmed)
        try:
            prepared, points, excused = retry_without_zero_weights(lambda attempt: self._check(attempt, call), call)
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
        """Return one member's inputs and points, and whether those of weight 0 had to be left out."""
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
        """Return tensors on the host and plain values, which ``torch.load(weights_only=True)`` can read."""

        def on_host(values: Mapping[str, Any]) -> dict[str, Any]:
            return {key: value.cpu() if isinstance(value, Tensor) else value for key, value in values.items()}

        return {
            "settings": dict(self._settings),
            "truth": on_host(self._truth),
            "first": None if self._first is None else torch.zeros((), dtype=self._first.dtype, device="cpu"),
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
    """Join two running means by Chan, Golub and LeVeque's update, which subtracts no large sums of squares."""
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
