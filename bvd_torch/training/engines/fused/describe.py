"""From a job to the graphs and the recipe that its members share, or to the reason why there are none."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ...._utils import seeds
from ...._utils.refusal import UnsupportedByEngine
from ....fused import graphs, triton
from ....fused.chain import Chain, whole_chain
from ....fused.coefficients import kind_of
from ....fused.graphs import Graphs, Source
from ....fused.kernel import Crop, Cut, Recipe
from ....fused.tracing import Weights, refuse
from ....fused.triton.tiling import LOSSES, Spec
from ...augment import CropFlip, CutMix, MixedLabels, Mixup, is_built_in
from ...device_dataset import DeviceDataset
from ...factory import MemberState, evaluation_mode
from ...job import Job
from ..guards import MutationGuard, check_alike, check_modes, has_hooks, no_torch_draws
from ..updates import why_not_joint

# Rows that a kernel cannot read as they are stored are converted at once, if they then take no more than this.
_MOST_CONVERTED_BYTES = 2**30
# In a trial, a kernel runs with its dropout, but no draw is as small as this.
_NEVER = 1e-30
# Predictions are traced at a batch size that no other dimension is likely to have.
_ODD_BATCH = 13


@dataclass(frozen=True, eq=False)
class Description:
    """What was learned from a probe member, which is never trained."""

    weights: Weights
    recipe: Recipe
    graphs: Graphs | None = None  # for a CPU
    spec: Spec | None = None  # for a GPU

    def check_members(self, members: Sequence[MemberState]) -> None:
        """Refuse members for which the probe's graphs do not stand."""
        check_alike([self.weights.module, *(member.module for member in members)])
        for name in self.weights.folded:
            expected = self.weights.module.get_buffer(name).cpu()
            if not all(torch.equal(member.module.get_buffer(name).cpu(), expected) for member in members):
                refuse(f"computing a constant from the buffer {name!r}, which differs between members")
        if reason := why_not_joint(members):
            raise UnsupportedByEngine(reason)
        if (kind_of(members[0].optimizer), _groups(members[0])) != (self.recipe.optimizer, self.recipe.groups):
            raise UnsupportedByEngine("members differ in their optimizers, or in which weights they train")


def is_ready(dataset: DeviceDataset, recipe: Recipe) -> bool:
    """Tell whether a kernel can read the rows as they are stored."""
    assert isinstance(dataset.x, Tensor)
    if recipe.pixels is not None:
        return dataset.x.dtype == torch.uint8
    return dataset.x.dtype == dataset.dtype and dataset.normalization is None and not dataset.on_host


def describe(job: Job) -> Description:
    """Trace a probe member. Raises ``UnsupportedByEngine`` if the kernel for the job's device cannot take it."""
    _check_settings(job)
    member = job.make_member(0)
    recipe = _recipe(job, member)
    assert isinstance(job.pool.x, Tensor)
    if not is_ready(job.pool, recipe) and job.pool.x.numel() * recipe.dtype.itemsize > _MOST_CONVERTED_BYTES:
        raise UnsupportedByEngine(f"the fused engine would need a copy of the pool in {recipe.dtype}, of over 1 GiB")
    weights = Weights(member.module, recipe.dtype)
    if job.device.type == "cuda":
        spec = Spec(chain_of(job, member), recipe, str(job.make_loss().name), job.timeline.batch_size)
        triton.check_fits(spec, job.device)
        found = Description(weights, recipe, spec=spec)
    else:
        traced = _graphs_of(job, member, weights)
        if weights.folded and (varying := _varying_buffers(job, member.module)):
            weights = Weights(member.module, recipe.dtype, varying=varying)
            traced = _graphs_of(job, member, weights)
        found = Description(weights, recipe, traced)
    found.check_members([member])
    return found


def _varying_buffers(job: Job, module: nn.Module) -> set[str]:
    """Name the floating buffers that another seed gives other values, such as random features."""
    other = job.factory.build(seeds.derive(job.sets.seeds[0], "trial"))
    pairs = zip(module.named_buffers(), other.buffers(), strict=False)
    return {name for (name, own), theirs in pairs if own.is_floating_point() and not torch.equal(own, theirs.to(own))}


def _check_settings(job: Job) -> None:
    """Refuse what can be told without running any of the user's code."""
    if job.device.type not in ("cpu", "cuda"):
        refuse(f"the device {job.device}")
    if job.pool.dtype not in (torch.float32, torch.float64) or job.config.precision == "bfloat16":
        refuse("training in bfloat16, float16 or anything else but float32 and float64")
    if not isinstance(job.pool.x, Tensor):
        refuse("inputs that are a dict of tensors")
    for augmentation in job.config.augmentations:
        if not is_built_in(augmentation):
            refuse(f"the augmentation {_name(augmentation)}")
    if job.config.mix is not None and type(job.config.mix) not in (Mixup, CutMix):
        refuse(f"the mix {_name(job.config.mix)}")
    if job.device.type == "cuda":
        if not job.forward.head.is_plain:
            refuse("ignored labels, or a label for each pixel or token, on a GPU")
        if job.make_loss().name not in LOSSES:
            refuse(f"the loss {_name(job.config.loss)} on a GPU, but only the built-in ones")
        if job.config.augmentations or job.config.mix or job.config.ema is not None:
            refuse("augment, mix or ema on a GPU")


