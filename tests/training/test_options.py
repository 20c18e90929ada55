"""Augmentation, precision, layout, checkpoints and memory."""

import gc
from dataclasses import replace
from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bvd_torch as bvd
from bvd_torch.training import device_dataset, job
from bvd_torch.training.engines import stacked
from tests.support import PEAK, assert_same, blobs, measure, needs_proc, net64, sgd, small_mlp, tokens
from tests.training import modules

IMAGES = blobs((2, 5, 4))


def flat():
    return bvd.models.mlp(40, [5], 3)


def test_the_draws_are_exactly_the_crops_and_their_mirror_images():
    image, setting = torch.randn(2, 5, 4), bvd.CropFlip(padding=1)
    draws = torch.arange(setting.variants(4, 5)).view(2, 9)
    found = setting.apply(image.expand(2, 9, -1, -1, -1), draws).flatten(0, 1)
    crops = [F.pad(image, [1] * 4)[:, y : y + 5, x : x + 4] for y, x in product(range(3), repeat=2)]
    assert sorted(found.tolist()) == sorted(crop.tolist() for crop in crops + [crop.flip(-1) for crop in crops])
    assert bvd.CropFlip(1, flip=False).variants(4, 5) == 9


@pytest.mark.parametrize("change", [bvd.CropFlip(1), lambda x: x + torch.randn_like(x)])
def test_augmentation_is_each_members_own_under_every_engine(change):
    def same_start():
        torch.manual_seed(0)
        return flat()

    net = net64(flat, augment=change, block_size=3)
    assert_same(measure(net, IMAGES, engine="stacked"), measure(net, IMAGES, engine="loop"))
    twins = net64(same_start, batch_size=60)
    plain = measure(twins, IMAGES, bvd.Fixed(2)).outputs
    changed = measure(replace(twins, augment=change), IMAGES, bvd.Fixed(2), keep_modules=True)
    assert torch.allclose(plain[0], plain[1]) and not torch.allclose(*changed.outputs)
    torch.testing.assert_close(changed.modules[1](IMAGES.x_eval), changed.outputs[1])


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (small_mlp, blobs()),
        (lambda: nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 3)), blobs()),
        (lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(18, 3)), IMAGES),
        (modules.Transformer, tokens()),
    ],
)
def test_bfloat16(model, data):
    net = bvd.Net(model, epochs=2, batch_size=10, optimizer=lambda p: torch.optim.SGD(p, 0.05), precision="bfloat16")
    run, reference = measure(net, data, keep_modules=True), measure(net, data, engine="loop")
    exact = measure(replace(net, precision="float32"), data)
    assert run.engine == "stacked", run.passed_over
    for outputs in (run.outputs, reference.outputs):
        assert outputs.dtype == torch.float32 and torch.equal(outputs, outputs.bfloat16().float())
        assert 1e-4 < (outputs - exact.outputs).abs().max() < 0.05
    assert next(run.modules[0].parameters()).dtype == torch.float32


def test_the_callers_arithmetic_is_overruled_and_restored():
    seen = set()
    model = modules.two(middle=lambda self, h: seen.add(torch.backends.mkldnn.matmul.fp32_precision) or h)
    before = torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        measure(bvd.Net(model, epochs=1, precision="tf32"), engine="loop")
        assert seen == {"ieee"} and torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before


@pytest.mark.parametrize("shape", [(1, 3), (3, 1, 1)])
def test_outputs_may_keep_axes_of_length_one(shape):
    assert_same(measure(net64(lambda: nn.Sequential(small_mlp(), nn.Unflatten(1, shape)))), measure(net64()))


@pytest.mark.parametrize("width", [4, 16])
def test_the_channels_are_laid_last_only_where_batchnorm_fills_a_vector(width):
    net = bvd.Net(lambda: bvd.models.cnn(width, 2, 3), steps=1)
    weight = measure(net, IMAGES, engine="loop", keep_modules=True).modules[0][0].weight
    assert weight.is_contiguous(memory_format=torch.channels_last) == (width == 16)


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


