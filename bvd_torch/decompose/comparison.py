"""Whether two decompositions on the same points differ."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from . import inputs
from .stats.errors import MemberErrors, Sample, estimate_terms
from .stats.intervals import TOO_NARROW, Estimate, Estimated, PValues, show_interval
from .stats.jackknife import NAMES, NoErrorBar, member_sums, weighted_deviations
from .terms import Decomposition, html_table

_UNPAIRED = "only the points are paired, as the members differ in number or in grouping"
_NO_PREDICTIONS = "the error bars can be up to 1.4 times too wide, as a result no longer has its predictions"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Estimated):
    """A comparison holds each term of ``b`` minus that of ``a``, as 0-dim tensors, and no predictions or gradients."""

    loss: Tensor
    bias: Tensor
    variance: Tensor
    noise: Tensor
    covariance: Tensor
    _a: Decomposition
    _b: Decomposition
    _members: list[MemberErrors]  # one if they are paired, two if they are not, and none if they have no error bars
    _caveat: str | None  # about the members, or why they have no error bars

    @property
    def paired_members(self) -> bool:
        """Whether member i of one result is paired with member i of the other. Points always are."""
        return len(self._members) == 1

    @property
    def p_value(self) -> PValues:
        """Each term's two-sided p-value for no difference, with no adjustment for several tests."""
        return self.p_values()

    def p_values(self, *, over: str = "both") -> PValues:
        """Return each term's two-sided p-value. ``over`` is as for ``standard_errors``."""
        return PValues(**self._of_each(Estimate.p_value, over))

    @property
    def caveats(self) -> list[str]:
        """What a reader of the error bars should know, or why there are none."""
        try:
            return list(filter(None, [self._caveat, TOO_NARROW * self.stderr.too_narrow]))
        except NoErrorBar as refusal:
            return [str(refusal)]

    @property
    def _names(self) -> tuple[str, ...]:
        return max(self._a._names, self._b._names, key=len)

    def _estimates(self, over: str) -> dict[str, Estimate]:
        if over != "points" and not self._members:
            raise NoErrorBar(self._caveat)
        a, b = self._a, self._b
        members = [] if over == "points" else self._members
        return estimate_terms(a._kind, b._sample() - a._sample(), members, over, a._varying(over) | b._varying(over))

    def _table(self) -> tuple[str, list[list[str]], list[str]]:
        """Return the title, the rows with their header, and the notes."""
        a, b = self._a.as_dict(), self._b.as_dict()
        rows = [["", "a", "b", "b − a"]]
        for name, difference in self.as_dict().items():
            if name != "noise" or self._a.noise_known or self._b.noise_known:
                rows.append([name, f"{a.get(name, 0):.4g}", f"{b.get(name, 0):.4g}", f"{difference:+.4g}"])
        with suppress(NoErrorBar):  # the caveats give the reason
            estimates = self._estimates("both")
            rows[0] += ["stderr", "95% interval", "p"]
            for row in rows[1:]:
                found = estimates[row[0]]
                row += [f"{found.error:.2g}", show_interval(found.interval(0.95)), f"{found.p_value():.2g}"]
        notes = self._a._remarks()
        if self._a.scope != self._b.scope:
            notes = [note for note in notes if note != self._a.scope]
            notes += [f"{side} is {terms.scope}" for side, terms in (("a", self._a), ("b", self._b)) if terms.scope]
        return f"{self._a.title} loss", rows, notes + self.caveats

    def __repr__(self) -> str:
        title, rows, notes = self._table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        return "\n".join([title, *lines, *(f"Note: {note}." for note in notes)])

    def _repr_html_(self) -> str:
        return html_table(*self._table())