def _name(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _recipe(job: Job, member: MemberState) -> Recipe:
    config, pool = job.config, job.pool
    pixels = None
    if job.device.type == "cpu" and isinstance(pool.x, Tensor) and pool.x.dtype == torch.uint8:
        scale, shift = (
            (part.flatten().tolist() for part in pool.scale_and_shift) if pool.scale_and_shift else ([1], [0])
        )
        pixels = tuple(zip(scale, shift, strict=True))
    return Recipe(
        dtype=pool.dtype,
        groups=_groups(member),
        group_count=len(member.optimizer.param_groups),
        optimizer=kind_of(member.optimizer),
        clip_norm=config.clip_norm,
        ema=config.ema,
        pixels=pixels,
        augmentations=tuple(Crop(a.padding) if isinstance(a, CropFlip) else Cut(a.size) for a in config.augmentations),  # type: ignore[attr-defined]
        mix=None if config.mix is None else type(config.mix).__name__.lower(),
    )


def _groups(member: MemberState) -> tuple[tuple[str, int], ...]:
    numbers = {id(p): number for number, group in enumerate(member.optimizer.param_groups) for p in group["params"]}
    trained = ((name, p) for name, p in member.module.named_parameters() if p.requires_grad and id(p) in numbers)
    return tuple((name, numbers[id(p)]) for name, p in trained)


def _batch_sizes(job: Job) -> list[int]:
    timeline = job.timeline
    return sorted({timeline.batch_size, timeline.batch_rows(min(timeline.steps, timeline.steps_per_epoch))})[::-1]


def _inputs(job: Job) -> Source:
    assert isinstance(job.pool.x, Tensor)
    return Source("x", tuple(job.pool.x.shape[1:]), torch.int64 if job.pool.has_ids else None)


@contextmanager
def _watched(job: Job, member: MemberState, loss: object = None) -> Iterator[None]:
    """Refuse a trace that changes or draws anything, since its graph stands for every step."""
    check_alike([member.module])
    check_modes(member.module)
    if has_hooks(member.module):
        refuse("a module that has a hook")
    guard = MutationGuard(job, [member], [("loss", loss)])
    buffers = {name: buffer.clone() for name, buffer in member.module.named_buffers()}
    with no_torch_draws(job.device, "forward or the loss"):
        yield
    guard.check()
    for name, buffer in member.module.named_buffers():
        if not torch.equal(buffer, buffers[name]):
            refuse(f"a forward that changes the buffer {name!r}")


def _graphs_of(job: Job, member: MemberState, weights: Weights) -> Graphs:
    loss = job.make_loss()
    labels = job.forward.head.shape_labels(job.sets.labels[:1, :1], job.pool.dtype)
    limits = tuple(float(limit) for limit in job.sets.labels.aminmax())
    target = Source("labels", tuple(labels.shape[2:]), None if labels.is_floating_point() else torch.int64, limits)  # type: ignore[arg-type]
    mix = [target._replace(name="partners"), Source("weight", None)] if job.config.mix else []

    def objective(x: Tensor, y: Tensor, *mixed: Tensor) -> Tensor:
        return loss.of_member(job.forward(member.module, x), MixedLabels(y, *mixed) if mixed else y)

    trace = partial(graphs.trace, weights, device=job.device, most_dropout=_NEVER if job.trial else 1.0)
    with _watched(job, member, loss.custom):
        training = {size: trace(objective, [_inputs(job), target, *mix], size) for size in _batch_sizes(job)}
        with evaluation_mode(member.module):
            sizes = (_ODD_BATCH,) if job.trial else (_ODD_BATCH, job.config.eval_batch_size)
            evaluations = [trace(partial(job.forward, member.module), [_inputs(job)], size) for size in sizes]
    return graphs.join(weights, training, evaluations)


def chain_of(job: Job, member: MemberState) -> Chain:
    """Give the chain of linear layers that a probe member is at every batch size, or refuse it."""
    weights = Weights(member.module, job.pool.dtype)
    arguments = weights, partial(job.forward, member.module), [_inputs(job)]
    trace = partial(graphs.trace, *arguments, device=job.device, most_dropout=_NEVER if job.trial else 1.0)
    with _watched(job, member):
        with evaluation_mode(member.module):
            evaluation, _ = trace(job.config.eval_batch_size)
        traces = [trace(size) for size in _batch_sizes(job)]
    chain, *others = {whole_chain(graph, evaluation) for graph, _ in traces}
    parameters = dict(member.module.named_parameters())
    if others or any(counters for _, counters in traces) or not chain.parameters <= parameters.keys():
        refuse("a forward on a GPU that depends on the batch's size, counts batches, or has constants as weights")
    return chain
