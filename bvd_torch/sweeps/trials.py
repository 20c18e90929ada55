"""Training one small member of an experiment, for the probe to watch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from .._utils import seeds
from .._utils.arguments import resolve_device
from ..data import Data
from ..data.lazy import LazyRows, take_rows
from ..identity import probe, restorer, walker
from ..identity.fingerprint import Behaviour, observation
from ..identity.probe import STEPS, Findings
from ..learners import Aggregated, Custom, FitContext, Fitted, Learner, Net
from ..plans import TrainingSets, rows_each
from ..training import Timeline, configure_optimizers, resolve_schedule, tensors_of
from .setups import Experiment

TRAINS = "whether a probe member can be trained"

_CPU = torch.device("cpu")
_POINTS = 16
_NET_ROWS = 32
_CUSTOM_ROWS = 1024  # enough for three batches; one that takes no optimizer steps runs to its end
_OTHER_ROWS = 256


def observe(experiment: Experiment, initial_module: nn.Module | None, on_change: Callable[[], object]) -> Findings:
    """Probe the learner, within ``experiment.untouched()``. An error is left for the training to raise."""
    learner = experiment.learner
    if all(walker.is_ours(value) or type(value) is tuple for _, value, _ in walker.walk([("", learner)])):
        return Findings({})  # it is all this package's code, and its settings say everything
    size = rows_each(experiment.plan, experiment.data)
    while isinstance(learner, Aggregated):
        size = learner._part(size)
        learner = learner.learner
    findings = Findings({TRAINS: observation([False])})
    eager = torch.compiler.set_stance("force_eager")  # compiling would take long, and compute the same
    with eager, warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
        for rows, device in _attempts(learner, size):
            with suppress(Exception):
                findings = probe.probe(learner, partial(_trial, experiment, learner, rows, device), on_change)
                break
        if isinstance(learner, Net) and initial_module is not None:
            weights = tensors_of(initial_module).items()
            findings.behaviour.update({f"initial {name}": probe.summary([tensor]) for name, tensor in weights})
            with suppress(Exception), experiment.seeding_own_generators():
                findings.behaviour.update(_schedule(learner, initial_module, size))
    return findings


def describe_carried_state(path: str) -> tuple[str, str]:
    """Word the cause and the advice for a learner whose members depend on those before them."""
    return (
        f"each member's training changes {path!r}, which acts on the next member, as a counter of seeds or an iterator "
        "of the script's would",
        "Make that state inside the model or fit, or draw from torch's generator, which is seeded for each member",
    )


@contextmanager
def refusing_carried_state(experiment: Experiment) -> Iterator[None]:
    """Refuse a learner that the training in the body changes, which a trial of three steps may not have shown."""
    watch = probe.watch_inputs(experiment.learner)
    undo = restorer(experiment.learner)
    yield
    if (path := probe.changed_input(watch)) is None:
        return
    with experiment.untouched():
        after = observe(experiment, None, lambda: None).behaviour
        undo()
        before = observe(experiment, None, lambda: None).behaviour
    if probe.acts_differently(before, after):
        cause, advice = describe_carried_state(path)
        raise ValueError(f"{cause}. So members that are trained apart could repeat each other. {advice}")


def _attempts(learner: Learner, size: int) -> Iterator[tuple[int, torch.device]]:
    """Yield the rows and devices to try. The CPU comes first, so that every machine draws the same dropout masks."""
    whole = min(size, learner.batch_size) if isinstance(learner, Net) else size
    few = _NET_ROWS if isinstance(learner, Net) else _CUSTOM_ROWS if isinstance(learner, Custom) else _OTHER_ROWS
    yield from ((rows, _CPU) for rows in sorted({min(few, whole), whole}))
    if torch.cuda.is_available():
        yield whole, resolve_device(None)


def _trial(experiment: Experiment, learner: Learner, count: int, device: torch.device, nudged: bool) -> Behaviour:
    data = _at_few_points(experiment.data)
    rows = torch.from_numpy(seeds.stream(0, "probe rows").permutation(len(data.y))[None, :count])
    sets = TrainingSets(rows, data.y[rows], seeds=(0,), private_seeds=(0,), numbers=(0,))
    if isinstance(learner, Net):
        learner = _three_steps(learner, nudged)
    watching = probe.watching_optimizers(own_loop=learner.fit if isinstance(learner, Custom) else None)
    with experiment.seeding_own_generators(), watching as seen:
        fitted = learner._fit(data, sets, FitContext(device=device, advance=lambda _: None))
        seen.update(_results_of(fitted))
    where = "" if device == _CPU else " on CUDA"
    return {TRAINS: observation([True]), **{name + where: observed for name, observed in seen.items()}}


def _at_few_points(data: Data) -> Data:
    points = torch.arange(_POINTS, device="cpu") * len(data.y_eval) // _POINTS
    x: Any
    x, x_eval = (replace(own, workers=0) if isinstance(own, LazyRows) else own for own in (data.x, data.x_eval))
    table = data._columns and replace(data._columns, points=data._columns.points[points.numpy()])
    return data._with(x=x, x_eval=take_rows(x_eval, points), y_eval=data.y_eval[points], _columns=table)


def _three_steps(net: Net, nudged: bool) -> Net:
    """Cut the training to three batches, without the schedule, under whose warm-up the member would hardly move."""
    return replace(
        net,
        model=(lambda: probe.nudge(net.model())) if nudged else net.model,
        epochs=STEPS,
        steps=None,
        scheduler=None,
        checkpoints=(0,),
        stop=None,
        precision="float32",
        engine="loop",
    )


def _results_of(fitted: Fitted) -> Behaviour:
    if fitted.checkpoints is None or fitted.history is None:
        return {"the output of a probe member": probe.sample(fitted.outputs, rtol=1e-4)}
    before = fitted.checkpoints.outputs[:, 0]
    losses = fitted.history[0]
    # A ReLU that rounding switches within a step can do more than the nudge happened to show.
    room = 0.01 * probe.largest(fitted.outputs - before)
    return {
        "the initial output of a probe member": probe.sample(before),
        "the first loss of a probe member": probe.sample(losses[:1]),
        # Unlike the output, these do not feel a drifting bias before BatchNorm.
        "a later loss of a probe member": probe.sample(losses[1:], room=1e-3 * probe.largest(losses)),
        f"the output of a probe member after {STEPS} steps": probe.sample(fitted.outputs, room=room),
    }


def _schedule(net: Net, module: nn.Module, size: int) -> Behaviour:
    if net.scheduler is None:
        return {}
    rows = net.training_rows(size)
    config = resolve_schedule(net, lambda: module, rows)
    timeline = Timeline.of(config, rows)
    member = configure_optimizers(config, module, 0, _CPU)
    assert member.scheduler is not None
    return probe.schedule(member.optimizer, member.scheduler, timeline.scheduler_steps(timeline.steps))
