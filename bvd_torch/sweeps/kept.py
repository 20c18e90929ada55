"""Putting a stored run's weights back to work: in the user's modules, and at further evaluation sets."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.arguments import resolve_device
from ..data.lazy import take_rows
from ..learners import Net
from ..results.record import Evaluation
from ..results.run import Run
from ..results.weights import StoredModules
from ..training import Forward, Head, Predictor, floating_type
from .grid import Experiment, Experiments

Device = str | torch.device | None


def with_model(model: Callable[..., nn.Module], grid_point: Mapping[str, Any], run: Run) -> Run:
    """Let ``model`` build the run's modules. It is given those of the grid point's values that it takes."""
    if not isinstance(run.modules, StoredModules):
        return run
    parameters = inspect.signature(model).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    arguments = {name: value for name, value in grid_point.items() if takes_all or name in parameters}
    return replace(run, modules=replace(run.modules, model=partial(model, **arguments)))


def with_setup(experiments: Experiments, device: Device, grid_point: Mapping[str, Any], run: Run) -> Run:
    """Give a run with stored weights all that ``measure`` would have kept, where ``setup`` returns a ``Net``."""
    if not isinstance(run.modules, StoredModules):
        return run
    experiment = experiments.build(dict(grid_point))
    preprocessing = experiment.data._preprocessing
    if not isinstance(experiment.learner, Net):
        return replace(run, _preprocessing=preprocessing)
    run = replace(run, modules=replace(run.modules, model=experiment.learner.model), _preprocessing=preprocessing)
    return replace(run, _predict=partial(preprocessing.then, lambda x: _predictor(experiment, run, device)(x)))


def predict_eval_sets(experiment: Experiment, run: Run, names: list[str], device: Device) -> dict[str, Evaluation]:
    """Predict at some of the data's evaluation sets with the stored weights of a ``Net``'s members."""
    assert isinstance(run.modules, StoredModules) and isinstance(experiment.learner, Net)
    run = replace(run, modules=replace(run.modules, model=experiment.learner.model))
    with experiment.untouched():
        predictor = _predictor(experiment, run, device)
        _check_repeats_outputs(predictor, experiment.data.x_eval, run.outputs[0])
        sets = {name: experiment.data.eval_sets[name] for name in names}
        return {name: Evaluation.of(own, predictor(own.x).to(run.outputs.dtype)) for name, own in sets.items()}


def _predictor(experiment: Experiment, run: Run, device: Device) -> Predictor:
    net = experiment.learner
    assert isinstance(net, Net) and run.modules is not None
    return Predictor(
        modules=run.modules,
        forward=Forward(Head.of(net.head_name, experiment.data), net.precision, run._class_dim),
        normalization=experiment.data._normalization,
        batch_size=net.eval_batch_size,
        device=resolve_device(device),
        dtype=floating_type(run.modules[0]),
    )


def _check_repeats_outputs(predictor: Predictor, x_eval: Any, stored: Tensor) -> None:
    """Refuse a module whose weights do not hold all that training changed, by its first batch of points."""
    stored = stored[: predictor.batch_size]
    twice = replace(predictor, modules=[predictor.modules[0]] * 2)  # under two seeds, for one that draws
    first, second = twice(take_rows(x_eval, torch.arange(len(stored), device="cpu")))
    rtol = 1e-3 if predictor.forward.precision == "float32" else 5e-2
    if (first - stored).abs().max() > rtol * stored.abs().max() + 3 * (first - second).abs().max():
        raise ValueError(
            "with its stored weights, a member does not repeat its stored outputs, so it cannot predict at further "
            "eval_sets. Training changes something in the module that is no parameter or buffer; register it as a "
            "buffer, and use another folder"
        )
