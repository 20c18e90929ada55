"""Taking an experiment's fingerprint: a description of its settings and code, and what a probe member does."""

from __future__ import annotations

import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from .._utils import seeds
from .._utils.arguments import resolve_device
from ..data import Data
from ..data.columns import Columns
from ..data.lazy import LazyRows, take_rows
from ..data.origin import Origin
from ..identity import generators_in, probe, restorer, value_digest, walker
from ..identity.fingerprint import (
    GROWS,
    Behaviour,
    Describer,
    Fingerprint,
    Tree,
    hidden_name,
    mark_changes,
    observation,
    shorten,
    tensor_text,
)
from ..learners import Aggregated, Custom, FitContext, Learner, Net
from ..plans import Disjoint, Indices, TrainingSets, plan_identity, rows_each
from ..results.record import Fitted
from ..training import Timeline, configure_optimizers, resolve_schedule, tensors_of
from .grid import Experiment

# More of these extend a run.
PLAN_EXTENT = ("rows", "samples", "seeds", "noise_draws")

_TRAINS = "whether a probe member can be trained"
_CPU = torch.device("cpu")
_POINTS = 16
_NET_ROWS = 32
_CUSTOM_ROWS = 1024  # enough for three batches; one that takes no optimizer steps runs to its end
_OTHER_ROWS = 256


@dataclass(frozen=True)
class Identity:
    """An experiment's fingerprint, with what else was learned in taking it.

    Attributes:
        tree: the description as it was before the probe.
        carried_state: the path of a value by which one member's training changes the next one's, if there is one.
    """

    fingerprint: Fingerprint
    tree: Tree
    carried_state: str | None
    experiment: weakref.ref[Experiment]

    def describes(self, experiment: Experiment, version: Any) -> bool:
        """Tell whether an experiment has the same description, without probing it."""
        with experiment.untouched():
            return shorten(_describe(experiment, version, _learner_settings(experiment))[1]) == self.tree


def identify(experiment: Experiment, version: Any = None) -> Identity:
    """Describe and probe an experiment. What the probe changes is marked in the fingerprint, and then put back."""

    def describe_again() -> None:
        after.update(describer.settings({"learner": learner}))

    with experiment.untouched():
        learner = _learner_settings(experiment)
        describer, before = _describe(experiment, version, learner)
        after = dict(before)
        behaviour, carried_state = _observe(experiment, _initial_module(learner), describe_again)
    if describer.reads_streams and after == before:  # the probe does not watch them, and may have written to one
        describe_again()
    tree: Any = shorten(mark_changes(before, after))
    hidden = {describer.hide(name): seen for name, seen in behaviour.items()}
    fingerprint = Fingerprint(tree, hidden, names=describer.names, unknown=tuple(dict.fromkeys(describer.unknown)))
    return Identity(fingerprint, shorten(before), carried_state, weakref.ref(experiment))


def lacks_probe(fingerprint: Fingerprint) -> bool:
    seen = (fingerprint.behaviour or {}).get(hidden_name(_TRAINS))
    return seen is not None and seen["values"] == [False]


def explain_carried_state(path: str, consequence: str) -> str:
    """Word the message for a learner whose members depend on those before them."""
    return (
        f"each member's training changes {path!r}, which acts on the next member, as a counter of seeds or an iterator "
        f"of the script's would. So {consequence}. Make that state inside the model or fit, or draw from torch's "
        "generator, which is seeded for each member"
    )


@contextmanager
def refusing_carried_state(experiment: Experiment) -> Iterator[None]:
    """Refuse a learner that the training in the body changes, which a trial of three steps may not have shown."""
    changed_input = probe.watch_inputs(experiment.learner)
    undo = restorer(experiment.learner)
    yield
    if (path := changed_input()) is None:
        return
    with experiment.untouched():
        after, _ = _observe(experiment)
        undo()
        before, _ = _observe(experiment)
    if probe.acts_differently(before, after):
        raise ValueError(explain_carried_state(path, "members that are trained apart could repeat each other"))


