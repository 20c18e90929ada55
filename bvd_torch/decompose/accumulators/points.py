"""All members, a batch of points at a time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from math import prod
from typing import Any

import torch
from torch import Tensor

from .. import votes
from ..call import read_call
from ..compute import evaluate
from ..points import Points, signature
from ..prepared import Inputs, Kind
from ..spec import get_loss
from ..stats import jackknife
from ..stats.jackknife import MemberSums, NoErrorBar
from ..terms import Decomposition, average
from .state import once_confirmed, read_settings, state_of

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
            votes.check_against_labels(min(lows), max(highs), columns["least_label"].where(weights > 0, 1))
        terms = {name: columns[name] for name in self._layout["terms"]}
        kind = Kind(**self._layout["kind"])
        return average(
            kind, terms, points, self._closed_sums(points, columns["loss"]), self._settings.get("validate", True)
        )

    def _items(self, device: torch.device) -> Tensor | None:
        """Each point's item, where outputs are dense."""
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
        """Tensors on the host and plain values, which ``torch.load(weights_only=True)`` can read."""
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
    """What is kept of each point, beside its terms."""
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
