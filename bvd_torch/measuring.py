"""``measure``: train a plan's members and keep their predictions."""

from __future__ import annotations

import platform
from typing import Any

import numpy as np
import torch

from ._utils import limits
from ._utils.arguments import check_int, resolve_device
from ._utils.progress import progress_bar
from ._version import __version__
from .data import Data
from .decompose.inputs import name_members
from .learners import FitContext, Learner
from .plans import Plan, rows_each
from .results.run import Run


class DivergenceError(ValueError):
    """Some members' outputs are not finite. ``members`` numbers them, and ``run`` holds every member."""

    def __init__(self, message: str, members: tuple[int, ...] = (), run: Run | None = None) -> None:
        super().__init__(message)
        self.members, self.run = members, run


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
    seed, found = check_int(seed, "seed", least=0), resolve_device(device)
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


def run_bytes(learner: Learner, data: Data, plan: Plan) -> int:
    """About what a run's predictions and rows take."""
    stops = 1 + len(getattr(getattr(learner, "learner", learner), "checkpoints", ()))
    return plan.members * (4 * stops * len(data.y_eval) * data.outputs + 8 * rows_each(plan, data))


def check_fits_memory(learner: Learner, data: Data, plan: Plan) -> None:
    what = f"{plan.members:,} members of {rows_each(plan, data):,} rows, at {len(data.y_eval):,} points,"
    limits.check_memory(2 * run_bytes(learner, data, plan), what, "use fewer members, points or checkpoints")


def measure_members(learner: Learner, data: Data, plan: Plan, members: range, seed: int, context: FitContext) -> Run:
    """The run of some of a plan's members."""
    with torch.inference_mode(False):  # labels made in that mode could not be trained on
        sets = plan._draw(data, seed, members)
        fitted = learner._fit(data, sets, context)
    run = Run(
        outputs=fitted.outputs,
        train_error=fitted.train_error,
        _checkpoints=fitted.checkpoints,
        logits=fitted.logits,
        parameters=fitted.parameters,
        engine=fitted.engine,
        passed_over=fitted.passed_over,
        identical_start=fitted.identical_start,
        modules=fitted.modules,
        target=data.y_eval.clone(),
        rows=sets.rows,
        groups=sets.groups,
        _levels=sets.levels,
        expected=data.expected,
        noise=data.noise,
        task=data.task,
        classes=data.classes,
        seed=seed,
        settings={
            "learner": {"type": type(learner).__name__, **learner._settings()},
            "plan": {"type": type(plan).__name__, **vars(plan)},
            "data": data.describe(),
        },
        provenance=_provenance(context.device),
    )
    flat = run.outputs.flatten(1)
    sound = flat.amax(1).isfinite() & flat.amin(1).isfinite() & run.train_error.isfinite()
    if fitted.checkpoints is not None:
        sound &= fitted.checkpoints.train_error.isfinite().all(1)
    if diverged := tuple(member for member, ok in zip(members, sound.tolist(), strict=True) if not ok):
        raise DivergenceError(
            f"{name_members(diverged)} of {plan.members} diverged: outputs must be finite, but hold NaN or "
            "infinity. Try a lower learning rate, or clip_norm",
            diverged,
            run,
        )
    return run


def _provenance(device: torch.device) -> dict[str, Any]:
    return {
        "bvd_torch": __version__,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
    }
