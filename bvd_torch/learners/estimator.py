"""Any scikit-learn estimator as a learner."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils import seeds
from .._utils.arguments import check_int
from .._utils.processes import exit_with_parent
from ..data import Data
from ..plans import TrainingSets
from ..results.record import Fitted
from ..training import CPU, FitContext, Workload
from . import common
from .common import Learner


@dataclass(frozen=True)
class Estimator(Learner):
    """Fits a clone of a scikit-learn estimator or pipeline for each member, with every ``random_state`` set anew.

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

        common.check_plain_data(self, data)
        if (is_regressor if data.classes else is_classifier)(self.estimator):
            kind = "regressor" if data.classes else "classifier"
            raise ValueError(f"the task is {data.task}, but {type(self.estimator).__name__} is a {kind}")
        if self.raw and data._columns is None:
            raise ValueError("raw=True needs data from a table or from data frames, but this holds tensors")
        with seeds.fork_rng(CPU):
            return common.collect(self._fit_each(data, sets), data, sets, context, engine="scikit-learn")

    def _fit_each(self, data: Data, sets: TrainingSets) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each member's outputs at the points and its training error, as a block of one."""
        from joblib import Parallel, delayed

        # float32 holds halves and pixels exactly, but not every integer.
        dtype = torch.float32 if data.x.dtype.itemsize <= 2 or data.x.dtype == torch.float32 else torch.float64

        def inputs(rows: Tensor | None) -> Any:
            if self.raw and data._columns is not None:
                return data._columns.as_frame(common.raw_values(data, rows))
            return common.matrix(data, data.x_eval if rows is None else data.x[rows]).to(dtype).numpy()

        fit = _fitter(self.estimator, data.classes)
        points = inputs(None)

        def calls() -> Iterator[Any]:
            for rows, labels, seed in zip(sets.rows, sets.labels, sets.seeds, strict=True):
                seeds.seed_everything(seed, CPU)
                yield delayed(fit)(inputs(rows), labels.numpy(), points, seed % 2**32)

        # Other processes would each get a copy of a generator that the script holds, and repeat its draws.
        jobs = 1 if seeds.included() else min(self.jobs or torch.get_num_threads(), len(sets.rows))
        for arrays, labels in zip(Parallel(jobs, return_as="generator")(calls()), sets.labels, strict=True):
            at_points, at_rows = (torch.tensor(array, device="cpu")[None] for array in arrays)
            yield at_points, common.train_error(at_rows, labels[None])

    def _workload(self, data: Data, size: int, cuda: bool) -> Workload:
        return Workload(32, 1000 * size * data.inputs)

    def _identity(self, data: Data) -> dict[str, Any]:
        from sklearn.base import clone

        return {"estimator": clone(self.estimator), "raw": self.raw or None}


def _fitter(template: Any, classes: tuple[Any, ...] | None) -> Callable[..., tuple[np.ndarray, np.ndarray]]:
    """Return the function that fits one member.

    Closures are sent by value, so the workers start without importing torch.
    """
    from sklearn.base import clone
    from sklearn.dummy import DummyClassifier
    from threadpoolctl import threadpool_limits

    caller = os.getpid()

    def build(seed: int, renamed: dict[Any, Any], base: Any = template) -> Any:
        """Clone the estimator for a member. ``renamed`` says what it is to call each of the member's classes."""
        estimator = clone(base)
        parameters = estimator.get_params()
        states = sorted(name for name in parameters if name.rpartition("__")[2] == "random_state")
        draws = np.random.default_rng(seed).integers(2**31, size=len(states)).tolist()
        estimator.set_params(**dict(zip(states, draws, strict=True)))
        for name, weights in class_weights(estimator).items():
            if set(weights) <= set(classes or ()):
                estimator.set_params(**{name: {renamed[own]: weights[own] for own in weights if own in renamed}})
        for name, value in parameters.items():  # XGBoost's multiclass objectives cannot fit two classes
            if len(renamed) == 2 and name.endswith("objective") and str(value).startswith("multi:"):
                estimator.set_params(**{name: "binary:logistic", name.removesuffix("objective") + "num_class": None})
        np.random.seed(seed)  # for what has no random_state
        return estimator

    def class_weights(estimator: Any) -> dict[str, dict[Any, float]]:
        parameters = estimator.get_params().items()
        return {name: value for name, value in parameters if name.endswith("class_weight") and isinstance(value, dict)}

    def fit_classifier(x: Any, y: np.ndarray, seed: int) -> tuple[Any, np.ndarray]:
        """Fit a classifier, and return it with its name for each class.

        It gets the labels themselves, which its parameters may name. If it refuses them, as XGBoost does, it gets
        the member's own classes numbered from 0.
        """
        assert classes is not None
        present = np.unique(y)

        def attempt(names: np.ndarray, base: Any = template) -> tuple[Any, np.ndarray]:
            estimator = build(seed, {classes[number]: names[number].item() for number in present}, base)
            estimator.fit(x.copy(), names[y])
            return estimator, names

        names = np.array(classes)
        names = names if names.dtype.kind in "biuU" and names.ndim == 1 else np.arange(len(classes))
        if len(present) == 1:  # many classifiers refuse such rows, for which there is only one answer
            return attempt(names, DummyClassifier())
        numbered = np.full(len(classes), -1)
        numbered[present] = np.arange(len(present))
        try:
            return attempt(names)
        except Exception:
            foreign_weights = any(not set(weights) <= set(classes) for weights in class_weights(template).values())
            already_numbered = names.dtype.kind == "i" and np.array_equal(names[present], numbered[present])
            if foreign_weights or already_numbered:
                raise
            return attempt(numbered)

    def class_shares(estimator: Any, names: np.ndarray, x: Any) -> np.ndarray:
        """Return the probabilities where their argmax is the predicted class, and elsewhere that class, one-hot."""
        predicted = np.asarray(estimator.predict(x))
        votes = (predicted.reshape(-1, 1) == names).astype(np.float64)
        if not votes.any(1).all():
            raise ValueError(f"the estimator must predict classes, but predicts {predicted[votes.sum(1).argmin()]!r}")
        if not hasattr(estimator, "predict_proba"):
            return votes
        shares = estimator.predict_proba(x) @ (np.reshape(estimator.classes_, (-1, 1)) == names)
        return np.where((shares.argmax(1) == votes.argmax(1))[:, None] | np.isnan(shares), shares, votes)

    def values(estimator: Any, x: Any) -> np.ndarray:
        return np.asarray(estimator.predict(x)).astype(np.float64).reshape(len(x), -1)

    def fit(x: Any, y: np.ndarray, points: Any, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs at the points and at the member's own rows."""
        exit_with_parent(caller)
        with threadpool_limits(1):  # so that the number of jobs cannot change the rounding
            if classes is None:
                estimator = build(seed, {})
                estimator.fit(x.copy(), y.copy())
                return values(estimator, points.copy()), values(estimator, x)
            estimator, names = fit_classifier(x, y, seed)
            return class_shares(estimator, names, points.copy()), class_shares(estimator, names, x)

    return fit
