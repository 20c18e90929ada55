"""Trying the selected engines in turn, until one has trained the job."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import torch

from .._utils.python_state import restorer
from .device_dataset import DeviceDataset
from .errors import UnsupportedByEngine, explain
from .fit import FitContext
from .job import Job
from .selection import ENGINES, select_engine
from .trainer import Results, Trainer


@dataclass(frozen=True, eq=False)
class Outcome:
    """The engine that ran, why the faster ones did not, and its results."""

    engine: str
    passed_over: dict[str, str]
    results: Results


def train_with_fallback(job: Job, points: DeviceDataset, context: FitContext) -> Outcome:
    """Trials, timings and abandoned attempts leave no trace in the user's objects.

    An error of the user's is raised by the loop as it is. One that the loop does not repeat was the engine's own.
    """
    restore = restorer(job.config.model, job.config.functions())
    selection = select_engine(job, context)
    reasons, unexpected = selection.passed_over, selection.unexpected
    for name in selection.engines:
        reasons.pop(name, None)
        try:
            try:
                reason = ENGINES[name].supports(job)
            finally:
                restore()
            if reason is not None:
                raise UnsupportedByEngine(reason)
            results = Trainer(ENGINES[name], job, points, context, reasons).fit()
        except UnsupportedByEngine as refusal:
            if job.config.engine != "auto":
                raise ValueError(f"engine {name!r} cannot train this net: {explain(refusal)}; use 'auto'") from refusal
            reasons[name] = explain(refusal)
        except Exception as error:
            if name == "loop" or job.config.engine != "auto":
                raise
            reasons[name] = explain(error)
            if not isinstance(error, torch.OutOfMemoryError):
                unexpected.append(name)
        else:
            for failed in unexpected:
                warnings.warn(
                    f"engine {failed!r} failed unexpectedly ({reasons[failed]}), so {name!r} trained the members. "
                    f"The results are sound. Please report it, with the traceback that engine={failed!r} gives",
                    RuntimeWarning,
                    stacklevel=2,
                )
            return Outcome(name, reasons, results)
        restore()
    raise AssertionError("the loop is always tried last")
