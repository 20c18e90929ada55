"""A run's terms in subgroups of its points, and at each point."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._utils.arguments import check_choice, check_int
from ..data.origin import unpack_columns
from ..decompose.losses.hard_votes import agreement, cast_votes
from ..decompose.prepared import GIVEN_POOL
from ..decompose.spec import Predictions
from ..decompose.stats.jackknife import NoErrorBar, count_units, sum_by_cluster, weighted_deviations
from ..decompose.terms import TERMS, Decomposition, select_points
from ..decompose.training_rows import mean_where
from .analysis import decompose, terms_frame, with_error_bars
from .record import Record

if TYPE_CHECKING:
    from pandas import DataFrame

_RESULTS = ("points", *TERMS, *(f"{name}_stderr" for name in TERMS))
_RESAMPLES = 200
_TIE = 1e-9  # values that differ by less share their rank


def by(run: Record, values: Any, decomposition: str | None = None, **options: Any) -> DataFrame:
    """List the terms and their standard errors in each subgroup of the points.

    ``values`` gives each point's subgroup, or is the name of one of ``columns``.
    """
    import pandas as pd

    if isinstance(values, str):
        values = _column(run.columns, values)
    name = getattr(values, "name", None)
    values = values.detach().cpu().numpy() if isinstance(values, Tensor) else values
    if not isinstance(values, pd.Series | pd.Categorical | pd.Index | np.ndarray):
        values = np.array(values, dtype=object)
    terms = decompose(run._predictions, decomposition, **options)
    shape = tuple(terms.per_point.loss.shape)
    if values.shape not in (shape, shape[:1], (shape[0], 1)):
        hint = "; for a column of the whole table, take its rows run.row_numbers" * (run.row_numbers is not None)
        shapes = " or ".join(map(str, dict.fromkeys([shape[:1], shape])))
        raise ValueError(f"values must give each point's subgroup, in shape {shapes}, not {values.shape}{hint}")
    codes, names = pd.factorize(values.ravel() if values.ndim > 1 else values, sort=True, use_na_sentinel=False)
    subgroups = torch.from_numpy(codes).view(shape[0], -1).expand(shape[0], terms.per_point.loss[0].numel())
    usable = isinstance(name, str) and name not in (*_RESULTS, "caveat", "scope")
    return _subgroup_table(terms, subgroups, list(names), str(name) if usable else "group")


def _column(columns: DataFrame | None, name: str) -> Any:
    if columns is not None and name in columns:
        return columns[name]
    held = "none" if columns is None else f"{', '.join(map(repr, columns)):.500}"
    raise ValueError(
        f"the run has no column {name!r}; it has {held}. A stored run holds only the columns of its table that were "
        f"named in keep= (--keep). Without that, pass a value for each point: table[{name!r}].iloc[run.row_numbers]"
    )


def by_class(run: Record, decomposition: str | None = None, **options: Any) -> DataFrame:
    """List the terms and their standard errors for each class, or for each of several binary labels."""
    predictions = run._predictions
    labels = run.outputs.shape[-1]
    if predictions.output == "binary_logits" and labels > 1:
        terms = decompose(predictions, decomposition, **options)
        if terms.per_point.loss.shape != run.target.shape:  # the loss sums over the labels
            terms = decompose(predictions, decomposition, class_dim=None, **options)
        subgroups = torch.arange(labels, device="cpu").expand(run.target.shape)
        return _subgroup_table(terms, subgroups, range(labels), "class")
    if run.classes is None:
        raise ValueError("terms by class need classes, but this run's task is regression; use by(values) instead")
    subgroups = run.target if run.ignore_index is None else run.target.where(run.target != run.ignore_index, -1)
    return _subgroup_table(decompose(predictions, decomposition, **options), subgroups, run.classes, "class")


def _subgroup_table(terms: Decomposition, subgroups: Tensor, names: Sequence[Any], heading: str) -> DataFrame:
    """Make a row for each subgroup. ``subgroups`` gives each point's place in ``names``, or -1."""
    numbers, order = subgroups.flatten().sort(stable=True)
    present, sizes = numbers.unique_consecutive(return_counts=True)
    rows = []
    for number, index in zip(present.tolist(), order.split(sizes.tolist()), strict=True):
        if number >= 0:
            own = select_points(terms, index)
            row = {"caveat": "none of its points counts"} if own.loss.isnan() else with_error_bars(own)
            points = int((~own.per_point.loss.isnan()).sum())
            rows.append(own.as_dict() | row | {heading: names[number], "points": points})
    table = terms_frame(rows, [heading, *_RESULTS])
    if terms.scope == GIVEN_POOL:
        table["scope"] = GIVEN_POOL
    return table