def _learner_settings(experiment: Experiment) -> dict[str, Any]:
    with seeds.including(generators_in(experiment.learner)):
        return {"type": type(experiment.learner).__name__, **experiment.learner._identity(experiment.data)}


def _initial_module(learner: dict[str, Any]) -> nn.Module | None:
    return _initial_module(learner["learner"]) if "learner" in learner else learner.get("initial module")


def _describe(experiment: Experiment, version: Any, learner: dict[str, Any]) -> tuple[Describer, dict[str, Tree]]:
    """Describe an experiment so that more members, rows and evaluation sets may be added to it."""
    plan = experiment.plan
    data = experiment.data
    plan_settings = {name: value for name, value in plan_identity(plan).items() if name not in PLAN_EXTENT}
    if isinstance(plan, Disjoint | Indices):
        plan_settings["size"] = rows_each(plan, data) if isinstance(plan, Disjoint) else None
    # Another processor rounds the initial weights differently, so their values are left to the probe.
    module = _initial_module(learner) or nn.Module()
    describer = Describer({id(t): t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()})
    tree: dict[str, Any] = describer.settings(
        {
            "seed": experiment.seed,
            "version": version,
            "data": _data_settings(data),
            "plan": {"type": type(plan).__name__, **plan_settings},
            "learner": learner,
        }
    )

    def growing(texts: Mapping[str, str]) -> dict[str, str]:
        return {GROWS: "", **{describer.hide(name, optional=True): text for name, text in texts.items()}}

    tree["data"]["eval_sets"] = growing({name: eval_set_text(data, name) for name in data.eval_sets})
    if isinstance(plan, Indices):
        tree["plan"]["rows"] = growing({str(member): tensor_text(rows) for member, rows in enumerate(plan.rows)})
    return describer, tree


def _data_settings(data: Data) -> dict[str, Any]:
    """Collect all that a learner or a stored run can see of the data, whichever fields it has."""
    found = {field.name.lstrip("_"): getattr(data, field.name) for field in fields(data)}
    for name in ("notes", "eval_sets", "sections"):
        del found[name]
    found |= {name: _inputs(found[name]) for name in ("x", "x_eval")}
    found |= {name: _stored_origin(value) for name, value in found.items() if isinstance(value, Origin)}
    if (table := data._columns) is not None:
        found["columns"] = {
            "names": value_digest([table.names, _levels_in(table, np.concatenate([table.pool, table.points]))]),
            "pool": table.pool,
            "points": table.points,
        }
    return found


def eval_set_text(data: Data, name: str) -> str:
    """Give the size of a further evaluation set, and a hash of all that can be seen of it."""
    own = data.eval_sets[name]
    levels = None if data._columns is None or own.table_values is None else _levels_in(data._columns, own.table_values)
    held = [_inputs(own.x), own.y, own.clusters, own.table_values, levels, _stored_origin(own.origin)]
    return f"{len(own.y)} points {value_digest(held)}"


def _inputs(x: Any) -> Any:
    """Prepare inputs for description. A plain dict would be taken for settings, whose names are stored readably."""
    return x.digest if isinstance(x, LazyRows) else OrderedDict(x) if isinstance(x, dict) else x


def _stored_origin(origin: Origin) -> dict[str, Any]:
    kept = origin.kept
    keep = None if kept is None else f"{kept.shape[1]} columns {value_digest(kept)}"
    return {"row_numbers": origin.row_numbers, "keep": keep}


def _levels_in(table: Columns, values: np.ndarray) -> list[Any]:
    """List the levels up to the last that these rows have, as a further evaluation set may add more."""
    last = np.nan_to_num(values[:, table.nominal], nan=-1).max(0)
    nominal = (levels for levels in table.levels if levels is not None)
    return [levels[: int(code) + 1] for levels, code in zip(nominal, last, strict=True)]


