"""Decompositions of predictions that arrive in pieces: a batch of points, or a member, at a time."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial, reduce
from math import prod
from typing import Any, Self

import torch
from torch import Tensor

from . import inputs
from .call import (
    TARGETS,
    Call,
    Shared,
    cluster_numbers,
    compute,
    evaluate,
    fill,
    prepare,
    read_call,
    retry_without_zero_weights,
)
from .classwise import squared_norm
from .prepared import Kind, Points, Prepared, check_overflow, complete
from .spec import get_loss
from .stats import jackknife
from .stats.groups import Moments
from .stats.jackknife import MemberSums, NoErrorBar
from .terms import Decomposition, average

_PER_BATCH = (*TARGETS, "weights", "clusters", "mask", "noise")
# What a point has in a batch that lacks these columns.
_DEFAULTS = {"weights": 1.0, "counted": True, "too_few": False}
_NO_ERROR_BARS = "this accumulator has error_bars=False, so it has them only over='points'"
_ONLY_MEANS = "a MemberAccumulator keeps only running means, so it has error bars only over='points'"


class Reader:
    """A reader makes a ``Call`` of each piece of the predictions, under one loss and one set of options.

    ``settings`` has every option, defaults too, as plain values that two accumulators can compare.
    """

    def __init__(self, owner: str, decomposition: Any, options: dict[str, Any], without: tuple[str, ...] = ()) -> None:
        spec = get_loss(decomposition)
        parameters = inspect.signature(spec.function).parameters.values()
        self._keywords = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        defaults = {name: value for name, value in self._keywords.items() if name not in _PER_BATCH + without}
        if unknown := [name for name in options if name not in defaults]:
            raise ValueError(f"a {owner} of {spec.name} takes the options {list(defaults)}, not {unknown[0]!r}")
        plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in options.items()}
        self.settings = {"accumulator": owner, "decomposition": spec.name, **defaults, **plain}
        self._options = options

    def read(self, predictions: Any, *, first: bool, **piece: Any) -> Call:
        """Read predictions with the arguments of their ``piece``.

        Only the ``first`` must look like logits or log rates. A small batch or a weak member may not, by chance.
        """
        spec = get_loss(self.settings["decomposition"])
        piece = {name: value for name, value in piece.items() if value is not None}
        if unknown := [name for name in piece if name != "target" and name not in self._keywords]:
            raise ValueError(f"{spec.name} takes no argument {unknown[0]!r}")
        arguments = self._options | piece
        if not first and spec.conversion is not None:
            option, converting = spec.conversion
            if converting is False and arguments.get(option) is None:
                arguments[option] = True
        shared = {field.name: arguments.pop(field.name) for field in fields(Shared) if field.name in arguments}
        return read_call(spec, predictions, Shared(**shared), **arguments)


class _Accumulator(ABC):
    """An accumulator keeps a record of each piece, and totals that the pieces add up to.

    Both hold only tensors and plain values, so they are its state as they stand, and merging is one more update.
    """

    def __init__(self, reader: Reader, truth: dict[str, Tensor], **settings: Any) -> None:
        self._reader = reader
        self._truth = truth  # what is known of the points from the start
        self._settings: dict[str, Any] = reader.settings | settings | {"state format": 2}
        self.reset()

    @abstractmethod
    def _check_layout(self, layout: Any) -> None:
        """Refuse a piece whose layout differs from that of the first."""

    @abstractmethod
    def _combine(self, a: Any, b: Any) -> Any:
        """Add up two totals."""

    def reset(self) -> None:
        """Forget all the updates."""
        self._pieces: list[dict[str, Any]] = []
        self._totals: dict[Any, Any] = {}

    def _add(self, pieces: list[dict[str, Any]], totals: Mapping[Any, Any]) -> None:
        self._pieces += pieces
        for key, more in totals.items():
            self._totals[key] = self._combine(self._totals[key], more) if key in self._totals else more

    def merge(self, other: Self | Mapping[str, Any]) -> Self:
        """Add the updates of another accumulator with the same settings, or of its ``state_dict``."""
        state = self._state_of(other)
        if state["pieces"]:
            self._check_layout(state["pieces"][0]["layout"])
        self._add(state["pieces"], state["totals"])
        return self

    def state_dict(self) -> dict[str, Any]:
        """Return tensors on the host and plain values, which ``torch.load(weights_only=True)`` can read."""
        state = {"settings": self._settings, "truth": self._truth, "pieces": self._pieces, "totals": self._totals}
        return {name: _on_host(values) for name, values in state.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace all the updates by those of a ``state_dict``."""
        state = self._state_of(state)
        self.reset()
        self.merge(state)

    def _state_of(self, other: Any) -> Mapping[str, Any]:
        """Return the state of an accumulator, or a state itself, if it has these settings and this truth."""
        state = other.state_dict() if hasattr(other, "state_dict") else other
        if not isinstance(state, Mapping) or "settings" not in state:
            raise ValueError(f"expected an accumulator or its state_dict, not {type(other).__name__}")
        for key, ours in self._settings.items():
            if key != "validate" and (theirs := state["settings"].get(key)) != ours:
                raise ValueError(
                    f"accumulators must have the same settings, but {key} is {ours!r} here and {theirs!r} there"
                )
        for key in self._truth | state["truth"]:
            ours, theirs = self._truth.get(key), state["truth"].get(key)
            if ours is None or theirs is None or not torch.equal(ours.cpu().nan_to_num(), theirs.nan_to_num()):
                raise ValueError(f"accumulators must be over the same points, but their {key} differs")
        return state


