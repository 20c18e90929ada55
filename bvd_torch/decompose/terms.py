"""What every decomposition returns, and how a notebook shows it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from html import escape
from typing import Any

import torch
from torch import Tensor

from .prepared import FRESH, Kind, Points, Prepared, Terms
from .stats.errors import OVER_POINTS, MemberErrors, Sample, estimate_terms
from .stats.intervals import TOO_NARROW, Estimate, Estimated, show_interval
from .stats.jackknife import NAMES, Jackknife, MemberSums, NoErrorBar

TERMS = NAMES[:4]
_NO_POINTS = "weights must not all be 0, and some point must be neither ignored nor left with too few members by mask"


@dataclass(frozen=True, eq=False, kw_only=True)
class PointTerms:
    """The terms at each point, each ``(points,)`` or, for dense outputs, ``(items, ...)``.

    They are NaN at a point that is ignored or left out. The last three are Domingos's alone.
    """

    loss: Tensor
    bias: Tensor
    variance: Tensor
    noise: Tensor
    covariance: Tensor
    raw_variance: Tensor | None = None
    variance_on_unbiased: Tensor | None = None
    variance_on_biased: Tensor | None = None

    def _tensors(self) -> Terms:
        values = {field.name: getattr(self, field.name) for field in fields(PointTerms)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Decomposition(PointTerms, Estimated):
    """An expected loss is split into 0-dim tensors: ``loss == bias + variance + noise + covariance``.

    ``bias`` is in the loss's own units (bias², never its root), and its unbiased estimate can be negative.
    ``covariance`` is 0 unless each member has its own target.
    """

    per_point: PointTerms
    _kind: Kind
    _paired: bool
    _points: Points
    _jackknife: Jackknife

    @property
    def title(self) -> str:
        """The name of the loss, such as ``"cross-entropy"``."""
        return self._kind.title

    @property
    def estimator(self) -> str:
        """The kind of estimate: ``"unbiased"``, ``"jackknife"`` or ``"plug-in"``."""
        return self._kind.estimator

    @property
    def scope(self) -> str | None:
        """The terms' scope: ``"over fresh training sets"``, ``"given this pool"``, or None without a known plan."""
        return self._kind.scope

    @property
    def noise_known(self) -> bool:
        """If false, the target or the definition cannot tell noise apart: ``noise`` is 0 and ``bias`` includes it."""
        return self._noise_known(self.noise)

    def _noise_known(self, noise: Tensor | float) -> bool:
        return bool(noise > 0) if self._kind.noise == "if positive" else self._kind.noise is not None

    @property
    def left_out(self) -> int:
        """The number of points at which ``mask`` leaves too few members to estimate a variance."""
        return 0 if self._points.too_few is None else int(self._points.too_few.sum())

    def narrowed_by(self) -> str:
        """Say what would narrow the error bars of the bias and the variance most.

        The answer is ``"more members"``, ``"more points"`` or, with ``groups``, ``"a larger pool"``.
        """
        remedies = {"members": "more members", "points": "more points"}
        if self._sums(self._sample()).cuts:
            remedies["pool"] = "a larger pool"
        errors = {over: self.standard_errors(over=over) for over in remedies}
        return remedies[max(errors, key=lambda over: float(errors[over].bias.hypot(errors[over].variance)))]

    def _sample(self) -> Sample:
        terms = torch.stack([getattr(self.per_point, name).detach().flatten() for name in NAMES])
        return Sample.of(terms, self._points)

    def _sums(self, sample: Sample) -> MemberSums:
        return self._jackknife.sums(sample.terms, sample.weights, sample.clusters)

    def _estimates(self, over: str) -> dict[str, Estimate]:
        sample = self._sample()
        members = [] if over == "points" else [MemberErrors.of(self._sums(sample), sample, self._kind)]
        return estimate_terms(self._kind, sample, members, over, self._varying(over))

    def _varying(self, over: str) -> set[str]:
        """Name the terms that are estimated, and neither hold by definition nor were stated by the caller."""
        noise_varies = self.noise_known and self._kind.noise != "given" and (self._paired or over in OVER_POINTS)
        return {name for name in self._names if name != "noise" or noise_varies}

    @property
    def _names(self) -> tuple[str, ...]:
        return NAMES if self._paired else TERMS

    def detach(self) -> Decomposition:
        """Return a copy outside the autograd graph that keeps no input alive.

        It has error bars over members only if they were asked for before.
        """

        def copies(terms: PointTerms) -> dict[str, Any]:
            return {name: values.detach().clone() for name, values in terms._tensors().items()}

        return replace(
            self,
            **copies(self),
            per_point=PointTerms(**copies(self.per_point)),
            _points=self._points.detach(),
            _jackknife=self._jackknife.detach(),
        )

    def _remarks(self, noise: float | None = None) -> list[str]:
        remarks = [] if self._kind.estimator == "unbiased" else [f"{self._kind.estimator} estimate"]
        if self.scope not in (None, FRESH):
            remarks.insert(0, self.scope)
        if not self._noise_known(self.noise if noise is None else noise):
            remarks.append("the bias includes the noise")
        if left_out := self.left_out:
            remarks.append(f"{left_out} point{'s' * (left_out > 1)} with too few members left out")
        return remarks

    def __repr__(self) -> str:
        """Show the terms in one line, with one read from the device, so that a training loop can print it."""
        terms = self.as_dict()
        remarks = "; ".join(self._remarks(terms["noise"]))
        loss = terms.pop("loss")
        parts = " + ".join(f"{name} {value:.4g}" for name, value in terms.items())
        return f"{self._kind.title} loss {loss:.4g} = {parts}{f' ({remarks})' if remarks else ''}"

    def _repr_html_(self) -> str:
        rows = [["", "estimate"], *([name, f"{value:.4g}"] for name, value in self.as_dict().items())]
        notes = self._remarks()
        try:
            errors = self.stderr
            intervals = self.interval()
        except NoErrorBar as refusal:
            notes.append(str(refusal))
        else:
            rows[0] += ["standard error", "95% interval"]
            for row in rows[1:]:
                row += [f"{getattr(errors, row[0]):.2g}", show_interval(getattr(intervals, row[0]))]
            notes += [TOO_NARROW] * errors.too_narrow
        return html_table(f"{self._kind.title} loss", rows, notes)


