"""The loss of an ensemble as a function of its size."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._utils.arguments import check_choice, check_int
from ..decompose import ensembles
from ..decompose.spec import Predictions, all_losses
from ..decompose.stats.groups import Crossing
from ..decompose.terms import Decomposition
from ..plans import FACTORS
from .analysis import decompose, loss_of

if TYPE_CHECKING:
    from pandas import DataFrame

_SEED = FACTORS.index("seed")


def ensemble_curve(run: Predictions, decomposition: Any, sizes: Iterable[int] | None) -> DataFrame:
    import pandas as pd

    spec = loss_of(run, decomposition)
    choices = [other.name for other in all_losses() if other.running_losses or other.name == "squared"]
    check_choice(spec.name, "the decomposition for an ensemble curve", choices)
    ks = None if sizes is None else [check_int(k, "an ensemble's size") for k in sizes]
    terms = decompose(run, spec.name)
    if spec.running_losses is None:
        ks = list(range(1, len(run.outputs) + 1)) if ks is None else ks
        gains = _closed_form(run, terms, ks)
    else:
        # A vote among crossed members may take any of them. An average must agree with the terms.
        candidates = _candidates(run, independent=not spec.quadratic)
        ks = _available_sizes(run, candidates, ks)
        prepared = terms._jackknife.prepared
        assert prepared is not None
        counted = terms.per_point.loss.flatten().isnan().logical_not().nonzero()[:, 0]
        gains = {
            prefix: ensembles.gains(spec.running_losses, prepared, counted, rows, max(ks, default=1))[
                [k - 1 for k in ks]
            ]
            for prefix, rows in candidates.items()
        }
    columns: dict[str, Any] = {"k": ks}
    for prefix, gain in gains.items():
        columns[f"{prefix}loss"] = (terms.loss.double() - gain).numpy()
        if spec.name != "zero_one":  # a vote's gain depends on the labels, so it is no diversity
            columns[f"{prefix}diversity"] = gain.numpy()
    return pd.DataFrame(columns)


def _deep_ensembles(run: Predictions) -> Tensor | None:
    """Rows of members that differ only in their seed."""
    if isinstance(run.groups, Crossing) and run.groups.levels[_SEED] > 1:
        return ensembles.differing_only_in(run.groups, _SEED)
    return None


def _closed_form(run: Predictions, terms: Decomposition, ks: list[int]) -> dict[str, Tensor]:
    """An average of k members removes the share 1 − 1 / k of the variance among them."""
    removed = 1 - 1 / torch.tensor(ks, dtype=torch.float64)
    gains = {"": terms.variance.double() * removed}
    if (deep := _deep_ensembles(run)) is not None:
        cells = deep.flatten().argsort() // deep.shape[1]
        counted = ~terms.per_point.loss.isnan()
        gains["deep_"] = decompose(run, "squared", groups=cells, weights=counted).variance.double() * removed
    return gains


def _candidates(run: Predictions, independent: bool) -> dict[str, Tensor]:
    if isinstance(run.groups, Crossing) and independent:
        candidates = {"": ensembles.sharing_nothing(run.groups)}
    else:
        candidates = {"": ensembles.any_members(len(run.outputs))}
    deep = _deep_ensembles(run)
    return candidates if deep is None else candidates | {"deep_": deep}


def _available_sizes(run: Predictions, candidates: dict[str, Tensor], ks: list[int] | None) -> list[int]:
    members = len(run.outputs)
    if ks is not None:
        if max(ks, default=0) > members:
            raise ValueError(f"this ensemble can have at most the run's {members} members, not {max(ks)}")
        return ks
    largest = max(rows.shape[1] for rows in candidates.values())
    if run.mask is not None:
        largest = min(largest, max(2, int(run.mask.sum(0).median())))
    return list(range(1, largest + 1))