@pytest.mark.parametrize("engine", ["loop", "stacked"])
def test_a_checkpoint_is_the_run_that_stops_there(engine):
    always_dropping = modules.two(
        modules.setting("norm", lambda s: nn.BatchNorm1d(6)), lambda s, h: F.dropout(s.norm(h))
    )
    net = net64(always_dropping, engine=engine)
    run = measure(replace(net, checkpoints=[2, 1]))
    assert run.epochs == (1, 2, 3)
    for epoch in run.epochs:
        assert_same(run.at(epoch), measure(replace(net, epochs=epoch)), tolerance=0)
    with pytest.raises(ValueError, match=r"checkpoints \[1, 2, 3\], not 5"):
        run.at(5)


def test_a_pool_too_large_for_the_device_is_fed_in_batches(monkeypatch):
    net = net64(flat, augment=bvd.CropFlip(1))
    reference, on_host = measure(net, IMAGES), []
    monkeypatch.setattr(job, "free_bytes", lambda device: 1000)
    monkeypatch.setattr(device_dataset, "free_bytes", lambda device: 1000)
    start = stacked.StackedEngine.start

    def noting(engine, block):
        on_host.append(block.job.pool.on_host)
        return start(engine, block)

    monkeypatch.setattr(stacked.StackedEngine, "start", noting)
    assert_same(measure(net, IMAGES), reference)
    assert on_host == [True] * 4


def test_running_out_of_memory_shrinks_the_block_and_goes_on(monkeypatch):
    tried, start = [], stacked.StackedEngine.start

    def cramped(engine, block):
        tried.append(len(block))
        if len(block) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return start(engine, block)

    plan = bvd.Subsample(7, 27)
    reference = measure(net64(), plan=plan)
    monkeypatch.setattr(stacked.StackedEngine, "start", cramped)
    run = measure(net64(), plan=plan)
    assert run.engine == "stacked" and tried == [7, 4, 2, 2, 2, 1]
    assert_same(run, reference)


def test_equal_frozen_weights_are_stored_once():
    from bvd_torch.training.engines.vmap import StackedTensors

    def model():
        module = modules.Two()
        nn.init.constant_(module.first.weight, 0.1)
        module.first.requires_grad_(False)
        return module

    stack = StackedTensors([model() for _ in range(5)], torch.device("cpu"))
    assert stack.common == {"first.weight"} and stack.tensors["first.weight"].untyped_storage().nbytes() == 36 * 4
    assert_same(measure(net64(model, optimizer=sgd), engine="stacked"), measure(net64(model), engine="loop"))


@needs_proc
def test_more_members_cost_no_more_memory(python):
    code = """
import torch, bvd_torch as bvd
data = bvd.Data(torch.randn(100, 784), torch.arange(100) % 10, torch.randn(50, 784), torch.arange(50) % 10)
net = bvd.Net(lambda: bvd.models.mlp(784, [4096], 10), steps=1, batch_size=20)
for members in (20, 200):
    assert bvd.measure(net, data, bvd.Subsample(members, 20), device="cpu", progress=False).engine == "stacked"
    print(peak())
"""
    few, many = map(int, python(PEAK + code).split())
    # 180 more members would hold 2.3 GB of weights alone; the allowance is for the allocator's slack.
    assert many < 4e9 and many - few < 0.2e9


@pytest.mark.parametrize("engine", ["loop", "stacked", "fused"])
def test_a_finished_block_is_freed_without_the_garbage_collector(engine):
    """It runs by the count of objects and not their size, so cycles would keep gigabytes of weights."""

    def alive():
        return sum(type(thing).__name__.endswith(("Runner", "Kernel")) for thing in gc.get_objects())

    net = net64(small_mlp, optimizer=sgd)
    measure(net, engine=engine)  # first imports leave cycles of their own
    gc.collect()
    before = alive()
    gc.disable()
    try:
        assert measure(net, engine=engine).engine == engine
        assert alive() == before
    finally:
        gc.enable()


@pytest.mark.cuda
def test_bfloat16_is_refused_where_a_gpu_would_emulate_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    with pytest.raises(ValueError, match="would emulate it"):
        measure(bvd.Net(lambda: nn.Linear(6, 3), epochs=1, precision="bfloat16"), device="cuda")
