"""``bvd check`` passes on a sound machine, and finds each kind of fault that it looks for."""

import re

import pytest
import torch

import bvd_torch as bvd
from bvd_torch.cli import check, check_nets
from bvd_torch.training import selection
from bvd_torch.training.engines.lanes import LaneRunner

DENSE, DROPOUT, NORMALIZED, CONVOLUTIONAL, RESIDUAL, TRANSFORMER, RECURRENT = check_nets.CASES


@pytest.fixture
def checking(bvd_command, monkeypatch):
    """Runs a small check of these nets and engines, and gives its output."""
    monkeypatch.setattr(check_nets, "PLAN", bvd.Subsample(3, 40))
    monkeypatch.setattr(check_nets, "BLOCK_SIZE", 2)
    monkeypatch.setattr(check_nets, "EPOCHS", 4)

    def run(cases, engines, device="cpu", status=0):
        monkeypatch.setattr(check_nets, "CASES", cases)
        monkeypatch.setattr(check, "ENGINES", engines)
        return bvd_command(f"check --device {device}", status)[0]

    return run


def result(out, case, engine):
    return re.search(rf"^{case.name} +{engine} .*?(ok$|not used.*|FAILED.*)", out, re.MULTILINE)[1]


@pytest.mark.slow
def test_every_engine_agrees_or_says_why_it_is_not_used(checking):
    out = checking(check_nets.CASES, selection.ENGINES)
    assert f"torch {torch.__version__}" in out
    for case in (DENSE, DROPOUT, NORMALIZED, CONVOLUTIONAL, RESIDUAL, TRANSFORMER):
        assert result(out, case, "loop") == result(out, case, "stacked") == "ok"
    assert {result(out, case, "fused") for case in check_nets.CASES} == {"ok"}
    assert result(out, RECURRENT, "stacked").startswith("not used: ")
    assert result(out, DENSE, "streams") == "not used: the streams engine needs CUDA, but the device is cpu"


@pytest.mark.slow
@pytest.mark.cuda
def test_on_cuda(checking):
    out = checking([DROPOUT], ["stacked", "streams"], "cuda")
    assert torch.cuda.get_device_name() in out
    assert result(out, DROPOUT, "stacked") == result(out, DROPOUT, "streams") == "ok"


def skip_the_last_step(monkeypatch):
    run = LaneRunner.run

    def lazy(self, n_steps):
        return run(self, n_steps) if self._step < 7 else torch.zeros(len(self.weights()), n_steps)

    monkeypatch.setattr(LaneRunner, "run", lazy)


def forget_the_state(monkeypatch):
    monkeypatch.setattr(LaneRunner, "load_state_dict", lambda self, state: None)


def crash(monkeypatch):
    monkeypatch.setattr(LaneRunner, "run", lambda self, n_steps: 1 / 0)


def lose_the_dropout(monkeypatch):
    net = check_nets.Case.net

    def faulty(case, engine, dropout):
        return net(case, engine, dropout=dropout and engine == "loop")

    monkeypatch.setattr(check_nets.Case, "net", faulty)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "case", "message"),
    [
        (skip_the_last_step, DENSE, "differs from the loop"),
        (forget_the_state, DENSE, "resumes to another result"),
        (crash, DENSE, "ZeroDivisionError"),
        (lose_the_dropout, DROPOUT, "dropout moves its outputs 0.00 times"),
    ],
)
def test_a_fault_is_named_and_fails_the_command(checking, monkeypatch, fault, case, message):
    fault(monkeypatch)
    found = result(checking([case], ["stacked"], status=1), case, "stacked")
    assert found.startswith("FAILED")
    assert message in found
