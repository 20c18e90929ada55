"""How the terms move when members are left out: the part of an error bar that needs the predictions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..prepared import Inputs, Terms, complete
from .groups import Groups

NAMES = ("loss", "bias", "variance", "noise", "covariance")
LEAST_UNITS = 3


class NoErrorBar(ValueError):
    """An error bar cannot be had. The message says why."""


@dataclass(frozen=True)
class MemberSums:
    """Sums over points, which add up over batches, on the host.

    A unit is what the jackknife leaves out. With d a term's deviation without that unit at a point, scaled so
    that its squares sum to a variance, and w the point's weight: ``first`` is Σ w d and ``second`` Σ w² d, each
    ``(terms, units)``, and ``squares`` is Σ w² d² over units too, ``(terms,)``.
    """

    first: Tensor
    second: Tensor
    squares: Tensor
    degrees: int

    def __add__(self, other: MemberSums) -> MemberSums:
        return MemberSums(
            self.first + other.first, self.second + other.second, self.squares + other.squares, self.degrees
        )


def as_matrix(terms: Terms) -> Tensor:
    """The terms of ``NAMES`` along a new first axis."""
    return torch.stack([terms[name] if name in terms else torch.zeros_like(terms["loss"]) for name in NAMES]).detach()


def count_units(groups: Groups) -> int:
    """The units of the scarcest kind. Members of different groups overlap, so a group is one unit."""
    if groups.crossing is not None:
        kind, units = (
            "levels of each factor that varies",
            min(groups.crossing.levels[f] for f in groups.crossing.factors),
        )
    elif groups.partition is not None:
        kind, units = "groups of 2 or more members", int((groups.partition.index.bincount() > groups.unbiased).sum())
    else:
        kind, units = "members", groups.members
    if units < LEAST_UNITS:
        raise NoErrorBar(f"an error bar over members needs at least {LEAST_UNITS} {kind}, but there are {units}")
    return units


@torch.no_grad()
def member_sums(prepared: Inputs, weights: Tensor) -> MemberSums:
    """``weights`` is ``(points,)``, on any scale."""
    degrees, sums = count_units(prepared.groups) - 1, None
    # The differences between left-out values are small, so they need every digit.
    dtype = torch.float32 if prepared.predictions.device.type == "mps" else torch.float64
    for at in prepared.slices(more=8):
        families = _left_out(prepared, dtype, prepared.predictions[:, at], [values[at] for values in prepared.truth])
        d = torch.cat([(f - f.mean(1, keepdim=True)) * (1 - 1 / f.shape[1]) ** 0.5 for f in families], 1)
        w = weights[at].to(d)
        first, second, squares = (s.cpu().double() for s in (d @ w, d @ w.square(), d.square().sum(1) @ w.square()))
        part = MemberSums(first, second, squares, degrees)
        sums = part if sums is None else sums + part
    assert sums is not None
    return sums


def _left_out(prepared: Inputs, dtype: torch.dtype, predictions: Tensor, truth: list[Tensor]) -> Iterator[Tensor]:
    """``(terms, units, points)`` for each kind of unit: members, groups, or each factor's levels."""
    groups = prepared.groups

    def terms(among: Groups, values: Tensor) -> Tensor:
        return as_matrix(complete(prepared.formula(among, dtype, values, *truth)))

    for factor in (0,) if groups.crossing is None else groups.crossing.factors:
        yield terms(replace(groups, leave_out=True, factor=factor), predictions)
