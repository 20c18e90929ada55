"""What a researcher asks of a run next, as data frames: see the methods of ``Run`` with the same names."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from .._utils.arguments import check_choice, check_int
from ..decompose.losses.zero_one.ensembles import vote_losses
from ..decompose.losses.zero_one.hard import cast_votes
from ..decompose.predictions import Predictions
from ..decompose.spec import LossSpec, all_losses, get_loss
from ..decompose.stats.anova import Crossing
from ..decompose.terms import TERMS, Decomposition
from ..plans import FACTORS

if TYPE_CHECKING:
    from pandas import DataFrame


def _frame(columns: dict[str, Any]) -> DataFrame:
    import pandas as pd

    return pd.DataFrame(columns)


def applicable_losses(run: Predictions) -> tuple[str, ...]:
    """The names of the losses that apply to the run. The first is its default."""
    return tuple(spec.name for spec in all_losses() if spec.why_not(run) is None)


def loss_of(run: Predictions, decomposition: Any) -> LossSpec:
    return get_loss(applicable_losses(run)[0] if decomposition is None else decomposition)


def decompose(run: Predictions, decomposition: Any, **options: Any) -> Decomposition:
    """The tensor function of the run's outputs. ``options`` replace what the run would pass."""
    spec = loss_of(run, decomposition)
    if reason := spec.why_not(run):
        raise ValueError(reason)
    predictions, known = spec.from_run(run, options)
    return spec.function(predictions, **{"groups": run.groups} | known | options)


def source_variances(run: Predictions, decomposition: Any) -> dict[str, float]:
    crossing = run.groups
    if not isinstance(crossing, Crossing):
        raise ValueError(f"sources of variance need the plan Crossed, but this run's is {run.plan}")
    quadratic = [spec.name for spec in all_losses() if spec.quadratic]
    check_choice(loss_of(run, decomposition).name, "the decomposition for sources of variance", quadratic)
    return {
        " × ".join(FACTORS[factor] for factor in source): float(
            decompose(run, decomposition, groups=replace(crossing, source=source)).variance
        )
        for source in crossing.sources()
    }


def variance_sources(run: Predictions, decomposition: Any) -> DataFrame:
    variances = source_variances(run, decomposition)
    frame = _frame({"source": list(variances), "variance": list(variances.values())})
    return frame.assign(share=frame["variance"] / frame["variance"].sum())


def ensemble_curve(run: Predictions, decomposition: Any, sizes: Iterable[int] | None) -> DataFrame:
    name = loss_of(run, decomposition).name
    check_choice(name, "the decomposition for an ensemble curve", ("zero_one", "squared"))
    ks = [check_int(k, "an ensemble's size") for k in (range(1, len(run.outputs) + 1) if sizes is None else sizes)]
    terms = decompose(run, name)
    if name == "squared":
        return _frame({"k": ks, "loss": [float(terms.bias + terms.variance / k + terms.noise) for k in ks]})
    if max(ks, default=0) > len(run.outputs):
        raise ValueError(f"a vote can have at most the run's {len(run.outputs)} members, not {max(ks)}")
    losses = vote_losses(cast_votes(run.outputs)[0], run.target[:, None] if run.expected is None else run.expected)
    return _frame({"k": ks, "loss": [float(losses[k - 1]) for k in ks]})


def by_point(run: Predictions, decomposition: Any, **options: Any) -> DataFrame:
    per_point = decompose(run, decomposition, **options).per_point
    if run.classes is None:
        labels, typical = run.target.tolist(), run.outputs.mean(0).view_as(run.target).tolist()
    else:
        votes = cast_votes(run.outputs)[0]
        labels, typical = ([run.classes[n] for n in numbers.tolist()] for numbers in (run.target, votes.mode(0).values))
    terms = {name: getattr(per_point, name).double().numpy() for name in TERMS}
    return _frame({"point": torch.arange(len(labels)).numpy(), "label": labels, "prediction": typical, **terms})


def by_class(run: Predictions, decomposition: Any, **options: Any) -> DataFrame:
    if run.classes is None:
        raise ValueError("terms by class need classes, but this run's task is regression")
    if "weights" in options:
        raise ValueError("by_class weighs a class's points equally; for other weights use by_point")
    classes = by_point(run, decomposition, **options)[list(TERMS)].groupby(run.target.numpy())
    means = classes.mean()
    names = {"class": [run.classes[number] for number in means.index], "points": classes.size().to_numpy()}
    return _frame(names | {name: means[name].to_numpy() for name in TERMS})