def select_points(terms: Decomposition, index: Tensor) -> Decomposition:
    """Return the result at some of its flattened points, for one that still has its inputs."""
    assert terms._jackknife.prepared is not None
    per_point = {name: values.flatten()[index] for name, values in terms.per_point._tensors().items()}
    if not terms._paired:
        del per_point["covariance"]
    points = Points((len(index),), **{name: values[index] for name, values in terms._points.columns().items()})
    return average(terms._kind, per_point, points, terms._jackknife.prepared.select(index), validate=False)


def average(
    kind: Kind, terms: Terms, points: Points, source: Prepared | MemberSums | str, validate: bool
) -> Decomposition:
    """Average the terms, each ``(points,)``. ``source`` gives error bars over members, or says why there are none."""
    if points.weights is not None:
        points = replace(points, weights=points.weights / points.weights.max())  # a copy whose sum cannot overflow
    if points.weights is None and points.counted is None:
        means = {name: values.mean() for name, values in terms.items()}
    else:
        weights = points.net_weights(terms["loss"].device)
        weighted = weights > 0
        if validate and not weighted.any():
            raise ValueError(_NO_POINTS if points.counted is not None else "weights must not all be 0")
        shares = weights.to(terms["loss"].dtype)
        shares = shares / shares.sum()
        means = {name: (values.where(weighted, 0) * shares).sum() for name, values in terms.items()}
    per_point = terms
    if "covariance" not in terms:
        per_point = terms | {"covariance": torch.zeros_like(terms["loss"])}
        means["covariance"] = torch.zeros_like(means["loss"])
    if points.counted is not None:
        per_point = {name: values.where(points.counted, torch.nan) for name, values in per_point.items()}
    if len(points.shape) > 1:
        per_point = {name: values.reshape(points.shape) for name, values in per_point.items()}
    return Decomposition(
        **means,
        per_point=PointTerms(**per_point),
        _kind=kind,
        _paired="covariance" in terms,
        _points=points,
        _jackknife=Jackknife(source),
    )


def html_table(title: str, rows: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    """Lay out a table for a notebook. The first of ``rows`` is the header."""

    def line(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    caption = f"<caption>{escape(title)}</caption>" if title else ""
    body = "".join(line(row, "td") for row in rows[1:])
    table = f"<table>{caption}<thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
    remarks = "".join(f"<li>{escape(note)}</li>" for note in notes)
    # These classes keep a notebook from reading text between dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{table}{f"<ul>{remarks}</ul>" if remarks else ""}</div>'
