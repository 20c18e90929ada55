"""Standard errors and intervals, from the terms at each point and the jackknife over members."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from .jackknife import NAMES, MemberSums, NoErrorBar

T = TypeVar("T")
TOO_NARROW = "a few members dominate the variance, so the error bars are too narrow"


@dataclass(frozen=True, eq=False, repr=False)
class ErrorBars(Generic[T]):
    """A standard error or an interval for each term.

    ``too_narrow`` is true where a few members dominate the variance. Such tails are longer than the members
    drawn can show.
    """

    loss: T
    bias: T
    variance: T
    noise: T
    covariance: T
    too_narrow: bool

    def __repr__(self) -> str:
        def show(value: object) -> str:
            return "{:.4g} to {:.4g}".format(*value) if isinstance(value, tuple) else f"± {value:.2g}"

        text = ", ".join(f"{name} {show(getattr(self, name))}" for name in NAMES[:4])
        return f"{text} ({TOO_NARROW})" if self.too_narrow else text


@dataclass(frozen=True)
class Uncertainty:
    """Each term's value, its standard error and their degrees of freedom, in the order of ``NAMES``."""

    values: list[float]
    errors: list[float]
    degrees: list[float]
    too_narrow: bool


def uncertainty(terms: Tensor, weights: Tensor, sums: MemberSums | None, points: bool, signed: bool) -> Uncertainty:
    """``terms`` is ``(terms, points)``. It covers the members if there are ``sums``, and the points if asked."""
    total, count = weights.sum(), int(weights.count_nonzero())
    w = weights / total
    values = terms @ w
    if points and count < 2:
        raise NoErrorBar(f"an error bar over points needs at least 2 points, but there is {count}")
    inflation = count / max(count - 1, 1)
    over_points = inflation * (terms - values[:, None]).square() @ w.square()
    if sums is None:
        return Uncertainty(values.tolist(), over_points.sqrt().tolist(), [count - 1.0] * len(NAMES), False)

    moves = sums.first / total
    over_members = moves.square().sum(1)
    # The members' shares of the variance differ by more than their mean.
    place = NAMES.index("variance")
    too_narrow = not signed and bool((sums.degrees + 1) * over_members[place] > values[place] ** 2 + 1e-24)
    if not points:
        return Uncertainty(values.tolist(), over_members.sqrt().tolist(), [sums.degrees] * len(NAMES), too_narrow)

    # Both parts hold the interaction of members and points, which must count once.
    shared = (sums.squares - 2 * (moves * sums.second).sum(1)) / total**2 + w.square().sum() * over_members
    shared = inflation * shared
    variance = torch.stack([over_members + over_points - shared, over_members, over_points]).amax(0)
    spread = over_members**2 / sums.degrees + over_points**2 / (count - 1) + shared**2 / (sums.degrees * (count - 1))
    degrees = (variance**2 / spread).nan_to_num(0.0).clamp(min=min(sums.degrees, count - 1))  # Satterthwaite
    return Uncertainty(values.tolist(), variance.sqrt().tolist(), degrees.tolist(), too_narrow)


def intervals(found: Uncertainty, level: float, signed: bool) -> ErrorBars[tuple[float, float]]:
    """Student's t, on a log scale for the terms that cannot be negative."""
    from scipy.special import stdtrit

    bounds = {}
    for name, value, error, degrees in zip(NAMES, found.values, found.errors, found.degrees, strict=True):
        reach = float(stdtrit(degrees, (1 + level) / 2)) * error
        if value > 0 and (name == "loss" or (name == "variance" and not signed)):
            factor = math.exp(min(reach / value, 700))
            bounds[name] = value / factor, value * factor
        else:
            bounds[name] = value - reach, value + reach
    return ErrorBars(**bounds, too_narrow=found.too_narrow)
