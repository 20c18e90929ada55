"""How members lie in memory, how much of it they take, and when it is freed."""

import gc

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import bvd_torch as bvd
from bvd_torch.training.engines.stacked import stack_tensors
from tests.support import PEAK, assert_same, blobs, measure, needs_proc, net64
from tests.training import modules

IMAGES = blobs((2, 5, 4))


@pytest.mark.parametrize("width", [4, 16])
def test_the_channels_are_laid_last_only_where_batchnorm_fills_a_vector(width):
    net = bvd.Net(lambda: bvd.models.cnn(width, 2, 3), steps=1)
    weight = measure(net, IMAGES, engine="loop", keep_modules=True).modules[0][0].weight
    assert weight.is_contiguous(memory_format=torch.channels_last) == (width == 16)


@pytest.mark.slow
@pytest.mark.parametrize("views", [False, True])
def test_channels_last_changes_only_rounding_and_spares_a_module_that_views(views):
    class Conv(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.last = nn.Conv2d(2, 3, 3), nn.Linear(18, 3)

        def forward(self, x):
            h = self.conv(x).tanh()
            return self.last(h.view(len(h), -1) if views else h.flatten(1))

    net = bvd.Net(Conv, epochs=3, batch_size=10, optimizer=lambda p: torch.optim.SGD(p, 0.05, 0.9, fused=True))
    run = measure(net, IMAGES, engine="loop", keep_modules=True)
    assert run.modules[0].conv.weight.is_contiguous() == views
    assert_same(run, measure(net, IMAGES, engine="stacked"), tolerance=1e-5)


def test_a_narrow_strided_pointwise_convolution_keeps_its_channels_first():
    def model():
        return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 8, 1, 2), nn.Flatten(), nn.Linear(48, 3))

    run = measure(bvd.Net(model, epochs=1), IMAGES, engine="loop", keep_modules=True)
    assert run.modules[0][0].weight.is_contiguous()


class Blocks(TorchFunctionMode):
    """Notes the size of each block of dense nets, and runs out of memory on one that is larger than ``most``."""

    def __init__(self, most):
        super().__init__()
        self.most = most
        self.weights = {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.baddbmm and args[1].shape[1:] == (5, 6):
            self.weights[id(args[1])] = args[1]
            if len(args[1]) > self.most:
                raise torch.OutOfMemoryError("CUDA out of memory")
        return func(*args, **(kwargs or {}))


@pytest.mark.slow
def test_running_out_of_memory_shrinks_the_block_and_goes_on():
    plan = bvd.Subsample(7, 27)
    with Blocks(most=2) as blocks:
        run = measure(net64(), plan=plan)
    assert run.engine == "stacked"
    assert list(map(len, blocks.weights.values())) == [7, 4, 2, 2, 2, 1]
    assert_same(run, measure(net64(), plan=plan))


def test_blocks_on_a_gpu_fit_its_free_memory(simulated):
    simulated.free_bytes = 1000
    with Blocks(most=4) as blocks:
        measure(net64(epochs=1), device="cuda")
    assert list(map(len, blocks.weights.values())) == [1] * 4


def test_equal_frozen_weights_are_stored_once():
    def model():
        module = modules.Two()
        nn.init.constant_(module.first.weight, 0.1)
        module.first.requires_grad_(False)
        return module

    tensors = stack_tensors([model() for _ in range(5)], share_frozen=True)
    assert tensors["first.weight"].untyped_storage().nbytes() == 36 * 4
    assert tensors["first.bias"].shape == (5, 6)
    assert_same(measure(net64(model), engine="stacked"), measure(net64(model), engine="loop"))


@pytest.mark.slow
@needs_proc
def test_more_members_cost_no_more_memory(python):
    code = """
import torch, bvd_torch as bvd
data = bvd.Data(torch.randn(100, 784), torch.arange(100) % 10, torch.randn(50, 784), torch.arange(50) % 10)
net = bvd.Net(lambda: bvd.models.mlp(784, [4096], 10), steps=1, batch_size=20)
for members in (4, 36):
    assert bvd.measure(net, data, bvd.Subsample(members, 20), device="cpu", progress=False).engine == "stacked"
    print(peak())
"""
    few, many = map(int, python(PEAK + code).split())
    # 32 more members would hold 0.42 GB of weights alone; the allowance is for the allocator's slack.
    assert many < 4e9
    assert many - few < 0.2e9


@pytest.mark.parametrize("engine", ["loop", "stacked", pytest.param("fused", marks=pytest.mark.slow)])
def test_a_finished_block_is_freed_without_the_garbage_collector(engine):
    """It runs by the count of objects and not their size, so cycles would keep gigabytes of weights."""

    net = net64()
    measure(net, engine=engine)  # first imports leave cycles of their own
    gc.disable()
    try:
        gc.collect(0)  # so that the youngest generation holds only what follows
        assert measure(net, engine=engine).engine == engine
        kinds = [type(thing).__name__ for thing in gc.get_objects(0)]
    finally:
        gc.enable()
    assert [kind for kind in kinds if kind.endswith(("Runner", "Lane", "Kernel"))] == []
