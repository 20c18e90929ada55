"""bfloat16, and torch's older and newer switches for TF32, which need no GPU to be set and read."""

from dataclasses import replace

import pytest
import torch
from torch import backends, nn

import bvd_torch as bvd
from bvd_torch.training.precision import float32_arithmetic
from tests.support import blobs, measure, small_mlp, tokens
from tests.training import modules

NEWER = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
OLDER = (
    lambda: backends.cuda.matmul.allow_tf32,
    lambda: backends.cudnn.allow_tf32,
    torch.get_float32_matmul_precision,
)
CALLERS = {
    "defaults": lambda: None,
    "older, medium": lambda: torch.set_float32_matmul_precision("medium"),
    "older, no TF32 in cuDNN": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "newer, products": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "newer, convolutions": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "newer, everything": lambda: setattr(backends, "fp32_precision", "tf32"),
}


def switches():
    found = [switch.fp32_precision for switch in NEWER]
    for read in OLDER:
        try:
            found.append(read())
        except RuntimeError:
            found.append("raises")
    return found


@pytest.fixture(autouse=True)
def _defaults_afterwards():
    before = switches()
    yield
    backends.fp32_precision = "none"
    backends.cudnn.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = True
    backends.cuda.matmul.fp32_precision = "none"
    backends.mkldnn.matmul.fp32_precision = "none"
    assert switches() == before


@pytest.mark.parametrize("precision", ["float32", "tf32"])
@pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)
def test_both_sets_can_be_read_in_training_and_are_put_back(caller, precision):
    caller()
    before = switches()
    tf32 = precision == "tf32"
    with float32_arithmetic(torch.device("cuda", 0), precision):
        assert switches()[4:] == [tf32, tf32, "high" if tf32 else "highest"]
        assert [value == "tf32" for value in switches()[:3]] == [tf32] * 3
        with backends.cudnn.flags(enabled=False):
            assert not backends.cudnn.enabled
    assert switches() == before


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_switch_that_followed_torchs_general_one_still_does(device):
    backends.fp32_precision = "tf32"
    with float32_arithmetic(torch.device(device), "float32"):
        assert backends.mkldnn.matmul.fp32_precision == "ieee"
    backends.fp32_precision = "ieee"
    assert backends.cuda.matmul.fp32_precision == backends.mkldnn.matmul.fp32_precision == "ieee"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "data"),
    [
        (small_mlp, blobs()),
        (lambda: nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 3)), blobs()),
        (
            lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(18, 3)),
            blobs((2, 5, 4)),
        ),
        (modules.Transformer, tokens()),
    ],
)
def test_bfloat16(model, data):
    net = bvd.Net(model, epochs=2, batch_size=10, optimizer=lambda p: torch.optim.SGD(p, 0.05), precision="bfloat16")
    run, reference = measure(net, data, keep_modules=True), measure(net, data, engine="loop")
    exact = measure(replace(net, precision="float32"), data)
    assert run.engine == "stacked", run.passed_over
    for outputs in (run.outputs, reference.outputs):
        assert outputs.dtype == torch.float32
        assert torch.equal(outputs, outputs.bfloat16().float())
        assert 1e-4 < (outputs - exact.outputs).abs().max() < 0.05
    assert next(run.modules[0].parameters()).dtype == torch.float32


def test_the_callers_arithmetic_is_overruled_and_restored():
    seen = set()
    model = modules.two(middle=lambda self, h: seen.add(torch.backends.mkldnn.matmul.fp32_precision) or h)
    before = torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        measure(bvd.Net(model, epochs=1, precision="tf32"), engine="loop")
        assert seen == {"ieee"}
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before


@pytest.mark.cuda
def test_bfloat16_is_refused_where_a_gpu_would_emulate_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    with pytest.raises(ValueError, match="would emulate it"):
        measure(bvd.Net(lambda: nn.Linear(6, 3), epochs=1, precision="bfloat16"), device="cuda")
