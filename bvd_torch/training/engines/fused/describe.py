"""From a job and its members to the ``Spec`` that they share, or to the reason why there is none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ....fused.chain import Chain
from ....fused.coefficients import kind_of
from ....fused.spec import LOSSES, Spec
from ....fused.tracing import confirm, recognise
from ...checks.modules import check_plain, has_hooks
from ...checks.mutation_guard import MutationGuard
from ...checks.optimizers import why_not_joint
from ...device_dataset import DeviceDataset
from ...errors import UnsupportedByEngine
from ...factory import MemberState
from ...job import Job

# Rows that are stored in another type, such as uint8 images, are converted at once if they then take no more.
_MOST_CONVERTED_BYTES = 2**30


def row_shape(job: Job) -> tuple[int, ...]:
    assert isinstance(job.pool.x, Tensor)
    return tuple(job.pool.x.shape[1:])


def is_matrix(dataset: DeviceDataset) -> bool:
    """Whether the rows are one tensor of numbers in memory."""
    return type(dataset) is DeviceDataset and isinstance(dataset.x, Tensor) and not dataset.has_ids


def is_ready(dataset: DeviceDataset) -> bool:
    """Whether a kernel can read the rows as they are stored."""
    x = dataset.x
    return isinstance(x, Tensor) and x.dtype == dataset.dtype and dataset.normalization is None and not dataset.on_host


def why_not_these_settings(job: Job) -> str | None:
    """What can be told without running any of the user's code."""
    pool = job.pool
    if job.device.type not in ("cpu", "cuda"):
        return f"it needs a CPU or CUDA, but the device is {job.device}"
    if pool.dtype not in (torch.float32, torch.float64) or job.config.precision == "bfloat16":
        return "it computes in float32 or float64"
    if job.make_loss().name not in LOSSES:
        return "the loss is not a built-in one, with one target that counts in each row"
    if job.config.augment is not None:
        return "it does not augment"
    if not is_matrix(pool):
        return "the inputs are not one tensor of numbers in memory"
    assert isinstance(pool.x, Tensor)
    if not is_ready(pool) and pool.x.numel() * pool.dtype.itemsize > _MOST_CONVERTED_BYTES:
        return f"the pool is too large to hold on the device in {pool.dtype}"
    return None


def examine(job: Job, member: MemberState) -> Chain:
    """The chain of a probe member, after the checks that are too slow to make of every member."""
    _check_no_hooks(member.module)
    timeline = job.timeline
    batch_sizes = {1, timeline.batch_size, timeline.size % timeline.batch_size or 1}
    batch_sizes.add(min(job.config.eval_batch_size, timeline.size))
    guard = MutationGuard(job, [member])
    chain = recognise(member.module, row_shape(job), batch_sizes)
    guard.check()
    confirm(member.module, chain, row_shape(job))
    guard.check()
    return chain


def describe(job: Job, members: Sequence[MemberState]) -> tuple[Spec, Chain]:
    """Every member's ``forward`` is followed, in training and in evaluation mode."""
    found = set()
    for member in members:
        _check_no_hooks(member.module)
        chain = recognise(member.module, row_shape(job))
        found.add((_spec(job, member, chain), chain))
    if len(found) > 1:
        raise UnsupportedByEngine("members differ in their layers, or in which of them are trained")
    if reason := why_not_joint(members):
        raise UnsupportedByEngine(reason)
    return found.pop()


def _check_no_hooks(module: nn.Module) -> None:
    check_plain(module)
    if has_hooks(module):
        raise UnsupportedByEngine("the module has a hook")


def _spec(job: Job, member: MemberState, chain: Chain) -> Spec:
    numbers = {id(p): number for number, group in enumerate(member.optimizer.param_groups) for p in group["params"]}
    groups = {name: numbers.get(id(p)) for name, p in member.module.named_parameters() if p.requires_grad}
    layers = tuple(
        replace(layer, weight_group=groups.get(weight), bias_group=groups.get(bias or ""))
        for layer, (weight, bias) in zip(chain.layers, chain.names, strict=True)
    )
    loss = job.make_loss().name
    assert loss is not None
    return Spec(
        layers=layers,
        loss=loss,
        optimizer=kind_of(member.optimizer),
        batch_size=job.timeline.batch_size,
        dtype=job.pool.dtype,
        clip_norm=job.config.clip_norm,
        input_dropout=chain.input_dropout,
    )
