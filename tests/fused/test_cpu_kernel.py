"""The CPU kernel against autograd and torch's optimizers."""

import copy
import ctypes
import mmap
import sys
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

from bvd_torch.fused.coefficients import OptimizerSteps, kind_of
from bvd_torch.fused.cpu import kernel as cpu
from bvd_torch.fused.cpu.target import Target, processor, vector_registers
from bvd_torch.fused.spec import ACTIVATIONS, LOSSES, Coefficients, Layer, Spec, Steps, TrainingSets

FUNCTIONS = {
    "identity": lambda h: h,
    "relu": F.relu,
    "leaky_relu": partial(F.leaky_relu, negative_slope=0.2),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
SUMS = {
    "cross_entropy": partial(F.cross_entropy, reduction="sum"),
    "squared": partial(F.mse_loss, reduction="sum"),
    "binary_cross_entropy": partial(F.binary_cross_entropy_with_logits, reduction="sum"),
    "poisson": partial(F.poisson_nll_loss, reduction="sum"),
    "gaussian_nll": lambda z, y: F.gaussian_nll_loss(z.chunk(2, 1)[0], y, z.chunk(2, 1)[1].exp(), reduction="sum"),
}
OPTIMIZERS = [
    partial(optim.SGD, lr=0.01),
    partial(optim.SGD, lr=0.01, momentum=0.9, dampening=0.3, weight_decay=0.1),
    partial(optim.SGD, lr=0.01, momentum=0.8, nesterov=True),
    partial(optim.Adam, lr=0.01, eps=1e-3, weight_decay=0.1),
    partial(optim.AdamW, lr=0.01, eps=1e-3, betas=(0.7, 0.9)),
]
MEMBERS, SIZE = 2, 11


def training_sets(spec, members=MEMBERS):
    outputs = spec.layers[-1].outputs
    if spec.loss == "cross_entropy":
        labels = torch.randint(outputs, (members, SIZE))
    else:
        labels = torch.rand(members, SIZE, outputs // (1 + (spec.loss == "gaussian_nll")), dtype=spec.dtype)
    x = torch.randn(20, spec.layers[0].inputs, dtype=spec.dtype)
    return TrainingSets(x, torch.randint(20, (members, SIZE)), labels, tuple(range(members)))


def steps_of(batches, coefficients=Coefficients(0, 0, 1, 0.1), first=0, active=(True,) * MEMBERS):  # noqa: B008
    bounds = torch.tensor([0, *map(len, batches)]).cumsum(0)
    table = torch.tensor(coefficients, dtype=torch.float64).expand(
        len(batches), -1 if np.ndim(coefficients) > 1 else 1, -1
    )
    return Steps(first, bounds, lambda _: torch.cat(batches).int(), table, active)


def random_kernel(spec, sets):
    kernel = cpu.CpuKernel(spec, sets)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in kernel.tensors().items():
        if name.endswith(("weight", "bias")):
            tensor.copy_(torch.randn(tensor.shape, generator=generator) / (1 + tensor.shape[-1]) ** 0.5)
    return kernel


def chain_of(*widths, activation="relu", **options):
    hidden = [Layer(*pair, activation=activation, **options) for pair in pairwise(widths[:-1])]
    return (*hidden, Layer(*widths[-2:]))


def assert_matches_torch(spec, make_optimizer, sets, tolerance):
    kernel = random_kernel(spec, sets)
    tensors = kernel.tensors()
    batches = [torch.randint(SIZE, (rows,)) for rows in (spec.batch_size, 1 + spec.batch_size // 3, spec.batch_size)]
    groups = {
        f"{i}.{role}": getattr(layer, f"{role}_group")
        for i, layer in enumerate(spec.layers)
        for role in ("weight", "bias")
    }
    expected = []
    for member in range(MEMBERS):
        own = {name: tensors[name][member].double().clone().requires_grad_() for name in groups}
        grouped = [[own[name] for name in groups if groups[name] == group] for group in (0, 1)]
        optimizer = make_optimizer([{"params": grouped[0]}, {"params": grouped[1], "lr": 0.003}])

        def forward(h, own=own):
            for i, layer in enumerate(spec.layers):
                h = FUNCTIONS[layer.activation](F.linear(h, own[f"{i}.weight"], own[f"{i}.bias"]))
            return h

        losses = []
        for batch in batches:
            optimizer.zero_grad()
            labels = sets.labels[member, batch]
            outputs = forward(sets.x[sets.rows[member, batch]].double())
            losses.append(SUMS[spec.loss](outputs, labels.double() if labels.ndim > 1 else labels) / len(batch))
            losses[-1].backward()
            if spec.clip_norm:
                nn.utils.clip_grad_norm_(grouped[0] + grouped[1], spec.clip_norm)
            optimizer.step()
        expected.append({"losses": torch.stack(losses), "outputs": forward(sets.x.double()), **own})
    follower = OptimizerSteps(optimizer)
    losses = kernel.run(steps_of(batches, [follower.next() for _ in batches]))
    found = {"losses": losses, "outputs": kernel.predict(sets.x, torch.arange(20).expand(MEMBERS, -1)), **tensors}
    for name in expected[0]:
        wanted = torch.stack([of_member[name] for of_member in expected]).detach()
        torch.testing.assert_close(
            found[name].double(), wanted, rtol=tolerance, atol=tolerance, msg=lambda m: f"{spec}: {m}"
        )


def random_spec(number, dtype):
    draws = np.random.default_rng(number)
    widths = draws.choice([1, 2, 3, 7, 16, 17, 33, 50, 64, 85, 128], draws.integers(2, 5)).tolist()
    loss = LOSSES[number % len(LOSSES)]
    widths[-1] += widths[-1] % 2 if loss == "gaussian_nll" else 0
    layers = [
        Layer(*pair, *draws.choice([0, 0, 1, None], 2), ACTIVATIONS[(number + depth) % len(ACTIVATIONS)], 0.2)
        for depth, pair in enumerate(pairwise(widths))
    ]
    make_optimizer = OPTIMIZERS[draws.integers(len(OPTIMIZERS))]
    optimizer = kind_of(make_optimizer([nn.Parameter()]))
    batch_size = int(draws.choice([1, 5, 16, 37, 129, 300]))
    return Spec(tuple(layers), loss, optimizer, batch_size, dtype, draws.choice([None, None, 0.5])), make_optimizer


@pytest.mark.parametrize(
    ("dtype", "registers"),
    [(torch.float64, None), (torch.float32, None), (torch.float32, (32, 16)), (torch.float64, (16, 32))],
    ids=["float64", "float32", "AVX2", "NEON"],
)
def test_random_nets_losses_and_optimizers(monkeypatch, dtype, registers):
    target = Target(dtype.itemsize, *(registers or vector_registers()))
    monkeypatch.setattr(cpu, "native_target", lambda _: target)
    for number in range(40):
        spec, make_optimizer = random_spec(number, dtype)
        assert_matches_torch(spec, make_optimizer, training_sets(spec), 1e-11 if dtype == torch.float64 else 1e-4)


def test_sums_that_are_taken_in_parts():
    spec = Spec(chain_of(385, 770, 400, 3), "cross_entropy", "sgd", 9, torch.float64)
    assert_matches_torch(spec, OPTIMIZERS[1], training_sets(spec), 1e-11)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_over_the_whole_line(name, dtype):
    magnitudes = torch.cat([torch.logspace(-20, 12, 300), torch.linspace(0, 15, 700), torch.tensor([torch.nan])])
    x = torch.cat([magnitudes, -magnitudes]).to(dtype)[:, None]
    spec = Spec((Layer(1, 1, activation=name, negative_slope=0.2),), "squared", "sgd", 64, dtype)
    kernel = cpu.CpuKernel(spec, training_sets(spec, 1))
    kernel.tensors()["0.weight"].fill_(1)
    found = kernel.predict(x, torch.arange(len(x))[None])[0]
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(found.double(), FUNCTIONS[name](x.double()), rtol=8 * eps, atol=8 * eps, equal_nan=True)


def test_a_result_depends_on_neither_threads_nor_calls_nor_other_members(monkeypatch):
    spec = Spec(
        chain_of(5, 20, 9, 3, activation="sigmoid", dropout=0.3), "cross_entropy", "sgd", 140, input_dropout=0.1
    )
    sets = training_sets(spec, 5)
    batches = [torch.randint(SIZE, (rows,)) for rows in (140, 7, 140, 7)]
    whole = random_kernel(spec, sets)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    losses = whole.run(steps_of(batches, active=(True,) * 5))

    split = random_kernel(spec, sets)
    split.tensors()["0.weight"][0] = torch.nan
    before = copy.deepcopy(split.tensors()["1.weight"][1])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    active = (True, False, True, True, True)
    parts = [split.run(steps_of(batches[a:b], first=a, active=active)) for a, b in ((0, 1), (1, 4))]
    assert torch.equal(torch.cat(parts, 1)[2:], losses[2:])
    assert torch.cat(parts, 1)[:2].isnan().all()
    assert torch.equal(split.tensors()["1.weight"][1], before)
    for name, tensor in whole.tensors().items():
        assert torch.equal(split.tensors()[name][2:], tensor[2:])


def test_dropout_has_its_rate_and_is_independent_between_members_steps_layers_and_units():
    """One step from zero, on one-hot rows, leaves each row's mask in the weight."""
    units, p = 500, 0.3
    spec = Spec((Layer(SIZE, units, dropout=p),), "squared", "sgd", SIZE, torch.float64)
    rows = torch.arange(SIZE)
    sets = TrainingSets(torch.eye(SIZE), rows.expand(MEMBERS, -1), torch.ones(MEMBERS, SIZE, units), (0, 1))
    masks = []
    for step in range(3):
        kernel = cpu.CpuKernel(spec, sets)
        kernel.run(steps_of([rows], Coefficients(0, 0, 1, SIZE / 2), first=step))
        masks.append(kernel.tensors()["0.weight"].mT.flatten(0, 1))
    masks = torch.cat(masks)
    assert masks.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert (masks == 0).double().mean() == pytest.approx(p, abs=4 * (p * (1 - p) / masks.numel()) ** 0.5)
    assert masks.corrcoef().fill_diagonal_(0).abs().max() < 5 / units**0.5
    neighbours = torch.stack([masks[:, 1:].flatten(), masks[:, :-1].flatten()])
    assert neighbours.corrcoef()[0, 1].abs() < 4 / masks.numel() ** 0.5

    # With equal masks before and after an identity, a share p of the outputs would be zero, not 1 - (1 - p)².
    spec = Spec((Layer(units, units, dropout=p),), "squared", "sgd", SIZE, torch.float64, input_dropout=p)
    kernel = cpu.CpuKernel(spec, replace(sets, x=torch.ones(SIZE, units), labels=0 * sets.labels))
    kernel.tensors()["0.weight"].copy_(torch.eye(units))
    assert kernel.predict(torch.ones(1, units), torch.zeros(MEMBERS, 1, dtype=torch.long)).eq(1).all()
    kept = kernel.run(steps_of([rows])) * (1 - p) ** 4 / units
    assert kept.mean() == pytest.approx((1 - p) ** 2, abs=0.02)


def test_subnormals_are_zero_in_the_kernel_alone():
    spec = Spec((Layer(1, 1),), "squared", "sgd", 1)
    kernel = cpu.CpuKernel(spec, training_sets(spec, 1))
    kernel.tensors()["0.weight"].fill_(1e-20)
    x = torch.tensor([[1e-20]])
    found = kernel.predict(x, torch.zeros(1, 1, dtype=torch.long))
    assert (x * x).item() > 0
    assert found.item() == (0 if "x86" in processor()[0] else (x * x).item())


def test_indices_out_of_range_are_refused():
    spec = Spec(chain_of(3, 4, 2), "cross_entropy", "sgd", 4)
    sets = training_sets(spec)
    kernel = cpu.CpuKernel(spec, sets)
    for wrong in (-1, 20):
        with pytest.raises(IndexError, match=r"rows must lie in \[0, 20\)"):
            cpu.CpuKernel(spec, replace(sets, rows=torch.full_like(sets.rows, wrong)))
        with pytest.raises(IndexError, match="rows must lie in"):
            kernel.predict(sets.x, torch.full((MEMBERS, 1), wrong))
        with pytest.raises(IndexError, match="positions must lie in"):
            kernel.run(steps_of([torch.tensor([0, wrong])]))
    with pytest.raises(ValueError, match="takes 3 inputs"):
        kernel.predict(sets.x[:, :2], sets.rows)


@pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
def test_no_access_leaves_an_array(monkeypatch, at_end):
    """Every array that the kernel is given lies against a page that cannot be touched, so an overrun would crash."""
    libc = ctypes.CDLL(None)
    pack = cpu.pack
    fenced = []

    def fence(array):
        inner = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
        for page in (0, mmap.PAGESIZE + inner):
            assert libc.mprotect(ctypes.c_void_p(memory.ctypes.data + page), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        start = mmap.PAGESIZE + at_end * (inner - array.nbytes)
        twin = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        twin[...] = array
        fenced.append((array, twin))
        return twin

    def compiled(*arguments, real=cpu.compiled):
        def run(record):
            real(*arguments)(record)
            while fenced:
                np.copyto(*fenced.pop())

        return run

    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(cpu, "compiled", compiled)
    monkeypatch.setattr(cpu, "pack", lambda r: pack(r._make(fence(f) if isinstance(f, np.ndarray) else f for f in r)))
    for number in range(40, 60):
        spec, make_optimizer = random_spec(number, torch.float32)
        assert_matches_torch(spec, make_optimizer, training_sets(spec), 1e-4)
