"""Confidence intervals and p-values, from standard errors."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..._utils.arguments import check_choice
from .jackknife import NAMES

T = TypeVar("T")
Range = tuple[float, float]
TOO_NARROW = "a few members dominate the variance, so the error bars may be too narrow"


@dataclass(frozen=True, eq=False, repr=False)
class ErrorBars(Generic[T]):
    """Each term has a standard error, or an interval.

    ``too_narrow`` is true where a few members dominate the variance. Intervals allow for such a tail, and standard
    errors do not. It can still be longer than the members drawn show.
    """

    loss: T
    bias: T
    variance: T
    noise: T
    covariance: T
    too_narrow: bool

    def _show(self, value: T) -> str:
        return show_interval(value) if isinstance(value, tuple) else f"± {value:.2g}"

    def __repr__(self) -> str:
        text = ", ".join(f"{name} {self._show(getattr(self, name))}" for name in NAMES[:4])
        return f"{text} ({TOO_NARROW})" if self.too_narrow else text


class PValues(ErrorBars[float]):
    """Each term has a two-sided p-value."""

    def _show(self, value: float) -> str:
        return f"p = {value:.2g}"


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """One term, or one difference of terms, with all that its interval and p-value need.

    Attributes:
        value, error, degrees: the estimate, its standard error and their degrees of freedom.
        limits: what the true value can be.
        tails: what a long tail adds to the error, below and above.
        too_narrow: whether the members' shares of the variance differ by more than their mean.
        constant: whether the sample shows no variability beyond rounding, though the term could have some.
        draws: the independent draws behind it: clusters, or members where the points are held fixed.
        largest_loss: at any point. It stands in for a limit that is infinite.
        log_scale: whether its interval is taken on a log scale.
        skewness: of its sampling distribution, where the interval should allow for that.
        points: behind it, where its interval should allow for errors that are too rare to show among them.
    """

    value: float
    error: float
    degrees: float
    limits: Range
    tails: Range
    too_narrow: bool
    constant: bool
    draws: int
    largest_loss: float
    log_scale: bool = False
    skewness: float = 0.0
    points: int = 0

    def interval(self, level: float) -> Range:
        """Return the interval from Student's t, within the limits."""
        from scipy.special import stdtrit

        least, most = self.limits
        center = min(max(self.value, least), most)
        quantile = float(stdtrit(self.degrees, (1 + level) / 2))
        reach = quantile * self.error
        if self.constant:
            # A share of the population this large can go unseen, and could have any value.
            share = _unseen_share(level, self.draws)
            scale = self.largest_loss or math.inf
            low = center - reach - share * (center - least if least > -math.inf else scale)
            high = center + reach + share * (most - center if most < math.inf else scale)
        elif self.log_scale and center > 0:
            factor = math.exp(min(reach / center, 700))
            low = center / factor
            high = center * factor
        elif self.skewness:
            # A log scale whose origin is placed to cancel the skewness of Student's statistic, to first order.
            scale = 1.5 * self.error / self.skewness
            low = center + scale * math.expm1(min(-reach / scale, 700))
            high = center + scale * math.expm1(min(reach / scale, 700))
        else:
            low = center - reach
            high = center + reach
        low = max(low - quantile * self.tails[0], least)
        high = min(high + quantile * self.tails[1], most)
        if not self.points or math.isinf(most - least):
            return low, high
        # After a few errors, a bounded term's interval must reach as far as it would after none.
        margin = _unseen_share(level, self.points) * (most - least)
        return min(low, most - margin), max(high, least + margin)

    def p_value(self) -> float:
        """Test for a true value of 0. With no variability to scale by, use the sign test."""
        from scipy.special import stdtr

        if self.value == 0:
            return 1.0
        error = self.error + self.tails[self.value < 0]
        by_t = 2 * float(stdtr(self.degrees, -abs(self.value) / error)) if error else 0.0
        return max(by_t, 0.5 ** (self.draws - 1)) if self.constant else by_t


class Estimated(ABC):
    """Gives error bars to terms, or to differences of terms."""

    loss: Tensor

    @abstractmethod
    def _estimates(self, over: str) -> dict[str, Estimate]:
        """Return each term's estimate."""

    @property
    @abstractmethod
    def _names(self) -> tuple[str, ...]:
        """The terms to show."""

    def _of_each(self, measure: Callable[[Estimate], Any], over: str) -> dict[str, Any]:
        """Measure each term's estimate, and return the fields of an ``ErrorBars``."""
        check_choice(over, "over", ("both", "members", "points", "pool"))
        estimates = self._estimates(over)
        return {name: measure(found) for name, found in estimates.items()} | {
            "too_narrow": estimates["loss"].too_narrow
        }

    @property
    def stderr(self) -> ErrorBars[Tensor]:
        """Each term's standard error, over both the members' training and the points."""
        return self.standard_errors()

    def standard_errors(self, *, over: str = "both") -> ErrorBars[Tensor]:
        """Return each term's standard error.

        By default it covers the members drawn, the points and, with ``groups``, the choice of pool. ``over`` gives one
        part alone: that of the ``"members"``, the ``"points"`` or the ``"pool"``.

        Raises:
            ValueError: if there are too few members or points, or the input was overwritten.
        """
        return ErrorBars(**self._of_each(lambda found: self.loss.new_tensor(found.error), over))

    def interval(self, level: float = 0.95, *, over: str = "both") -> ErrorBars[Range]:
        """Return each term's ``(low, high)``, within what it can be. ``over`` is as for ``standard_errors``."""
        check_level(level)
        return ErrorBars(**self._of_each(lambda found: found.interval(level), over))

    def as_dict(self, prefix: str = "") -> dict[str, float]:
        """Return the terms as floats for a logger, under the keys ``prefix + name``."""
        values = torch.stack([getattr(self, name).detach() for name in self._names]).tolist()
        return {prefix + name: value for name, value in zip(self._names, values, strict=True)}


def show_interval(interval: Range) -> str:
    return f"{interval[0]:.4g} to {interval[1]:.4g}"


def _unseen_share(level: float, draws: int) -> float:
    """Return the upper limit for the share of something that never occurred: about 3 / draws at 95%."""
    return -math.expm1(math.log1p(-level) / draws)


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, not {level!r}")


def holm(p_values: Iterable[float]) -> list[float]:
    """Adjust p-values by Holm's method, which bounds the chance of any false finding. NaN stays, and is no test.

    >>> holm([0.01, 0.04, 0.03])
    [0.03, 0.06, 0.06]
    """
    adjusted = [float(p) for p in p_values]
    order = sorted((p, place) for place, p in enumerate(adjusted) if not math.isnan(p))
    largest = 0.0
    for rank, (p, place) in enumerate(order):
        largest = max(largest, min(1.0, (len(order) - rank) * p))
        adjusted[place] = largest
    return adjusted
