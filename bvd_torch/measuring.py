"""``measure``: train a plan's members and keep their predictions."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import partial

import torch

from ._utils import limits, seeds
from ._utils.arguments import check_int, resolve_device
from ._utils.progress import progress_bar
from .data import Data
from .data.eval_sets import EvalSet
from .data.labels import absent_classes
from .data.sampling import check_points_are_new, out_of_bag_mask
from .decompose.inputs import finite_members, name_members
from .identity import generators_in
from .learners import FitContext, Learner
from .plans import DEFAULT_PLAN, Bootstrap, Plan, plan_settings, rows_each
from .results.external import provenance
from .results.record import Pool, fields_at
from .results.run import Run
from .results.training_rows import scored_pool


class DivergenceError(ValueError):
    """Some members' outputs are not finite. ``members`` numbers them, and ``run`` holds every member."""

    def __init__(self, message: str, members: tuple[int, ...] = (), run: Run | None = None) -> None:
        super().__init__(message)
        self.members = members
        self.run = run


class MissingClassWarning(Warning):
    """Some members train on no row of a class. Where tiny training sets are intended, filter this category."""


def measure(
    learner: Learner,
    data: Data,
    plan: Plan | None = None,
    *,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: bool = True,
    keep_modules: bool = False,
    predict_pool: bool = False,
) -> Run:
    """Train one member on each of the plan's training sets, and predict at the points.

    Args:
        plan: by default ``Disjoint(20)``, which gives the terms over fresh training sets of half the pool's size.
        seed: member i's rows, noisy labels, initial weights and batch order depend on ``(seed, i)`` alone.
        device: None means CUDA where there is one.
        keep_modules: keep the trained modules on the run, for ``Run.ensemble`` and ``Run.predict``.
        predict_pool: predict at the pool's rows too, for ``Run.by_row``.

    Raises:
        DivergenceError: if a member's outputs hold NaN or infinity.
    """
    plan = DEFAULT_PLAN if plan is None else plan
    check_setup(learner, data, plan, predict_pool)
    seed = check_int(seed, "seed", least=0)
    found = resolve_device(device)
    check_fits_memory(learner, data, plan, predict_pool)
    with progress_bar(f"{plan.members} members", 1, progress) as bar:
        context = FitContext(device=found, advance=bar.advance, keep_modules=keep_modules)
        return measure_members(learner, data, plan, range(plan.members), seed, context, predict_pool)


def check_setup(learner: Learner, data: Data, plan: Plan, predict_pool: bool = False) -> None:
    """Refuse what is no learner, data or plan, and points or a pool at which the members cannot be judged."""
    for value, name, kind, example in (
        (learner, "learner", Learner, "bvd.Net(model, epochs=10), bvd.Custom(fit) or bvd.Estimator(sklearn_model)"),
        (data, "data", Data, "bvd.Data(x, y, x_eval, y_eval)"),
        (plan, "plan", Plan, "bvd.Disjoint(20)"),
    ):
        if not isinstance(value, kind):
            found = f"the class {value.__name__} itself" if isinstance(value, type) else type(value).__name__
            raise ValueError(f"{name} must be something like {example}, not {found}")
    check_points_are_new(data)
    if not predict_pool:
        return
    if not data._is_plain:
        raise ValueError(
            "predict_pool=True needs one class or one vector of values for each row, but y has shape "
            f"{tuple(data.y.shape)} and ignore_index is {data.ignore_index}"
        )
    if rows_each(plan, data) >= len(data.y) and not isinstance(plan, Bootstrap):
        raise ValueError(
            "predict_pool=True judges a row by the members that did not train on it, but under this "
            f"{type(plan).__name__} each member gets all {len(data.y)} rows; use Disjoint"
        )