def by_point(run: Record, decomposition: str | None = None, *, positions: bool = False, **options: Any) -> DataFrame:
    """List each point's label, the members' most frequent vote or mean prediction, and its terms.

    Its ``row`` and raw ``columns`` follow, where the run has them. Dense outputs give each item's mean terms or,
    with ``positions=True``, a row for each pixel or token.
    """
    return _point_table(run, decompose(run._predictions, decomposition, **options), positions, None)


def worst_points(
    run: Record,
    decomposition: str | None = None,
    *,
    by: str = "bias",
    count: int = 20,
    positions: bool = False,
    **options: Any,
) -> DataFrame:
    """List the ``count`` rows of ``by_point`` with the most of the term ``by``.

    Each term has its standard error over the members. ``stays`` is the share of resamples of the members in which
    the point is among the ``count`` worst. Both are NaN where the members are too few for error bars.
    """
    check_choice(by, "by", TERMS)
    count = check_int(count, "count")
    terms = decompose(run._predictions, decomposition, **options)
    values = _per_row(getattr(terms.per_point, by), positions)
    known = ~values.isnan()
    values = values.where(known, -torch.inf)
    top = values.argsort(descending=True, stable=True)[: min(count, int(known.sum()))]
    errors = torch.full((len(TERMS), len(top)), torch.nan, dtype=torch.float64, device="cpu")
    chances = errors[0].clone()
    with suppress(NoErrorBar):
        deviations = _member_deviations(terms, positions)
        measured = deviations.square().sum(1).sqrt().double()
        # Members that all agree at a point show no spread, but the next one may differ.
        varies = measured > 1e-6 * measured.amax(1, keepdim=True)
        least = measured.where(varies, torch.inf).amin(1, keepdim=True).nan_to_num(posinf=0.0)
        errors = measured.maximum(least)[:, top]
        unseen = (least * ~varies)[TERMS.index(by)]
        chances = _chances_of_staying(values, deviations[TERMS.index(by)], unseen, top)
    more = {f"{name}_stderr": error for name, error in zip(TERMS, errors, strict=True)}
    return _point_table(run, terms, positions, top, **more, stays=chances)


def _per_row(values: Tensor, positions: bool) -> Tensor:
    """Give a value for each row of the table: for each position, or each item's mean over its positions."""
    return values.double().flatten() if positions else values.double().reshape(len(values), -1).nanmean(1)


def _member_deviations(terms: Decomposition, positions: bool) -> Tensor:
    """Return the jackknife's deviations ``(terms, units, rows)``, whose squares sum to each value's variance."""
    prepared = terms._jackknife.prepared
    assert prepared is not None
    count_units(prepared.groups)
    counted = ~terms.per_point.loss.isnan()
    counted = counted.view(counted.numel() if positions else len(counted), -1)
    weights = (counted / counted.sum(1, keepdim=True).clamp(min=1)).flatten()
    rows = torch.arange(len(counted), device="cpu").repeat_interleave(counted.shape[1])
    return sum_by_cluster(
        lambda at: weighted_deviations(prepared, weights, at)[: len(TERMS)].float(), prepared.slices(more=8), rows
    )