def _observe(
    experiment: Experiment, initial_module: nn.Module | None = None, on_change: Callable[[], object] = lambda: None
) -> tuple[Behaviour, str | None]:
    """Probe the learner, and return its behaviour and the path of any state that passes between its members.

    It must be called within ``experiment.untouched()``. An error is left for the training to raise.
    """
    learner = experiment.learner
    if all(walker.is_ours(value) or type(value) is tuple for _, value, _ in walker.walk([("", learner)])):
        return {}, None  # it is all this package's code, and its settings say everything
    size = rows_each(experiment.plan, experiment.data)
    while isinstance(learner, Aggregated):
        size = learner._part(size)
        learner = learner.learner
    behaviour, carried_state = {_TRAINS: observation([False])}, None
    eager = torch.compiler.set_stance("force_eager")  # compiling would take long, and compute the same
    with eager, warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
        for rows, device in _attempts(learner, size):
            with suppress(Exception):
                trial = partial(_trial, experiment, learner, rows, device)
                behaviour, carried_state = probe.probe(learner, trial, on_change)
                break
        if isinstance(learner, Net) and initial_module is not None:
            weights = tensors_of(initial_module).items()
            behaviour |= {f"initial {name}": probe.summary([tensor]) for name, tensor in weights}
            with suppress(Exception), seeds.including(generators_in(experiment.learner)):
                behaviour |= _schedule(learner, initial_module, size)
    return behaviour, carried_state


def _attempts(learner: Learner, size: int) -> Iterator[tuple[int, torch.device]]:
    """Yield the rows and devices to try. The CPU comes first, so that every machine draws the same dropout masks."""
    whole = min(size, learner.batch_size) if isinstance(learner, Net) else size
    few = _NET_ROWS if isinstance(learner, Net) else _CUSTOM_ROWS if isinstance(learner, Custom) else _OTHER_ROWS
    yield from ((rows, _CPU) for rows in sorted({min(few, whole), whole}))
    if torch.cuda.is_available():
        yield whole, resolve_device(None)


def _trial(experiment: Experiment, learner: Learner, count: int, device: torch.device, nudged: bool) -> Behaviour:
    """Train a probe member on ``count`` rows, and return what it was seen to do."""
    data = _at_few_points(experiment.data)
    rows = torch.from_numpy(seeds.stream(0, "probe rows").permutation(len(data.y))[None, :count])
    sets = TrainingSets(rows, data.y[rows], seeds=(0,), private_seeds=(0,), numbers=(0,))
    if isinstance(learner, Net):
        learner = _three_steps(learner, nudged)
    watching = probe.watching_optimizers(own_loop=learner.fit if isinstance(learner, Custom) else None)
    with seeds.including(generators_in(experiment.learner)), watching as seen:
        fitted = learner._fit(data, sets, FitContext(device=device, advance=lambda _: None))
        seen.update(_results_of(fitted))
    where = "" if device == _CPU else " on CUDA"
    return {_TRAINS: observation([True]), **{name + where: observed for name, observed in seen.items()}}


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
        epochs=probe.STEPS,
        steps=None,
        scheduler=None,
        checkpoints=(0,),
        stop=None,
        precision="float32",
        engine="loop",
    )


def _results_of(fitted: Fitted) -> Behaviour:
    if fitted._checkpoint_outputs is None or fitted.history is None:
        return {"the output of a probe member": probe.sample(fitted.outputs, rtol=1e-4)}
    before = fitted._checkpoint_outputs[:, 0]
    losses = fitted.history[0]
    # A ReLU that rounding switches within a step can do more than the nudge happened to show.
    room = 0.01 * probe.largest(fitted.outputs - before)
    return {
        "the initial output of a probe member": probe.sample(before),
        "the first loss of a probe member": probe.sample(losses[:1]),
        # Unlike the output, these do not feel a drifting bias before BatchNorm.
        "a later loss of a probe member": probe.sample(losses[1:], room=1e-3 * probe.largest(losses)),
        f"the output of a probe member after {probe.STEPS} steps": probe.sample(fitted.outputs, room=room),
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
