"""What the CPU kernel promises whatever the net: accuracy, independence, and no access outside its arrays."""

import ctypes
import mmap
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim

import bvd_torch as bvd
from bvd_torch.fused import graphs
from bvd_torch.fused.coefficients import Coefficients
from bvd_torch.fused.cpu import kernel as cpu
from bvd_torch.fused.cpu import program
from bvd_torch.fused.cpu.planning import Programs, programs_of
from bvd_torch.fused.cpu.values import native_target, processor
from bvd_torch.fused.kernel import Recipe, Steps, TrainingSets
from bvd_torch.fused.tracing import Weights
from tests.fused import test_operations
from tests.fused.examples import EXAMPLES
from tests.fused.test_operations import _in_float64  # noqa: F401
from tests.support import blobs, measure, net64

pytestmark = test_operations.pytestmark
CPU = torch.device("cpu")


class Scaled(nn.Module):
    """It gives ``function(x * weight)``, and its loss has the gradient that the output has for each weight."""

    def __init__(self, function, shape, dtype):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.ones(shape, dtype=dtype))

    def forward(self, x):
        return self.function(x * self.weight)


def kernel_of(function, x, batch=1, members=1):
    module = Scaled(function, x.shape[1:], x.dtype)
    weights = Weights(module, x.dtype)
    inputs, labels = graphs.Source("x", tuple(x.shape[1:])), graphs.Source("labels", ())
    training = {batch: graphs.trace(weights, lambda x, y: module(x).sum() + y.sum(), [inputs, labels], batch, CPU)}
    module.eval()
    traced = graphs.join(weights, training, [graphs.trace(weights, module, [inputs], 3, CPU)])
    programs = Programs(traced, Recipe(x.dtype, (("weight", 0),), 1, "sgd"), native_target(x.dtype.itemsize))
    rows = torch.arange(len(x)).expand(members, -1)
    sets = TrainingSets(x.flatten(1), rows, torch.zeros(rows.shape), tuple(range(members)))
    tensors = {"weight": module.weight.detach(), **weights.constants}
    kernel = cpu.CpuKernel(programs, {name: tensor.shape for name, tensor in tensors.items()}, sets)
    for name, view in kernel.tensors().items():
        view.copy_(tensors.get(name, view))
    return kernel


def one_step(positions, first=0, members=1):
    """It subtracts the gradient."""
    coefficients = torch.tensor([[Coefficients(0, 0, 1, 1)]], dtype=torch.float64)
    return Steps(first, torch.tensor([0, len(positions)]), lambda _: positions, coefficients, (True,) * members)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.slow
def test_functions_over_the_whole_line(dtype):
    magnitudes = torch.cat([torch.logspace(-20, 12, 300), torch.linspace(0, 15, 700), torch.tensor([torch.nan])])
    x = torch.cat([magnitudes, -magnitudes]).to(dtype)[:, None]
    eps = torch.finfo(dtype).eps
    for function in (
        nn.ReLU(),
        nn.Tanh(),
        nn.Sigmoid(),
        nn.GELU(),
        nn.GELU("tanh"),
        nn.SiLU(),
        nn.Softplus(),
        torch.log,
    ):
        found = kernel_of(function, x).predict(x, torch.arange(len(x))[None])[0]
        torch.testing.assert_close(found.double(), function(x.double()), rtol=8 * eps, atol=8 * eps, equal_nan=True)


def masks_of(dropout, shape, step=0):
    """A step on one-hot rows leaves each row's mask in its own part of the weight."""
    rows = torch.arange(shape[0])
    x = torch.eye(shape[0]).view(shape[0], shape[0], *[1] * (len(shape) - 1)).expand(-1, *shape).contiguous()
    kernel = kernel_of(dropout, x, len(x), members=2)
    kernel.run(one_step(rows, step, members=2))
    return 1 - kernel.tensors()["weight"].flatten(0, 1)


