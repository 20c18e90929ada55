"""torch's older and newer switches for TF32, which need no GPU to be set and read."""

import pytest
import torch
from torch import backends

from bvd_torch.training.precision import float32_arithmetic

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
