"""What a researcher asks of a run next, as data frames: see the methods of ``Run`` with the same names."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from .._utils.arguments import check_choice, check_int
from ..decompose.losses.zero_one.ensembles import vote_losses
from ..decompose.losses.zero_one.hard import cast_votes
from ..decompose.names import name_of
from ..decompose.stats.anova import Crossing
from ..decompose.terms import TERMS, Decomposition
from ..plans import FACTORS

if TYPE_CHECKING:
    from pandas import DataFrame

    from .run import Run


def _frame(columns: dict[str, Any]) -> DataFrame:
    import pandas as pd

    return pd.DataFrame(columns)


def default_loss(run: Run, decomposition: Any) -> str:
    """The name of ``decomposition``, or of the task's usual one."""
    if decomposition is not None:
        return name_of(decomposition)
    return "zero_one" if run.task == "classification" else "squared"


def _terms(run: Run, decomposition: Any, **options: Any) -> Decomposition:
    terms: Decomposition = getattr(run, default_loss(run, decomposition))(**options)
    return terms


def source_variances(run: Run, decomposition: Any) -> dict[str, float]:
    if not run._levels:
        raise ValueError(f"sources of variance need the plan Crossed, but this run's is {run.settings['plan']['type']}")
    check_choice(default_loss(run, decomposition), "the decomposition for sources of variance", ("zero_one", "squared"))
    crossing = Crossing(run._levels)
    return {
        " × ".join(FACTORS[factor] for factor in source): float(
            _terms(run, decomposition, groups=replace(crossing, source=source)).variance
        )
        for source in crossing.sources()
    }


def variance_sources(run: Run, decomposition: Any) -> DataFrame:
    variances = source_variances(run, decomposition)
    frame = _frame({"source": list(variances), "variance": list(variances.values())})
    return frame.assign(share=frame["variance"] / frame["variance"].sum())


def ensemble_curve(run: Run, decomposition: Any, sizes: Iterable[int] | None) -> DataFrame:
    name = default_loss(run, decomposition)
    check_choice(name, "the decomposition for an ensemble curve", ("zero_one", "squared"))
    ks = [check_int(k, "an ensemble's size") for k in (range(1, run.members + 1) if sizes is None else sizes)]
    terms = _terms(run, name)
    if name == "squared":
        return _frame({"k": ks, "loss": [float(terms.bias + terms.variance / k + terms.noise) for k in ks]})
    if max(ks, default=0) > run.members:
        raise ValueError(f"a vote can have at most the run's {run.members} members, not {max(ks)}")
    losses = vote_losses(cast_votes(run.outputs)[0], run.target[:, None] if run.expected is None else run.expected)
    return _frame({"k": ks, "loss": [float(losses[k - 1]) for k in ks]})


def by_point(run: Run, decomposition: Any, **options: Any) -> DataFrame:
    per_point = _terms(run, decomposition, **options).per_point
    if run.classes is None:
        labels, typical = run.target.tolist(), run.outputs.mean(0).view_as(run.target).tolist()
    else:
        votes = cast_votes(run.outputs)[0]
        labels, typical = ([run.classes[n] for n in numbers.tolist()] for numbers in (run.target, votes.mode(0).values))
    terms = {name: getattr(per_point, name).double().numpy() for name in TERMS}
    return _frame({"point": torch.arange(len(labels)).numpy(), "label": labels, "prediction": typical, **terms})


def by_class(run: Run, decomposition: Any, **options: Any) -> DataFrame:
    if run.classes is None:
        raise ValueError("terms by class need classes, but this run's task is regression")
    if "weights" in options:
        raise ValueError("by_class weighs a class's points equally; for other weights use by_point")
    classes = by_point(run, decomposition, **options)[list(TERMS)].groupby(run.target.numpy())
    means = classes.mean()
    names = {"class": [run.classes[number] for number in means.index], "points": classes.size().to_numpy()}
    return _frame(names | {name: means[name].to_numpy() for name in TERMS})
