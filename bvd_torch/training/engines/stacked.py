"""The stacked engine: one batched step for a whole block of members."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..._utils import seeds
from ..factory import tensors_of
from ..job import Block, Job, block_size
from .cuda_graphs import on_side_streams, side_stream
from .dense import DenseEnsemble, as_dense, is_dense
from .guards import check_alike, check_modes
from .lanes import Lane, LaneRunner
from .protocol import Prepared
from .trial import check_against_loop
from .updates import check_no_views, is_joint
from .vmap import VmapEnsemble


def prepare(job: Job) -> Prepared:
    member = job.make_member(0)
    check_alike([member.module])
    # A dense net with a built-in loss and a joint update is exact by construction. Anything else must be shown to be.
    if not (is_joint([member]) and is_dense(member.module, job.pool) and job.make_loss().name is not None):
        check_modes(member.module)
        check_against_loop(job, start)
    return Prepared("stacked", block_size(job), start)


def start(block: Block) -> LaneRunner:
    job = block.job
    stream = side_stream(job.device)
    with on_side_streams(stream):
        members = [job.make_member(number) for number in block.members]
        modules = [member.module for member in members]
        check_alike(modules)
        joint = is_joint(members)
        if not joint:
            for member in members:
                check_no_views(member)
        tensors = stack_tensors(modules, share_frozen=joint)  # a member's own optimizer might write to frozen ones
        dense = as_dense(job, modules[0])
        ensemble = (
            VmapEnsemble(job, modules[0], tensors) if dense is None else DenseEnsemble(job, dense, modules, tensors)
        )
        lane = Lane(block, stream, members, tensors, ensemble, joint=joint)
        seeds.seed_everything(job.forward_seed(block.members.start), job.device)
        return LaneRunner(job, [lane], user_code=dense is None or not joint or lane.loss.custom is not None)


def stack_tensors(modules: Sequence[nn.Module], *, share_frozen: bool) -> dict[str, Tensor]:
    """Stack each parameter and buffer as ``(members, ...)``, and make the modules' own tensors views of the result.

    With ``share_frozen``, a frozen parameter that is equal in all members, as a pretrained net's are, is stored once
    and has no axis of members.
    """
    members = [tensors_of(module) for module in modules]
    stacked = {}
    for name, first in members[0].items():
        own = [tensors[name] for tensors in members]
        frozen = isinstance(first, nn.Parameter) and not first.requires_grad
        if share_frozen and frozen and all(torch.equal(first, other) for other in own[1:]):
            stacked[name] = first.detach().clone()
        else:
            stacked[name] = torch.stack([t.detach() for t in own]).contiguous().requires_grad_(first.requires_grad)
        for tensor, view in zip(own, stacked[name].detach().expand(len(own), *first.shape).unbind(), strict=True):
            tensor.data = view
    return stacked