def _on_host(value: Any) -> Any:
    """Copy nested dicts and lists, with their tensors on the host."""
    if isinstance(value, dict):
        return {key: _on_host(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_on_host(part) for part in value]
    return value.cpu() if isinstance(value, Tensor) else value


class PointAccumulator(_Accumulator):
    """Accumulate batches of points, to give what ``decomposition`` would on all of them, with every error bar.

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
        super().__init__(Reader("PointAccumulator", decomposition, options), {}, error_bars=error_bars)

    @torch.no_grad()
    def update(self, predictions: Any, target: Any = None, **batch: Any) -> None:
        """Add ``(members, batch, ...)``.

        ``batch`` is its ``weights``, ``clusters``, ``mask``, ``noise``, ``repeats`` or ``member_targets``. A cluster
        may span batches.
        """
        if unknown := set(batch) - set(_PER_BATCH):
            raise ValueError(f"update takes {', '.join(_PER_BATCH)}, not {sorted(unknown)}")
        call = self._reader.read(predictions, first=not self._pieces, target=target, **batch)
        prepared, points, terms = evaluate(call)
        named = batch.get("clusters") is not None
        layout = {
            "members": len(prepared.predictions),
            "outputs": list(prepared.predictions.shape[2:]),
            "use of clusters": named,
            "kind of target": {"terms": sorted(terms), "noise known": prepared.kind.noise is not None},
        }
        self._check_layout(layout)
        # Beside these facts, a batch's record has a column for each term and for each of the points' tensors.
        piece: dict[str, Any] = {"layout": layout, "kind": vars(prepared.kind), "shapes": [list(points.shape)]}
        piece |= terms | replace(points, clusters=points.clusters if named else None).detach().columns()
        if prepared.vote_range is not None:
            piece |= {"vote range": prepared.vote_range, "least label": prepared.target.amin(1)}
        try:
            totals = {"sums": vars(self._jackknife(prepared, points, piece))}
        except NoErrorBar as refusal:
            totals, piece["no error bars"] = {}, str(refusal)
        self._add([piece], totals)

    def _jackknife(self, prepared: Prepared, points: Points, piece: dict[str, Any]) -> MemberSums:
        """Return a batch's sums. A named cluster can go on in a later batch, so its deviations wait in ``piece``."""
        if not self._settings["error_bars"]:
            raise NoErrorBar(_NO_ERROR_BARS)
        weights = points.net_weights(prepared.predictions.device)
        if "clusters" not in piece:
            return jackknife.member_sums(prepared, weights, points.clusters)
        sums = jackknife.member_scores(prepared, weights)
        names, index = piece["clusters"].unique(return_inverse=True)
        deviations = partial(jackknife.weighted_deviations, prepared, weights)
        table = jackknife.sum_by_cluster(deviations, prepared.slices(more=8), index)
        piece |= {"open clusters": names.cpu(), "deviations": table.cpu().double()}
        return sums

    def _check_layout(self, layout: dict[str, Any]) -> None:
        for key, ours in self._pieces[0]["layout"].items() if self._pieces else ():
            if layout[key] != ours:
                raise ValueError(f"every batch must have the same {key}, but one has {layout[key]} after {ours}")

    def _combine(self, a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
        return vars(MemberSums(**a) + MemberSums(**b))

    def state_dict(self) -> dict[str, Any]:
        """Return tensors on the host and plain values, which ``torch.load(weights_only=True)`` can read."""
        self._pieces = [self._joined()] if self._pieces else []  # or each batch would add its own small tensors
        return super().state_dict()

    def _joined(self) -> dict[str, Any]:
        """Join the batches' records into one. A column that some lack is left out, unless it has a default."""
        pieces = self._pieces
        device = pieces[0]["loss"].device
        joined = {name: value for name, value in pieces[-1].items() if not isinstance(value, Tensor)}
        joined["shapes"] = [shape for piece in pieces for shape in piece["shapes"]]
        for name in {name for piece in pieces for name, value in piece.items() if isinstance(value, Tensor)}:
            if name in _DEFAULTS:
                filler = torch.tensor(_DEFAULTS[name], device="cpu")
                parts = [piece.get(name, filler).to(device).expand(len(piece["loss"])) for piece in pieces]
                joined[name] = torch.cat(parts)
            elif all(name in piece for piece in pieces):
                joined[name] = torch.cat([piece[name].to(pieces[0][name].device) for piece in pieces], -1)
        if ranges := [piece["vote range"] for piece in pieces if "vote range" in piece]:
            joined["vote range"] = min(low for low, _ in ranges), max(high for _, high in ranges)
        return joined

    def compute(self) -> Decomposition:
        """Return the terms of all the points so far."""
        if not self._pieces:
            raise ValueError("there are no points yet; call update first")
        joined = self._joined()
        device = joined["loss"].device
        shapes = joined["shapes"]
        items, sizes = torch.tensor([(shape[0], prod(shape[1:])) for shape in shapes], device="cpu").T
        clusters = joined.get("clusters")
        if clusters is None and any(len(shape) > 1 for shape in shapes):  # each item is a cluster
            clusters = torch.repeat_interleave(sizes.repeat_interleave(items)).to(device)
        alike = all(shape[1:] == shapes[0][1:] for shape in shapes)
        shape = (int(items.sum()), *shapes[0][1:]) if alike else (int(items @ sizes),)
        points = Points(shape=shape, clusters=clusters, **{name: joined.get(name) for name in (*_DEFAULTS, "target")})
        weights = points.net_weights(device)
        if "least label" in joined:
            lowest, highest = joined["vote range"]
            inputs.check_same_coding(lowest, highest, joined["least label"].where(weights > 0, 1))
        terms = {name: joined[name] for name in joined["layout"]["kind of target"]["terms"]}
        sums = joined.get("no error bars") or self._closed_sums(joined, weights.cpu().double())
        return average(Kind(**joined["kind"]), terms, points, sums, self._settings["validate"])

    def _closed_sums(self, joined: dict[str, Any], weights: Tensor) -> MemberSums:
        """Add the named clusters to the sums, and scale those to weights that sum to 1."""
        sums = MemberSums(**self._totals["sums"])
        if "deviations" in joined:
            names, index = joined["clusters"].cpu().unique(return_inverse=True)
            table = weights.new_zeros(*joined["deviations"].shape[:2], len(names))
            table.index_add_(2, torch.searchsorted(names, joined["open clusters"]), joined["deviations"])
            sums = sums.add_clusters(table, index.bincount(weights))
        return sums.normalized(weights.sum())


class MemberAccumulator(_Accumulator):
    """Accumulate members one at a time, to give what ``decomposition`` would on all of them.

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
        truth = {"target": target, "weights": weights} | {key: options.pop(key, None) for key in ("noise", "repeats")}
        if (clusters := options.pop("clusters", None)) is not None:
            truth["clusters"] = cluster_numbers(clusters, validate=True)
        reader = Reader("MemberAccumulator", decomposition, options, without=("groups",))
        texts = [key for key in ("target", "repeats") if get_loss(decomposition).text and inputs.is_text(truth[key])]
        truth |= {key: inputs.number_text(truth[key]) for key in texts}
        self._text = bool(texts)
        given = {key: inputs.as_tensor(value, key) for key, value in truth.items() if value is not None}
        super().__init__(reader, {key: values.detach().clone() for key, values in given.items()})

    @torch.no_grad()
    def update(self, predictions: Any, *, group: Any = None, mask: Any = None) -> None:
        """Add one member's ``(points, ...)``, with its row of the mask. A member that is refused changes nothing."""
        predictions = inputs.number_text(predictions) if self._text else predictions
        member = inputs.as_tensor(predictions, "predictions").detach()[None]
        if member.device.type == "mps":  # it has no float64, in which the running means are kept
            member = member.cpu()
        self._check_layout(tuple(member.shape[1:]))
        mask = None if mask is None else inputs.as_tensor(mask, "mask")[None]
        call = self._reader.read(member, first=not self._pieces, mask=mask, unbiased=False, **self._truth)
        try:
            prepared, points = retry_without_zero_weights(_check_member, call)
        except inputs.NotFinite:
            raise inputs.NotFinite([len(self._pieces)]) from None
        group = group.item() if hasattr(group, "item") else group
        piece = {"layout": tuple(member.shape[1:]), "zero": member.new_zeros(()), "group": group}
        if points.counted is not call.points.counted:  # a mask has hidden points, or some of weight 0 were invalid
            piece["mask"] = points.counted
        if prepared.from_moments is None or (self._settings["unbiased"] and prepared.kind.bregman):
            self._add([piece | {"kept": prepared.compress(prepared.predictions)[0]}], {})
            return
        values = prepared.from_moments.values(replace(prepared, dtype=torch.float64))[0]
        count = values.new_ones(len(values)) if points.counted is None else points.counted.double()
        total = values.clone() if points.counted is None else values.where(points.counted[:, None], 0)
        self._add([piece], {group: [count, total, torch.zeros_like(count)]})

    def _check_layout(self, layout: tuple[int, ...]) -> None:
        if self._pieces and layout != self._pieces[0]["layout"]:
            raise ValueError(f"every member must have shape {self._pieces[0]['layout']}, not {layout}")

    def _combine(self, a: list[Tensor], b: list[Tensor]) -> list[Tensor]:
        """Join two sets of members, each given at every point by its count, its sum and its squared deviations.

        This is Chan, Golub and LeVeque's update, which subtracts no large sums of squares.
        """
        count_a, sum_a, squares_a = a
        count_b, sum_b, squares_b = (values.to(sum_a.device) for values in b)
        count = count_a + count_b
        apart = (sum_b * count_a.unsqueeze(1)).addcmul_(sum_a, count_b.unsqueeze(1), value=-1)
        squares = (squares_a + squares_b).addcdiv_(squared_norm(apart), (count_a * count_b * count).clamp_(min=1))
        return [count, sum_a + sum_b, squares]

    def compute(self) -> Decomposition:
        """Return the terms of all the members so far."""
        if not self._pieces:
            raise ValueError("there are no members yet; call update first")
        # A stand-in with a member's shape and type gives the checked target, and what the result says of itself.
        stand_in = self._pieces[0]["zero"].expand(1, *self._pieces[0]["layout"])
        device = stand_in.device
        groups = [piece["group"] for piece in self._pieces]
        call = self._reader.read(stand_in, first=True, groups=groups, **self._truth)
        mask = None
        if any("mask" in piece for piece in self._pieces):
            everywhere = torch.ones(call.predictions.shape[1], dtype=torch.bool, device=device)
            mask = torch.stack([piece.get("mask", everywhere).to(device) for piece in self._pieces])
        if "kept" in self._pieces[0]:
            kept = torch.stack([piece["kept"].to(device) for piece in self._pieces])
            return compute(replace(call, predictions=kept, mask=mask))
        filled = fill(replace(call, mask=None if mask is None else mask.any(0, keepdim=True), validate=False))
        stand_ins = filled.predictions.expand(len(groups), *filled.predictions.shape[1:])
        return self._from_totals(*prepare(replace(filled, predictions=stand_ins, mask=mask)), call.validate)

    def _from_totals(self, prepared: Prepared, points: Points, validate: bool) -> Decomposition:
        assert prepared.from_moments is not None
        device = prepared.predictions.device
        count, total, squares = (values.to(device) for values in reduce(self._combine, self._totals.values()))
        within = torch.stack([own_squares.to(device) for _, _, own_squares in self._totals.values()]).sum(0)
        mean = total / count.clamp(min=1)[:, None]
        variance = within / prepared.groups.degrees(within).clamp(min=1)
        moments = Moments(mean, torch.zeros_like(mean), squares / count.clamp(min=1), variance)
        exact = complete(prepared.from_moments.terms(replace(prepared, dtype=torch.float64), moments))
        terms = {name: values.to(prepared.dtype) for name, values in exact.items()}
        if validate:
            ruled_out = mean.isneginf().any(1) & prepared.logits  # an infinite term is then no overflow
            check_overflow(terms, ~ruled_out & (points.net_weights(device) > 0))
        return average(prepared.kind, terms, points, _ONLY_MEANS, validate)


def _check_member(call: Call) -> tuple[Prepared, Points]:
    prepared, points = prepare(fill(call))
    if call.validate:
        inputs.check_members_finite(prepared.predictions, logits=prepared.logits)
    return prepared, points
