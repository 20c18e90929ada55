"""Any scikit-learn estimator as a learner."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils import seeds
from .._utils.arguments import check_int
from ..data import Data
from ..plans import TrainingSets
from . import common
from .protocol import FitContext, Fitted, Workload


@dataclass(frozen=True)
class Estimator:
    """A scikit-learn estimator or pipeline, cloned for each member. Every ``random_state`` in it is set anew.

    A classifier's outputs are ``predict_proba`` where it has that and the argmax is what ``predict`` says, and
    otherwise the one-hot prediction.

    Args:
        estimator: it is never fitted or changed itself.
        jobs: how many processes fit members side by side, on one thread each. Default: torch's number of threads.
        raw: give it a table's own columns as a data frame, with words and NaN, and not the encoded inputs.
    """

    estimator: Any
    _: KW_ONLY
    jobs: int | None = None
    raw: bool = False

    def __post_init__(self) -> None:
        methods = all(hasattr(self.estimator, name) for name in ("fit", "get_params"))
        if isinstance(self.estimator, type) or not methods or not hasattr(type(self.estimator), "predict"):
            raise ValueError(f"estimator must be a scikit-learn predictor, such as Ridge(), not {self.estimator!r}")
        if self.jobs is not None:
            object.__setattr__(self, "jobs", check_int(self.jobs, "jobs"))

    def _fit(self, data: Data, sets: TrainingSets, context: FitContext) -> Fitted:
        from sklearn.base import is_classifier, is_regressor

        common.check_tensor_inputs(self, data)
        if (is_regressor if data.classes else is_classifier)(self.estimator):
            kind = "regressor" if data.classes else "classifier"
            raise ValueError(f"the task is {data.task}, but {type(self.estimator).__name__} is a {kind}")
        if self.raw and data._columns is None:
            raise ValueError("raw=True needs data from a table or from data frames, but this holds tensors")
        with seeds.fork_rng(torch.device("cpu")):
            return common.fitted(data, self._members(data, sets, context), "scikit-learn")

    def _members(self, data: Data, sets: TrainingSets, context: FitContext) -> Iterator[tuple[Tensor, Tensor]]:
        from joblib import Parallel, delayed

        def inputs(rows: Tensor | None) -> Any:
            if self.raw and data._columns is not None:
                return data._columns.as_frame(common.raw_columns(data, rows)[0])
            return common.matrix(data, data.x_eval if rows is None else data.x[rows]).numpy()

        # The labels themselves where scikit-learn takes them, as class_weight may name them.
        names = np.array(data.classes or ())
        names = names if names.dtype.kind in "biuU" and names.ndim == 1 else np.arange(len(names))
        fit, points = _fitter(self.estimator, names if data.classes else None), inputs(None)
        calls = (
            delayed(fit)(inputs(rows), labels.numpy(), points, seed % 2**32)
            for rows, labels, seed in zip(sets.rows, sets.labels, sets.seeds, strict=True)
        )
        parallel = Parallel(min(self.jobs or torch.get_num_threads(), len(sets.rows)), return_as="generator")
        for (outputs, seen), labels in zip(parallel(calls), sets.labels, strict=True):
            context.advance(1 / len(sets.rows))
            yield torch.tensor(outputs)[None], common.error_of(torch.tensor(seen)[None], labels[None])

    def _workload(self, data: Data, size: int, cuda: bool) -> Workload:
        return Workload(32, 1000 * size * data.inputs)

    def _identity(self, data: Data) -> dict[str, Any]:
        from sklearn.base import clone

        return {"estimator": clone(self.estimator), "raw": self.raw or None}

    def _settings(self) -> dict[str, Any]:
        return common.readable_fields(self)


def _fitter(template: Any, names: np.ndarray | None) -> Callable[..., tuple[np.ndarray, np.ndarray]]:
    """A closure is sent by value, so the workers start without importing torch."""

    def outputs(estimator: Any, x: Any) -> np.ndarray:
        predicted = np.asarray(estimator.predict(x))
        if names is None:
            return predicted.astype(np.float64).reshape(len(x), -1)
        votes = (predicted.reshape(-1, 1) == names).astype(np.float64)
        if not votes.any(1).all():
            raise ValueError(f"the estimator must predict classes, but predicts {predicted[votes.sum(1).argmin()]!r}")
        if not hasattr(estimator, "predict_proba"):
            return votes
        shares = estimator.predict_proba(x) @ (np.reshape(estimator.classes_, (-1, 1)) == names)
        return np.where((shares.argmax(1) == votes.argmax(1))[:, None] | np.isnan(shares), shares, votes)

    def fit(x: Any, y: np.ndarray, points: Any, seed: int) -> tuple[np.ndarray, np.ndarray]:
        from sklearn.base import clone
        from sklearn.dummy import DummyClassifier
        from threadpoolctl import threadpool_limits

        # Many classifiers refuse rows of one class, for which there is only one answer.
        estimator = DummyClassifier() if names is not None and (y == y[0]).all() else clone(template)
        states = sorted(name for name in estimator.get_params() if name.rpartition("__")[2] == "random_state")
        draws = np.random.default_rng(seed).integers(2**31, size=len(states)).tolist()
        estimator.set_params(**dict(zip(states, draws, strict=True)))
        np.random.seed(seed)  # for what has no random_state
        with threadpool_limits(1):  # so that the number of jobs cannot change the rounding
            estimator.fit(x.copy(), y.copy() if names is None else names[y])
            return outputs(estimator, points.copy()), outputs(estimator, x)

    return fit
