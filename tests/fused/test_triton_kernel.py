"""The Triton kernel in the interpreter, against autograd and torch's optimizers; and what the compiler makes of it."""

import dataclasses
import itertools
import subprocess
from functools import partial
from unittest import mock

import pytest
import torch
from torch import optim
from torch.nn import functional as F

from tests.fused.triton_simulator import (
    SHARED_MEMORY,
    absent_gpu,
    binaries,
    intermediate_code,
    interpreted,
    triton,
)

# isort: split
from bvd_torch._utils.refusal import UnsupportedByEngine
from bvd_torch.fused.chain import ACTIVATIONS, Chain, Layer
from bvd_torch.fused.coefficients import Coefficients, OptimizerSteps
from bvd_torch.fused.kernel import Recipe, Steps, TrainingSets
from bvd_torch.fused.triton import check_fits, compiler
from bvd_torch.fused.triton.kernel import TritonKernel
from bvd_torch.fused.triton.tiling import LOSSES, Spec

CPU = torch.device("cpu")
SIZE = 23

TORCH_ACTIVATIONS = {
    "identity": lambda z: z,
    "relu": F.relu,
    "leaky_relu": partial(F.leaky_relu, negative_slope=0.3),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def gaussian_nll(z, y, reduction):
    mean, log_variance = z.chunk(2, 1)
    return F.gaussian_nll_loss(mean, y, log_variance.exp(), eps=0, reduction=reduction)


TORCH_LOSSES = {
    "cross_entropy": F.cross_entropy,
    "squared": F.mse_loss,
    "binary_cross_entropy": F.binary_cross_entropy_with_logits,
    "poisson": F.poisson_nll_loss,
    "gaussian_nll": gaussian_nll,
}


def chain(widths, activations, loss="cross_entropy", optimizer="sgd", batch_size=16, dtype=torch.float64, **options):
    """Weights are in group 0 and biases in group 1, unless they are named as ``frozen``."""
    layers = [
        Layer(inputs, outputs, f"{i}.weight", f"{i}.bias", activation, (0.3,) * (activation == "leaky_relu"))
        for i, ((inputs, outputs), activation) in enumerate(zip(itertools.pairwise(widths), activations, strict=True))
    ]
    named = [(name, group) for layer in layers for group, name in enumerate([layer.weight, layer.bias])]
    groups = tuple((name, group) for name, group in named if name not in options.get("frozen", ()))
    recipe = Recipe(dtype, groups, 2, optimizer, options.get("clip_norm"))
    return Spec(Chain(tuple(layers), options.get("input_dropout", 0.0)), recipe, loss, batch_size)


def with_layer(spec, i, **changes):
    layers = list(spec.chain.layers)
    layers[i] = dataclasses.replace(layers[i], **changes)
    return dataclasses.replace(spec, chain=dataclasses.replace(spec.chain, layers=tuple(layers)))


def random_sets(spec, members=2):
    """The last row of x and the last class are used, and a row that no member has is NaN."""
    x = torch.randn(30, spec.chain.layers[0].inputs, dtype=spec.recipe.dtype)
    x[0] = torch.nan
    rows = torch.randint(1, 30, (members, SIZE))
    rows[:, -1] = 29
    outputs = spec.chain.layers[-1].outputs
    if spec.loss == "cross_entropy":
        labels = torch.randint(outputs, (members, SIZE))
        labels[:, -1] = outputs - 1
    else:
        labels = torch.rand(
            members, SIZE, outputs // (2 if spec.loss == "gaussian_nll" else 1), dtype=spec.recipe.dtype
        )
    return TrainingSets(x, rows, labels, tuple(2**62 + member for member in range(members)))


def random_kernel(spec, sets):
    kernel = TritonKernel(spec, sets)
    for name, tensor in kernel.tensors().items():
        if name.endswith(("weight", "bias")):
            tensor.normal_(std=0.3)
    return kernel


def plain_steps(batches, first=0, rate=0.1, active=(True, True)):
    """Gradient descent on the same batches for every member."""
    table = torch.tensor(Coefficients(0, 0, 0, 0, grad_rate=rate), dtype=torch.float64).expand(len(batches), 2, -1)
    bounds = torch.tensor([0, *itertools.accumulate(map(len, batches))])
    return Steps(first, bounds, lambda member: torch.cat(batches).int(), table, active)


def forward(spec, tensors, x):
    for i, layer in enumerate(spec.chain.layers):
        x = TORCH_ACTIVATIONS[layer.activation](F.linear(x, tensors[f"{i}.weight"], tensors[f"{i}.bias"]))
    return x


def train_by_hand(spec, sets, member, start, make_optimizer, batches):
    """The trained tensors, each step's loss, and each step's coefficients. The rates fall after each step."""
    tensors = {name: start[name][member].clone() for name in start if name.endswith(("weight", "bias"))}
    groups = [{"params": []}, {"params": [], "lr": 0.02, "weight_decay": 0}]
    for name, group in spec.recipe.groups:
        groups[group]["params"].append(tensors[name].requires_grad_())
    optimizer = make_optimizer(groups)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    follower = OptimizerSteps(optimizer)
    losses = []
    coefficients = []
    for batch in batches:
        coefficients.append(follower.next())
        optimizer.zero_grad()
        outputs = forward(spec, tensors, sets.x[sets.rows[member, batch]])
        loss = TORCH_LOSSES[spec.loss](outputs, sets.labels[member, batch], reduction="sum") / len(batch)
        loss.backward()
        if spec.recipe.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(tensors.values(), spec.recipe.clip_norm)
        optimizer.step()
        scheduler.step()
        losses.append(loss.detach())
    return tensors, torch.stack(losses), torch.tensor(coefficients, dtype=torch.float64)


NESTEROV = partial(optim.SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.1)
DAMPENED = partial(optim.SGD, lr=0.05, momentum=0.8, dampening=0.3)
ADAM = partial(optim.Adam, lr=0.01, weight_decay=0.1)
ADAMW = partial(optim.AdamW, lr=0.01, weight_decay=0.5)
FROZEN = "0.weight", "1.bias"

CASES = {
    "three parts": (chain([40, 64, 33, 10], ["relu", "sigmoid", "identity"], "cross_entropy", "adam", 40), ADAM),
    "clipped": (chain([5, 17, 3], ["tanh", "leaky_relu"], "squared", clip_norm=0.5), NESTEROV),
    "one unit": (chain([1, 1, 1], ["gelu", "identity"], "binary_cross_entropy", "adam", 1, clip_norm=1e3), ADAMW),
    "frozen": (chain([16, 3, 16], ["silu", "identity"], "poisson", clip_norm=2.0, frozen=FROZEN), DAMPENED),
    "gaussian": (chain([3, 9, 6], ["gelu_tanh", "identity"], "gaussian_nll", "adam", 7), ADAMW),
    "no hidden layer": (chain([33, 17], ["sigmoid"], batch_size=100), partial(optim.SGD, lr=0.1)),
    "float32": (chain([7, 12, 4], ["tanh", "identity"], optimizer="adam", dtype=torch.float32), ADAM),
}


def test_the_cases_cover_every_activation_and_loss():
    assert {layer.activation for spec, _ in CASES.values() for layer in spec.chain.layers} == set(ACTIVATIONS)
    assert {spec.loss for spec, _ in CASES.values()} == set(LOSSES)


@pytest.mark.parametrize("case", CASES)
def test_steps_are_those_of_autograd_and_torchs_optimizers(case):
    spec, make_optimizer = CASES[case]
    sets = random_sets(spec)
    sizes = [spec.batch_size, -(-spec.batch_size // 3), spec.batch_size]
    batches = [torch.cat([torch.randint(SIZE, (size - 1,)), torch.tensor([SIZE - 1])]) for size in sizes]
    with interpreted():
        kernel = random_kernel(spec, sets)
        start = {name: tensor.clone() for name, tensor in kernel.tensors().items()}
        expected, expected_losses, table = train_by_hand(spec, sets, 1, start, make_optimizer, batches)
        calls = [
            dataclasses.replace(plain_steps(batches[part], part.start, active=(False, True)), coefficients=table[part])
            for part in (slice(0, 2), slice(2, 3))
        ]
        losses = torch.cat([kernel.run(steps) for steps in calls], 1)
    close = partial(torch.testing.assert_close, rtol=0, atol=1e-10 if spec.recipe.dtype == torch.float64 else 1e-5)
    close(losses[1], expected_losses)
    close({name: kernel.tensors()[name][1] for name in expected}, expected)
    close(kernel.predict(sets.x, sets.rows)[1], forward(spec, expected, sets.x[sets.rows[1]]))
    assert losses[0].isnan().all()
    assert all(torch.equal(tensor[0], start[name][0]) for name, tensor in kernel.tensors().items())


def test_a_diverged_member_stays_nan_and_harms_no_other():
    spec = chain([4, 5, 3], ["relu", "identity"], clip_norm=1.0)
    sets = random_sets(spec)
    with interpreted():
        kernel = random_kernel(spec, sets)
        kernel.tensors()["0.weight"][0, 0, 0] = torch.nan
        losses = kernel.run(plain_steps([torch.arange(5)]))
    outputs = kernel.predict(sets.x, sets.rows)
    assert losses[0].isnan().all()
    assert outputs[0].isnan().all()
    assert losses[1].isfinite().all()
    assert outputs[1].isfinite().all()


def test_the_simulator_notices_a_read_outside_the_arrays():
    spec = chain([4, 3], ["identity"])
    sets = random_sets(spec)
    sets.rows[:, 0] = len(sets.x)
    with interpreted(), pytest.raises(Exception, match="outside its arrays"):
        random_kernel(spec, sets).run(plain_steps([torch.arange(5)]))


def kept_units(spec, first, places=1):
    """Through an identity layer, inputs of one and targets of zero, a bias's gradient shows each unit's dropout."""
    width = spec.chain.layers[0].inputs
    x = torch.ones(1, width).double()
    sets = TrainingSets(x, torch.zeros(2, 1).long(), torch.zeros(2, 1, width).double(), (5, 5 + 2**40))
    with interpreted():
        kernel = TritonKernel(spec, sets)
        kernel.tensors()["0.weight"][:] = torch.eye(width)
        losses = kernel.run(plain_steps([torch.zeros(places)], first, rate=0.5))
    return -kernel.tensors()["0.bias"], losses[:, 0]


@pytest.mark.parametrize("site", ["input", "output"])
@pytest.mark.slow
def test_dropout_keeps_and_scales_its_share_of_units(site):
    spec = chain([64, 64], ["identity"], "squared", input_dropout=0.25 * (site == "input"))
    spec = with_layer(spec, 0, dropout=0.25 * (site == "output"))
    moves, losses = kept_units(spec, first=0)
    kept = moves > 0
    scale = 4 / 3
    torch.testing.assert_close(moves, kept.double() * (scale if site == "input" else scale**2))
    torch.testing.assert_close(losses, kept.sum(1).double() * scale**2)
    assert not torch.equal(kept[0], kept[1])
    assert not torch.equal(kept, kept_units(spec, first=1)[0] > 0)
    shares = kept_units(spec, first=0, places=64)[0] / moves.max()
    assert shares.mean() == pytest.approx(0.75, abs=4 * (0.25 * 0.75 / shares.numel() / 64) ** 0.5)
    assert shares.std() == pytest.approx((0.25 * 0.75 / 64) ** 0.5, rel=0.25)  # as rows are independent


@pytest.mark.slow
def test_dropout_depends_neither_on_the_tiling_nor_on_how_steps_are_split():
    spec = with_layer(chain([4, 9, 3], ["tanh", "identity"], batch_size=32, input_dropout=0.2), 0, dropout=0.5)
    sets = random_sets(spec, members=1)
    batches = [torch.arange(20)] * 2
    with interpreted():
        whole = random_kernel(spec, sets)
        split = TritonKernel(dataclasses.replace(spec, batch_size=16), sets)
        for name, tensor in split.tensors().items():
            tensor.copy_(whole.tensors()[name])
        whole.run(plain_steps(batches, active=(True,)))
        for first in range(2):
            split.run(plain_steps(batches[:1], first, active=(True,)))
    torch.testing.assert_close(split.tensors(), whole.tensors(), rtol=0, atol=1e-12)


WIDEST = chain([40, 64, 64, 10], ["relu", "relu", "identity"], optimizer="adam", batch_size=100, dtype=torch.float32)


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.slow
def test_width_64_compiles_without_spills_or_tf32_and_that_binary_is_launched(architecture):
    with absent_gpu(architecture) as launches:
        check_fits(WIDEST, CPU)
        target = triton.runtime.driver.active.get_current_target()
        used = compiler.resources(compiler.choose_tiling(WIDEST, CPU), WIDEST.recipe.dtype, target)
        compiled = binaries(architecture)
        narrower = with_layer(with_layer(WIDEST, 0, outputs=47), 1, inputs=47)
        for spec in WIDEST, narrower:
            TritonKernel(spec, random_sets(spec)).run(plain_steps([torch.arange(5)]))
        assert binaries(architecture) == compiled
    assert [arguments[:3] for arguments in launches] == [(2, 1, 1)] * 2
    assert used.spilled == 0 < used.registers
    assert 0 < used.shared <= SHARED_MEMORY[architecture]
    assert f".target sm_{architecture}" in compiled[-1].asm["ptx"]
    assert "tf32" not in compiled[-1].asm["ptx"]


@pytest.mark.slow
def test_every_formula_compiles():
    """The interpreter takes Python that the compiler's front end refuses."""
    options = {"clip_norm": 1.0, "frozen": ["1.weight"], "input_dropout": 0.1}
    specs = [
        with_layer(chain([3] * 8 + [2], ACTIVATIONS, "gaussian_nll", dtype=torch.float32, **options), 1, dropout=0.1)
    ]
    specs += [chain([3, 2], ["gelu"], loss) for loss in ("squared", "binary_cross_entropy", "poisson")]
    for spec in specs:
        assert "tt.dot" in intermediate_code(spec)


def test_the_tiling_is_the_largest_without_spills(monkeypatch):
    def report(tiling, dtype, target):
        return compiler.Resources(255, spilled=8 * (tiling.rows > 64), shared=1000 * tiling.rows)

    monkeypatch.setattr(compiler, "resources", report)
    spec = chain([16, 16, 10], ["relu", "identity"], batch_size=128, dtype=torch.float32)
    for shared_memory, rows in (200_000, 64), (40_000, 32):
        with absent_gpu(90, shared_memory):
            assert compiler.choose_tiling(spec, CPU).rows == rows


@pytest.mark.slow
def test_what_does_not_fit_is_refused_with_the_reason():
    def assert_refused(spec, reason):
        with pytest.raises(UnsupportedByEngine, match=reason):
            check_fits(spec, CPU)

    with absent_gpu(80, shared_memory=48 * 1024):
        assert_refused(WIDEST, "shared memory, but the GPU gives a block 49,152")
        assert_refused(chain([784, 1024, 10], ["relu", "identity"]), "registers hold 255 KiB")
    with absent_gpu(75):
        assert_refused(WIDEST, "from sm_80, not cuda 75")
        failure = subprocess.CalledProcessError(1, "gcc")
        with mock.patch.object(triton.runtime.driver.active, "get_current_target", side_effect=failure):
            assert_refused(WIDEST, "needs a C compiler")