def _chances_of_staying(values: Tensor, deviations: Tensor, unseen: Tensor, top: Tensor) -> Tensor:
    """Return how often each of ``top`` is among that many largest values in a multiplier bootstrap of the members.

    ``unseen`` is a further standard error, of each value by itself.
    """
    generator = torch.Generator().manual_seed(0)
    hits = torch.zeros_like(values)
    for _ in range(_RESAMPLES):
        noise = torch.randn(len(deviations), generator=generator, dtype=deviations.dtype, device="cpu")
        own_noise = torch.empty_like(unseen).normal_(generator=generator)
        drawn = values + (noise @ deviations).nan_to_num() + unseen * own_noise
        least = drawn.topk(len(top)).values[-1:]
        above = drawn > least + _TIE
        tied = (drawn - least).abs() <= _TIE
        hits += above + tied * (len(top) - above.sum()) / tied.sum()
    return hits[top] / _RESAMPLES


def _point_table(run: Record, terms: Decomposition, positions: bool, at: Tensor | None, **more: Tensor) -> DataFrame:
    """Describe the points or positions ``at``, or all of them, with ``more`` columns after their terms."""
    from .terms_frame import TermsFrame

    shape = terms.per_point.loss.shape
    if positions and len(shape) == 1:
        raise ValueError("positions=True needs terms at each pixel or token, but this loss has one for each point")
    values = {name: _per_row(getattr(terms.per_point, name), positions) for name in TERMS}
    at = torch.arange(len(values["loss"]), device="cpu") if at is None else at
    point, *place = torch.unravel_index(at, shape if positions else shape[:1])
    table: dict[str, Any] = {"point": point.numpy()}
    if positions:
        places = torch.stack(place, 1).tolist()
        table["position"] = [own[0] if len(own) == 1 else tuple(own) for own in places]
    if positions or run.outputs.ndim == 3:  # a row cannot show an image's worth of labels
        table["label"] = named(run, run.target[point, *place])
        table["prediction"] = named(run, _typical_prediction(run._predictions)[point, *place])
    table |= {name: own[at].numpy() for name, own in values.items()}
    table |= {name: own.numpy() for name, own in more.items()}
    if run.row_numbers is not None:
        table["row"] = run.row_numbers[point].numpy()
    if terms.scope == GIVEN_POOL:
        table["scope"] = GIVEN_POOL
    return TermsFrame(with_columns(TermsFrame(table), run._columns, point.numpy()))


def with_columns(table: DataFrame, packed: Tensor | None, rows: Any = slice(None)) -> DataFrame:
    """Add ``rows`` of a user's raw columns. One whose name is taken gets the prefix ``data_``."""
    if packed is None:
        return table
    columns = unpack_columns(packed).iloc[rows].reset_index(drop=True)
    names: list[str] = []
    for name in columns:
        while name in table or name in names:
            name = f"data_{name}"
        names.append(name)
    return table.join(columns.set_axis(names, axis=1))


def named(run: Record, labels: Tensor) -> list[Any]:
    """Turn class numbers into the user's labels. None stands for no label."""
    if run.classes is None or labels.ndim > 1:
        return labels.tolist()
    names = dict(enumerate(run.classes))
    return [names.get(number) for number in labels.tolist()]


def _typical_prediction(run: Predictions) -> Tensor:
    """Return the most frequent vote, or the mean prediction, of the members that count at each point."""
    members, points = run.outputs.shape[:2]
    visible = torch.ones(members, points, dtype=torch.bool, device="cpu") if run.mask is None else run.mask
    if run.classes is None or (run.output == "binary_logits" and run.target.ndim > 1):
        return mean_where(run.means(), visible).to(run.outputs.dtype).view(run.target.shape)
    scores = run.scores().flatten(1, -2)
    visible = visible.repeat_interleave(scores.shape[1] // points, 1)
    votes = cast_votes(scores)[0]
    counts = agreement(votes, scores.shape[-1], visible.long()) * visible
    leading = votes.where(counts == counts.amax(0), scores.shape[-1]).amin(0)
    return leading.where(visible.any(0), -1).view(run.target.shape)