def compare(a: Decomposition, b: Decomposition) -> Comparison:
    """Subtract each term of ``a`` from that of ``b``, with a standard error, an interval and a p-value.

    The points are paired. So are the members, if both have as many in the same groups: member i of one with
    member i of the other. What they share, such as a training set, then cancels. Pairing members that share
    nothing does no harm.

    Raises:
        ValueError: if the results are of different losses, estimators or points.

    >>> from bvd_torch import squared
    >>> h, y = torch.tensor([[0.0, 1.0], [1.0, 3.0], [2.0, 2.0]]), torch.zeros(2)
    >>> round(float(compare(squared(h, y), squared(2 * h, y)).variance), 3)
    3.0
    """
    for name, terms in (("a", a), ("b", b)):
        if not isinstance(terms, Decomposition):
            raise ValueError(f"{name} must be a Decomposition, such as run.squared(), not a {type(terms).__name__}")
    if a._kind.description != b._kind.description:
        raise ValueError(
            f"a and b must be of the same loss and estimator, but a is {a._kind.description} and b is "
            f"{b._kind.description}"
        )
    in_a, in_b = a._sample(), b._sample()
    _check_same_points(a, b, in_a, in_b)
    try:
        members, caveat = _compare_members(a, b, in_a, in_b)
    except NoErrorBar as refusal:
        members, caveat = [], str(refusal)
    differences = dict(zip(NAMES, (in_b.values - in_a.values).to(a.loss), strict=True))
    return Comparison(**differences, _a=a.detach(), _b=b.detach(), _members=members, _caveat=caveat)


def _check_same_points(a: Decomposition, b: Decomposition, in_a: Sample, in_b: Sample) -> None:
    def refuse(how: str) -> ValueError:
        return ValueError(f"a and b must be terms at the same points, but {how}")

    if len(in_a.weights) != len(in_b.weights):
        raise refuse(f"a has {len(in_a.weights)} points and b has {len(in_b.weights)}")
    # Different masks leave out different points, by chance.
    shared = torch.ones_like(in_a.weights, dtype=torch.bool)
    for too_few in (a._points.too_few, b._points.too_few):
        shared = shared if too_few is None else shared & ~too_few.cpu()
    ours, theirs = (sample.weights * shared / sample.weights[shared].sum() for sample in (in_a, in_b))
    if not (in_a.weights + in_b.weights)[shared].any():
        raise refuse("their masks leave no point in common")
    if at := inputs.first_where(~torch.isclose(ours, theirs, rtol=1e-5, atol=0, equal_nan=True)):
        raise refuse(f"they weigh or ignore points differently, such as point {at[0]}")
    targets = [target.cpu() for terms in (a, b) if (target := terms._points.detach().target) is not None]
    if len(targets) == 2:
        margin = 1e-6 * targets[0].abs().where(ours > 0, 0).max() if targets[0].is_floating_point() else 0
        if at := inputs.first_where(((targets[0].double() - targets[1].double()).abs() > margin) & (ours > 0)):
            raise refuse(f"their targets differ at point {at[0]}")
    clusters = [
        torch.arange(len(shared), device="cpu") if sample.clusters is None else sample.clusters
        for sample in (in_a, in_b)
    ]
    if not torch.equal(*clusters):
        raise refuse("their clusters differ")


def _compare_members(
    a: Decomposition, b: Decomposition, in_a: Sample, in_b: Sample
) -> tuple[list[MemberErrors], str | None]:
    """Return the members' part of the errors of ``b`` minus ``a``, and any caveat."""
    sums_a, sums_b = a._sums(in_a), b._sums(in_b)
    of_a, of_b = MemberErrors.of(sums_a, in_a, a._kind), MemberErrors.of(sums_b, in_b, b._kind)
    if sums_a.design != sums_b.design or sums_a.first.shape != sums_b.first.shape:
        return [-of_a, of_b], _UNPAIRED

    inputs_a = a._jackknife.intact_inputs(in_a.terms, in_a.weights)
    inputs_b = b._jackknife.intact_inputs(in_b.terms, in_b.weights)
    if inputs_a is None or inputs_b is None:
        # The interaction of a difference needs both predictions. This is the least that it can be.
        return [of_b.minus(of_a, (of_b.interaction.sqrt() - of_a.interaction.sqrt()).square())], _NO_PREDICTIONS

    def differences(at: slice) -> Tensor:
        subtracted = weighted_deviations(inputs_a, in_a.weights, at)
        return weighted_deviations(inputs_b, in_b.weights, at).to(subtracted) - subtracted

    both = in_b - in_a
    larger = max(inputs_a, inputs_b, key=lambda prepared: prepared.cost)
    sums = member_sums(larger, both.weights, both.clusters, differences)
    return [of_b.minus(of_a, sums.interaction(both.shares))], None
