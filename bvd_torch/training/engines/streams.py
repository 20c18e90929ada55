"""The streams engine: each member's own step in a CUDA graph, several members side by side.

A small net leaves most of a GPU idle. Stacking fills it, but turns convolutions into grouped ones and cannot
take recurrent layers; streams fill it with the module's usual kernels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..._utils.refusal import UnsupportedByEngine
from ...data.features import Inputs, map_inputs
from ..augment import MixedLabels
from ..factory import tensors_of
from ..forward import Forward
from ..job import Block, Job, block_size
from ..losses import Loss
from .cuda_graphs import on_side_streams, side_stream
from .guards import check_plain, refused_by_torch
from .lanes import Lane, LaneRunner
from .loop import prefers_channels_last
from .protocol import Prepared
from .updates import Gradients, is_joint

# torch hands out streams from a pool of 32, and two members on one stream would take turns.
MOST_MEMBERS = 24


def prepare(job: Job) -> Prepared:
    if job.device.type != "cuda":
        raise UnsupportedByEngine(f"the streams engine needs CUDA, but the device is {job.device}")
    return Prepared("streams", block_size(job, MOST_MEMBERS), partial(start, channels_last=prefers_channels_last(job)))


def start(block: Block, channels_last: bool) -> LaneRunner:
    job = block.job
    lanes = []
    generators = []
    for number in block.members:
        stream = side_stream(job.device)
        generators.append(torch.Generator(job.device).manual_seed(job.forward_seed(number)))
        with on_side_streams(stream):
            member = job.make_member(number, channels_last=channels_last)
            module = member.module
            check_plain(module)
            lane = Lane(
                Block(job, range(number, number + 1)),
                stream,
                [member],
                tensors_of(module),
                _OneMember(job.forward, module),
                joint=is_joint([member]),
                around_step=partial(_drawing_from, generators[-1], cudnn=not _has_recurrent_dropout(module)),
            )
        lanes.append(lane)
    return LaneRunner(job, lanes, generators=generators)


@dataclass
class _OneMember:
    """An ``Ensemble`` of one module, which is called as the loop calls it."""

    forward: Forward
    template: nn.Module

    def _call(self, x: Inputs) -> Tensor:
        return self.forward(self.template, map_inputs(lambda tensor: tensor[0], x))

    def outputs(self, x: Inputs) -> Tensor:
        return self._call(x)[None]

    def losses_and_gradients(
        self, x: Inputs, labels: Tensor | MixedLabels, loss: Loss, parameters: Sequence[Tensor]
    ) -> tuple[Tensor, Gradients]:
        value = loss.of_member(self._call(x), labels[0])
        with refused_by_torch():
            return value.detach(), torch.autograd.grad(value, parameters, allow_unused=True)


def _has_recurrent_dropout(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.RNNBase) and layer.dropout and layer.num_layers > 1 for layer in module.modules())


@contextmanager
def _drawing_from(generator: torch.Generator, *, cudnn: bool) -> Iterator[None]:
    """Draw from this generator, as graphs that share a generator's state could draw the same dropout.

    cuDNN keeps one state of its own for recurrent dropout, which graphs would race for and reseeding frees. Without
    ``cudnn``, torch's own recurrent kernels draw from the generator.
    """
    default = torch.cuda.default_generators[generator.device.index]
    state = default.graphsafe_get_state()
    enabled = torch.backends.cudnn.enabled
    default.graphsafe_set_state(generator)
    torch.backends.cudnn.enabled = enabled and cudnn  # cudnn.flags would reset the TF32 switches
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled
        default.graphsafe_set_state(state)