def test_dropout_has_its_rate_and_is_independent_between_members_steps_rows_layers_and_units():
    units, p = 500, 0.3
    masks = torch.cat([masks_of(nn.Dropout(p), (11, units), step) for step in range(3)])
    assert masks.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert (masks == 0).double().mean() == pytest.approx(p, abs=4 * (p * (1 - p) / masks.numel()) ** 0.5)
    assert masks.corrcoef().fill_diagonal_(0).abs().max() < 5 / units**0.5
    neighbours = torch.stack([masks[:, 1:].flatten(), masks[:, :-1].flatten()])
    assert neighbours.corrcoef()[0, 1].abs() < 4 / masks.numel() ** 0.5
    twice = masks_of(nn.Sequential(nn.Dropout(p), nn.Dropout(p)), (11, units))
    assert (twice != 0).double().mean() == pytest.approx((1 - p) ** 2, abs=0.02)


def test_dropout_of_channels_takes_whole_channels():
    masks = masks_of(nn.Dropout2d(0.5), (70, 2, 3)).flatten(1)
    assert torch.equal(masks, masks[:, :1].expand_as(masks))
    assert masks.unique().tolist() == [0, 2]
    assert masks.mean() == pytest.approx(1, abs=4 / len(masks) ** 0.5)


@pytest.mark.slow
def test_dropout_in_the_first_linear_layers_has_its_rate_too():
    def model():
        module = nn.Sequential(nn.Dropout(0.3), nn.Linear(200, 200), nn.Dropout(0.3))
        nn.init.eye_(module[1].weight), nn.init.zeros_(module[1].bias)
        return module

    x = torch.ones(60, 200)
    data = bvd.Data(x[:50], 0 * x[:50], x[50:], 0 * x[50:])
    run = measure(net64(model, epochs=1, optimizer=partial(optim.SGD, lr=0)), data, engine="fused")
    assert run.outputs.eq(1).all()
    assert (run.history * 0.7**4 / 200).mean() == pytest.approx(0.7**2, abs=0.02)


@pytest.mark.slow
def test_a_result_depends_on_neither_threads_nor_calls_nor_other_members(threads):
    def model():
        layers = nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.Dropout(0.3), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(6, 3))

    threads(1)
    whole = measure(net64(model, augment=bvd.CropFlip(1)), blobs((2, 3)), bvd.Subsample(5, 27), "fused")
    threads(3)
    net = net64(model, augment=bvd.CropFlip(1), checkpoints=[1, 2], block_size=3)
    assert torch.equal(measure(net, blobs((2, 3)), engine="fused").outputs, whole.outputs[:4])


@pytest.mark.slow
def test_a_member_that_diverges_leaves_nothing_to_the_next_on_its_thread(threads):
    threads(1)
    kernel = kernel_of(
        nn.Sequential(nn.Tanh(), nn.LayerNorm(4, elementwise_affine=False), nn.ReLU()), torch.randn(5, 4), 5, members=2
    )
    kernel.tensors()["weight"][0] = torch.nan
    losses = kernel.run(one_step(torch.arange(5), members=2))
    assert losses.isnan().flatten().tolist() == [True, False]
    assert kernel.tensors()["weight"][1].isfinite().all()


@pytest.mark.slow
def test_subnormals_are_zero_in_the_kernel_alone():
    x = torch.tensor([[1e-20]], dtype=torch.float32)
    found = kernel_of(torch.square, x).predict(x, torch.zeros(1, 1, dtype=torch.long))
    assert (x * x).item() > 0
    assert found.item() == (0 if "x86" in processor()[0] else (x * x).item())