def check_fits_memory(learner: Learner, data: Data, plan: Plan, predict_pool: bool = False) -> None:
    """Refuse a run that would not fit in memory, before anything is trained."""
    points = _count_points(data, predict_pool)
    what = f"{plan.members:,} members of {rows_each(plan, data):,} rows, at {points:,} points,"
    needed = 2 * run_bytes(learner, data, plan, predict_pool)
    limits.check_memory(needed, what, "use fewer members, points or checkpoints")


def run_bytes(learner: Learner, data: Data, plan: Plan, predict_pool: bool = False) -> int:
    """Estimate what a run's predictions, rows and labels take while it is made."""
    stops = 1 + len(getattr(getattr(learner, "learner", learner), "checkpoints", ()))
    outputs = data.y[0].numel() * len(data.classes or (1,))
    row_bytes = 8 + data.y[0].nbytes
    return plan.members * (4 * stops * _count_points(data, predict_pool) * outputs + row_bytes * rows_each(plan, data))


def _count_points(data: Data, predict_pool: bool) -> int:
    return len(data.y_eval) + sum(len(own.y) for own in _further_sets(data, predict_pool))


def _further_sets(data: Data, predict_pool: bool) -> list[EvalSet]:
    """List what a learner predicts at after the points. Out of bag, the points are the pool already."""
    sets = list(data.eval_sets.values())
    if predict_pool and not data._out_of_bag:
        sets.append(EvalSet(data.x, data.y, table_values=None if data._columns is None else data._columns.pool))
    return sets


def measure_members(
    learner: Learner, data: Data, plan: Plan, members: range, seed: int, context: FitContext, predict_pool: bool = False
) -> Run:
    """Train some of a plan's members, and return their run."""
    with torch.inference_mode(False):  # labels made in that mode could not be trained on
        sets = plan._draw(data, seed, members)
        mask = out_of_bag_mask(data, sets.rows)
        if absent := absent_classes(sets.labels, data.y, data.classes, counted=len(members) == plan.members):
            advice = "give the plan stratify=True or a larger size"
            warnings.warn(f"{absent}, so they cannot learn it; {advice}", MissingClassWarning, stacklevel=3)
        with seeds.including(generators_in(learner)):
            fitted = learner._fit(data._also_at(_further_sets(data, predict_pool)), sets, context)
    learned = vars(fitted) | fields_at(data, fitted.outputs, fitted._checkpoint_outputs)
    learned["_predict"] = fitted._predict and partial(data._preprocessing.then, fitted._predict)
    learned["settings"] = {
        "learner": {"type": type(learner).__name__, **learner._settings(), **fitted.settings},
        "plan": plan_settings(plan),
        "data": data._outline(),
    }
    run = Run(
        **learned,
        ignore_index=data.ignore_index,
        _pool=Pool(row_numbers=data._pool_origin.row_numbers, clusters=data.clusters),
        _seeds=sets.seeds,
        _normalization=data._normalization,
        _preprocessing=data._preprocessing if context.keep_modules else None,
        rows=sets.rows,
        labels=sets.labels,
        mask=mask,
        groups=sets.groups,
        _levels=sets.levels,
        task=data.task,
        classes=data.classes,
        seed=seed,
        provenance=provenance(context.device),
    )
    sound = finite_members(fitted.outputs) & fitted.train_error.isfinite()
    if fitted._checkpoint_train_error is not None:
        sound &= fitted._checkpoint_train_error.isfinite().all(1)
    if diverged := tuple(member for member, ok in zip(members, sound.tolist(), strict=True) if not ok):
        raise DivergenceError(
            f"{name_members(diverged)} of {plan.members} diverged: outputs must be finite, but hold NaN or "
            "infinity. Try a lower learning rate, or clip_norm",
            diverged,
            run,
        )
    if not predict_pool:
        return run
    at_pool = run.outputs if data._out_of_bag else fitted.outputs[:, -len(data.y) :]
    return replace(run, _pool=scored_pool(run, at_pool, plan._shared_labels(data, seed), data._pool_origin.packed))
