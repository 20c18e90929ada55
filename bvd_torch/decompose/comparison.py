"""Whether two decompositions on the same points differ."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from . import display, inputs
from .prepared import signature
from .stats.errors import OVER_POINTS, Errors, MemberVariance, Sample, check_over
from .stats.intervals import TOO_NARROW, Estimate, Estimated, PValues
from .stats.jackknife import NAMES, NoErrorBar, member_sums, weighted_deviations
from .terms import Decomposition

_UNPAIRED = "only the points are paired, as the members differ in number or in grouping"
_NO_PREDICTIONS = "the error bars can be up to 1.4 times too wide, as a result no longer has its predictions"


@dataclass(frozen=True)
class _Members:
    """The members' part of the error bars: one if they are paired, else one for each result."""

    errors: list[MemberVariance]
    caveat: str | None = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Estimated):
    """Each term of ``b`` minus that of ``a``, as 0-dim tensors. It keeps no predictions and no gradients."""

    loss: Tensor
    bias: Tensor
    variance: Tensor
    noise: Tensor
    covariance: Tensor
    _a: Decomposition
    _b: Decomposition
    _members: _Members | str

    @property
    def paired_members(self) -> bool:
        """Whether member i of one result is paired with member i of the other. Points always are."""
        return isinstance(self._members, _Members) and len(self._members.errors) == 1

    @property
    def p_value(self) -> PValues:
        """Each term's two-sided p-value for no difference, with no adjustment for several tests."""
        return self.p_values()

    def p_values(self, *, over: str = "both") -> PValues:
        estimates, narrow = self._estimates(over)
        return PValues(**{name: found.p_value() for name, found in estimates.items()}, too_narrow=narrow)

    @property
    def caveats(self) -> list[str]:
        """What a reader of the error bars should know, or why there are none."""
        try:
            narrow = self.stderr.too_narrow
        except NoErrorBar as refusal:
            return [str(refusal)]
        assert isinstance(self._members, _Members)
        return list(filter(None, [self._members.caveat, TOO_NARROW if narrow else None]))

    @property
    def _names(self) -> tuple[str, ...]:
        return max(self._a._names, self._b._names, key=len)

    def _estimates(self, over: str) -> tuple[dict[str, Estimate], bool]:
        check_over(over)
        members = []
        if over != "points":
            if isinstance(self._members, str):
                raise NoErrorBar(self._members)
            members = self._members.errors
        a = self._a._sample()
        b = self._b._sample()
        clusters = int((a.shares + b.shares).count_nonzero())
        sources = Errors(b.influence - a.influence if over in OVER_POINTS else None, clusters, members, over)
        errors, degrees = sources.combined()
        sizes = torch.maximum(a.terms.abs().amax(1), b.terms.abs().amax(1)).tolist()
        estimates = {}
        for at, name in enumerate(NAMES):
            value = float(b.values[at] - a.values[at])
            least, most = self._a._kind.limits_of(name)
            varies = self._a._varies(name, over) or self._b._varies(name, over)
            estimates[name] = Estimate(
                value=value,
                error=errors[at],
                degrees=degrees[at],
                limits=(least - most, most - least),
                log_scale=False,
                tails=sources.tails(name, value),
                constant=varies and errors[at] <= max(a.rounding, b.rounding) * sizes[at],
                draws=sources.draws,
                largest_loss=sizes[0],
            )
        return estimates, sources.too_narrow

    def _table(self) -> tuple[str, display.Rows, list[str]]:
        a = self._a.as_dict()
        b = self._b.as_dict()
        rows = {"": ["", "a", "b", "b − a"]}
        for name, difference in self.as_dict().items():
            if name != "noise" or self._a.noise_known or self._b.noise_known:
                rows[name] = [name, f"{a.get(name, 0):.4g}", f"{b.get(name, 0):.4g}", f"{difference:+.4g}"]
        try:
            estimates = self._estimates("both")[0]
        except NoErrorBar:
            estimates = {}
        for name, row in rows.items() if estimates else ():
            if found := estimates.get(name):
                row += [f"{found.error:.2g}", display.show_interval(found.interval(0.95)), f"{found.p_value():.2g}"]
            else:
                row += ["stderr", "95% interval", "p"]
        notes = self._a._remarks()
        if self._a.scope != self._b.scope:
            notes = [note for note in notes if note != self._a.scope]
            notes += [f"{side} is {terms.scope}" for side, terms in (("a", self._a), ("b", self._b)) if terms.scope]
        return f"{self._a.title} loss", list(rows.values()), notes + self.caveats

    def __repr__(self) -> str:
        return display.text_table(*self._table())

    def _repr_html_(self) -> str:
        return display.html_table(*self._table())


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
    samples = a._sample(), b._sample()
    _check_same_points(a, b, *samples)
    members: _Members | str
    try:
        members = _compare_members(a, b, *samples)
    except NoErrorBar as refusal:
        members = str(refusal)
    differences = dict(zip(NAMES, (samples[1].values - samples[0].values).to(a.loss), strict=True))
    return Comparison(**differences, _a=a.detach(), _b=b.detach(), _members=members)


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
    if not shared.any():
        raise refuse("their masks leave no point in common")
    if at := inputs.first_where(~torch.isclose(ours, theirs, rtol=1e-5, atol=0, equal_nan=True)):
        raise refuse(f"they weigh or ignore points differently, such as point {at[0]}")
    if a._points.target is not None and b._points.target is not None:
        targets = [signature(target).cpu() for target in (a._points.target, b._points.target)]
        margin = 1e-6 * targets[0][ours > 0].abs().max() if targets[0].is_floating_point() else 0
        if at := inputs.first_where(((targets[0].double() - targets[1].double()).abs() > margin) & (ours > 0)):
            raise refuse(f"their targets differ at point {at[0]}")
    clusters = [
        torch.arange(len(shared), device="cpu") if sample.clusters is None else sample.clusters
        for sample in (in_a, in_b)
    ]
    if not torch.equal(*clusters):
        raise refuse("their clusters differ")


def _compare_members(a: Decomposition, b: Decomposition, in_a: Sample, in_b: Sample) -> _Members:
    sums_a, scores_a = a._members(in_a)
    sums_b, scores_b = b._members(in_b)
    error_a = MemberVariance.of(sums_a, in_a.shares, -scores_a)
    error_b = MemberVariance.of(sums_b, in_b.shares, scores_b)
    if sums_a.design != sums_b.design or sums_a.first.shape != sums_b.first.shape:
        return _Members([error_a, error_b], _UNPAIRED)

    scores = scores_b - scores_a
    inputs_a = a._jackknife.intact_inputs(in_a.terms, in_a.weights)
    inputs_b = b._jackknife.intact_inputs(in_b.terms, in_b.weights)
    if inputs_a is None or inputs_b is None:
        # The interaction of a difference needs both predictions. This is the least that it can be.
        interaction = (error_b.interaction.sqrt() - error_a.interaction.sqrt()).square()
        variance = (sums_b.first - sums_a.first).square().sum(1)
        return _Members([replace(error_b, variance=variance, interaction=interaction, scores=scores)], _NO_PREDICTIONS)

    def differences(at: slice) -> Tensor:
        of_a = weighted_deviations(inputs_a, in_a.weights, at)
        return weighted_deviations(inputs_b, in_b.weights, at).to(of_a) - of_a

    larger = max(inputs_a, inputs_b, key=lambda prepared: prepared.cost)
    sums = member_sums(larger, (in_a.weights + in_b.weights) / 2, in_a.clusters, differences)
    return _Members([MemberVariance.of(sums, (in_a.shares + in_b.shares) / 2, scores)])