def test_indices_out_of_range_are_refused():
    x = torch.randn(20, 3)
    kernel = kernel_of(torch.tanh, x, 2)
    for wrong in (-1, 20):
        with pytest.raises(IndexError, match=r"rows must lie in \[0, 20\)"):
            kernel.predict(x, torch.full((1, 1), wrong))
        with pytest.raises(IndexError, match="positions must lie in"):
            kernel.run(one_step(torch.tensor([0, wrong])))
    with pytest.raises(ValueError, match="takes 3 inputs"):
        kernel.predict(x[:, :2], torch.zeros(1, 1, dtype=torch.long))


def test_a_token_id_out_of_range_reads_nothing_and_gets_torchs_error():
    x = torch.randint(7, (80, 5))
    x[-1, -1] = 10**6
    net = net64(lambda: nn.Sequential(nn.Embedding(7, 2), nn.Flatten(), nn.Linear(10, 3)), epochs=1)
    data = bvd.Data(x[:60], x[:60, 0] % 3, x[60:], x[60:, 0] % 3)
    with pytest.raises(ValueError, match="an id that is out of its range"):
        measure(net, data, engine="fused")
    x[-1, -1] = 2**53 + 1
    with pytest.raises(ValueError, match="cannot hold exactly"):
        measure(net, bvd.Data(x[:60], x[:60, 0] % 3, x[60:], x[60:, 0] % 3), engine="fused")


@pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.slow
def test_no_access_leaves_an_array(monkeypatch, at_end):
    """Every array of a call, and every buffer in the working memory, lies against a page that cannot be touched."""
    libc = ctypes.CDLL(None)
    page = mmap.PAGESIZE
    closed = set()

    def protect(address):
        assert libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(page), 0) == 0

    def fenced(array):
        inner = -(-array.nbytes // page) * page
        memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
        protect(memory.ctypes.data), protect(memory.ctypes.data + page + inner)
        start = page + at_end * (inner - array.nbytes)
        twin = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        twin[...] = array
        return twin

    def allocate(plan):
        """Buffers of all programs start at multiples of one step, so that the pages between them stay free."""
        step = 2**17
        assert plan.layout.changing < step // 2
        for number, buffer in enumerate(plan._buffers, 1):
            size = buffer.size - program.STAGGER_LINES * plan.target.line
            assert size <= step - 2 * page // 8
            buffer.start = (number + 1) * step - page // 8 - size if at_end else number * step
            closed.update([number * step * 8 - page, (number + 1) * step * 8 - page])
        return (len(plan._buffers) + 1) * step

    def call_now(instruction, target, call, real=cpu.call_now):
        working = np.frombuffer(mmap.mmap(-1, call.working.nbytes), np.float64)
        for offset in (offset for offset in closed if offset < working.nbytes):
            protect(working.ctypes.data + offset)
        arrays = {name: field for name, field in call._asdict().items() if isinstance(field, np.ndarray)}
        twins = {name: fenced(array) for name, array in arrays.items() if name != "working"}
        real(instruction, target, call._replace(**twins, working=working))
        for name in ("state", "out", "cursor"):
            np.copyto(arrays[name], twins[name])

    checked_rows = cpu.CpuKernel._checked_rows
    monkeypatch.setattr(cpu.CpuKernel, "_checked_rows", lambda *given: tuple(map(fenced, checked_rows(*given))))
    monkeypatch.setattr(program.Plan, "_allocate", allocate)
    monkeypatch.setattr(cpu, "call_now", call_now)
    programs_of.cache_clear()
    try:
        for name in (
            "Winograd",
            "wide convolution",
            "depthwise convolution",
            "BatchNorm",
            "max pools",
            "embeddings",
            "encoder",
        ):
            test_operations.test_an_operation(name)
        recipe = {"augment": [bvd.CropFlip(9), bvd.Cutout(9)], "mix": bvd.CutMix()}
        test_operations.assert_trains_as_the_loop(
            net64(EXAMPLES["softmax"].build, epochs=1, **recipe), blobs((4, 7, 6))
        )
        for number in range(5):
            test_operations.assert_trains_as_the_loop(*test_operations.random_mlp(number))
    finally:
        programs_of.cache_clear()
