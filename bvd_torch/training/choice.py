"""The choice of engine, and the entry point that runs it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from .. import seeds
from .job import Finished, Job, Unsuited
from .loop import train_loop
from .members import Members, check_fit, floating_type
from .stacked import train_stacked

ENGINES = ("auto", "loop", "stacked")


@dataclass(frozen=True, eq=False)
class Trained:
    """All members after training. ``passed_over`` says why each faster engine did not run."""

    outputs: Tensor
    train_error: Tensor
    modules: list[nn.Module]
    engine: str
    passed_over: dict[str, str]
    parameters: int
    identical_start: bool


def train(job: Job) -> Trained:
    with _isolated(job.device):
        members = Members(job.recipe, job.pool, job.device)
        spare = members.build(job.seeds[0])
        identical = members.starts_equal(spare)
        parameters = sum(p.numel() for p in spare.parameters() if p.requires_grad)
        check_fit(job, spare.to(job.device))
        dtype = floating_type(spare)
        job = replace(job, pool=job.pool.on(job.device, dtype), points=job.points.on(job.device, dtype))
        engine, passed_over, done = _run(job, members, spare)
    return Trained(done.outputs, done.train_error, done.modules, engine, passed_over, parameters, identical)


def _run(job: Job, members: Members, spare: nn.Module) -> tuple[str, dict[str, str], Finished]:
    if job.recipe.engine == "loop":
        return "loop", {}, _collect(job, train_loop(job, members))
    progress = 0.0

    def advance(share: float) -> None:
        nonlocal progress
        progress += share
        job.advance(share)

    try:
        return "stacked", {}, _collect(job, train_stacked(replace(job, advance=advance), members, spare))
    # Whatever goes wrong in stacking, the loop either does it right or raises the user's own error.
    except Exception as error:
        reason = str(error) if isinstance(error, Unsuited) else f"{type(error).__name__}: {error}"
        reason = reason.strip().partition("\n")[0]
        if job.recipe.engine != "auto":
            raise ValueError(f"engine 'stacked' cannot train this net: {reason}; use 'auto' or 'loop'") from error
    job.advance(-progress)
    return "loop", {"stacked": reason}, _collect(job, train_loop(job, members))


def _collect(job: Job, parts: Iterable[Finished]) -> Finished:
    """Join the parts as they come, so that the predictions are never held twice."""
    outputs, errors, modules, done = torch.empty(0), [], [], 0
    for part in parts:
        if not done:
            outputs = part.outputs.new_empty(len(job.seeds), *part.outputs.shape[1:])
        outputs[done : done + len(part.outputs)] = part.outputs
        done += len(part.outputs)
        errors.append(part.train_error)
        modules += part.modules
    return Finished(outputs, torch.cat(errors), modules)


@contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Train the same whatever mode the caller is in, and leave the caller's generators as they were."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        stack.enter_context(seeds.kept_globals(device))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        yield
