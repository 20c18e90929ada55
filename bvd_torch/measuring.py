"""``measure``: train a plan's members and keep their predictions."""

from __future__ import annotations

import platform
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._utils import limits
from ._utils.arguments import check_int, resolve_device
from ._utils.progress import progress_bar
from ._version import __version__
from .data import Data
from .data.labels import absent_classes
from .data.out_of_bag import out_of_bag_mask, points_repeat_pool
from .decompose.inputs import name_members
from .learners import FitContext, Fitted, Learner
from .plans import Plan, plan_settings, rows_each
from .results.evaluation import Evaluation
from .results.run import Run


class DivergenceError(ValueError):
    """Some members' outputs are not finite. ``members`` numbers them, and ``run`` holds every member."""

    def __init__(self, message: str, members: tuple[int, ...] = (), run: Run | None = None) -> None:
        super().__init__(message)
        self.members = members
        self.run = run


class MissingClassWarning(Warning):
    """Some members train on no row of a class. Tiny training sets may mean that, so it can be filtered by its type."""


def measure(
    learner: Learner,
    data: Data,
    plan: Plan,
    *,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: bool = True,
    keep_modules: bool = False,
) -> Run:
    """Train one member on each of the plan's training sets, and predict at the points.

    Member i's rows, noisy labels, initial weights and batch order depend on ``(seed, i)`` alone.
    ``device=None`` means CUDA where there is one. ``keep_modules`` keeps the trained modules on the run.

    Raises:
        DivergenceError: if a member's outputs hold NaN or infinity.
    """
    check_setup(learner, data, plan)
    seed = check_int(seed, "seed", least=0)
    found = resolve_device(device)
    check_fits_memory(learner, data, plan)
    with progress_bar(f"{plan.members} members", 1, progress) as bar:
        context = FitContext(device=found, advance=bar.advance, keep_modules=keep_modules)
        return measure_members(learner, data, plan, range(plan.members), seed, context)


def check_setup(learner: object, data: object, plan: object) -> None:
    for value, name, kind, example in (
        (learner, "learner", Learner, "bvd.Net(...)"),
        (data, "data", Data, "bvd.Data(...)"),
        (plan, "plan", Plan, "bvd.Subsample(...)"),
    ):
        if isinstance(value, type) or not isinstance(value, kind):
            raise ValueError(f"{name} must be something like {example}, not {type(value).__name__}")
    if isinstance(data, Data) and points_repeat_pool(data):
        warnings.warn(
            "the points repeat the pool, so members are evaluated on rows that they trained on and the loss is too "
            "low; bvd.Data.out_of_bag(x, y) evaluates each row by the other members",
            stacklevel=3,
        )


def run_bytes(learner: Learner, data: Data, plan: Plan) -> int:
    """About what a run's predictions, rows and labels take."""
    stops = 1 + len(getattr(getattr(learner, "learner", learner), "checkpoints", ()))
    outputs = data.y[0].numel() * len(data.classes or (1,))
    row_bytes = 8 + data.y[0].nbytes
    return plan.members * (4 * stops * _count_points(data) * outputs + row_bytes * rows_each(plan, data))


def _count_points(data: Data) -> int:
    return len(data.y_eval) + sum(len(own.y) for own in data.eval_sets.values())


def check_fits_memory(learner: Learner, data: Data, plan: Plan) -> None:
    what = f"{plan.members:,} members of {rows_each(plan, data):,} rows, at {_count_points(data):,} points,"
    limits.check_memory(2 * run_bytes(learner, data, plan), what, "use fewer members, points or checkpoints")


def measure_members(learner: Learner, data: Data, plan: Plan, members: range, seed: int, context: FitContext) -> Run:
    """The run of some of a plan's members."""
    with torch.inference_mode(False):  # labels made in that mode could not be trained on
        sets = plan._draw(data, seed, members)
        mask = out_of_bag_mask(data, sets.rows)
        if absent := absent_classes(sets.labels, data.y, data.classes, counted=len(members) == plan.members):
            advice = "give the plan stratify=True or a larger size"
            warnings.warn(f"{absent}, so they cannot learn it; {advice}", MissingClassWarning, stacklevel=3)
        fitted = learner._fit(data._also_at(list(data.eval_sets.values())), sets, context)
    main, *others = _split_by_set(fitted, data)
    checkpoints = fitted.checkpoints
    if checkpoints is not None and main.checkpoint_outputs is not None:
        checkpoints = replace(checkpoints, outputs=main.checkpoint_outputs)
    run = Run(
        outputs=main.outputs,
        target=main.target,
        clusters=main.clusters,
        row_numbers=main.row_numbers,
        _columns=main.columns,
        _evaluations=dict(zip(data.eval_sets, others, strict=True)),
        _checkpoints=checkpoints,
        train_error=fitted.train_error,
        history=fitted.history,
        stopped_at=fitted.stopped_at,
        logits=fitted.logits,
        _head=fitted.head,
        ignore_index=data.ignore_index,
        parameters=fitted.parameters,
        engine=fitted.engine,
        passed_over=fitted.passed_over,
        identical_start=fitted.identical_start,
        modules=fitted.modules,
        _predict=None if fitted.predict is None else partial(data._preprocessing.then, fitted.predict),
        rows=sets.rows,
        labels=sets.labels,
        mask=mask,
        groups=sets.groups,
        _levels=sets.levels,
        expected=data.expected,
        noise=data.noise,
        task=data.task,
        classes=data.classes,
        seed=seed,
        settings={
            "learner": {"type": type(learner).__name__, **learner._settings()},
            "plan": plan_settings(plan),
            "data": data.describe(),
        },
        provenance=_provenance(context.device),
    )
    sound = _finite_members(fitted)
    if diverged := tuple(member for member, ok in zip(members, sound.tolist(), strict=True) if not ok):
        raise DivergenceError(
            f"{name_members(diverged)} of {plan.members} diverged: outputs must be finite, but hold NaN or "
            "infinity. Try a lower learning rate, or clip_norm",
            diverged,
            run,
        )
    return run


def _split_by_set(fitted: Fitted, data: Data) -> list[Evaluation]:
    """The main evaluation set and then the others, from the outputs at all their points."""
    evaluations = []
    start = 0
    for own in (data._points, *data.eval_sets.values()):
        points = slice(start, start + len(own.y))
        evaluation = Evaluation(
            outputs=fitted.outputs[:, points].contiguous(),
            target=own.y.clone(),
            checkpoint_outputs=None if fitted.checkpoints is None else fitted.checkpoints.outputs[:, :, points],
            clusters=own.clusters,
            row_numbers=own.origin.row_numbers,
            columns=own.origin.packed,
        )
        evaluations.append(evaluation)
        start = points.stop
    return evaluations


def _finite_members(fitted: Fitted) -> Tensor:
    flat = fitted.outputs.flatten(1)
    finite = flat.amax(1).isfinite() & flat.amin(1).isfinite() & fitted.train_error.isfinite()
    if fitted.checkpoints is not None:
        finite &= fitted.checkpoints.train_error.isfinite().all(1)
    return finite


def _provenance(device: torch.device) -> dict[str, Any]:
    return {
        "bvd_torch": __version__,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
    }
