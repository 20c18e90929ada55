"""The fused engine on CUDA, through ``measure``. Without a GPU, the simulated device runs Triton's interpreter."""

import contextlib
import re
import warnings
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

import bvd_torch as bvd
from bvd_torch.cli import check, check_nets, main
from bvd_torch.training import selection
from bvd_torch.training.engines.fused import engine as fused
from tests.fused.triton_simulator import interpreted
from tests.support import assert_same, blobs, curves, measure, net64

# isort: split
from bvd_torch.fused.triton import kernel
from bvd_torch.training.engines.fused import runner

pytestmark = pytest.mark.cuda

HAS_GPU = torch.cuda.is_available()
PLAN = bvd.Subsample(3, 19)


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch):
    monkeypatch.setattr(fused, "check_against_loop", mock.Mock(wraps=fused.check_against_loop))
    monkeypatch.setattr(selection, "_fused_timings", {})
    with contextlib.nullcontext() if HAS_GPU else interpreted():
        yield


@pytest.fixture
def no_trial(monkeypatch):
    monkeypatch.setattr(fused, "check_against_loop", mock.Mock())


def on_gpu(net, engine="fused", data=None, **options):
    return measure(net, data, PLAN, engine, device="cuda", **options)


class Perceptron(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.hidden = nn.Linear(6, 5)
        self.head = nn.Linear(5, outputs, bias=False)

    def forward(self, x):
        return self.head(self.hidden(x).tanh())


def linear():
    return nn.Linear(6, 3)


def by_layer(module):
    return [{"params": module.hidden.parameters(), "lr": 0.02}, {"params": module.head.parameters()}]


@pytest.mark.slow
def test_members_are_the_loops_with_a_schedule_blocks_and_checkpoints():
    net = net64(epochs=2, checkpoints=[1], block_size=2)
    run = on_gpu(net, keep_modules=True)
    expected = measure(net, plan=PLAN, engine="loop")
    assert run.engine == "fused"
    assert fused.check_against_loop.called
    assert_same(run, expected)
    assert_same(run.at(1), expected.at(1))
    torch.testing.assert_close(run.modules[2](blobs().x_eval), expected.outputs[2])


@pytest.mark.usefixtures("no_trial")
def test_a_class_with_adamw_groups_and_clipping_is_the_loops():
    net = net64(partial(Perceptron, 2), epochs=2, optimizer=optim.AdamW, param_groups=by_layer, clip_norm=0.3)
    assert_same(on_gpu(net, data=curves(2)), measure(net, curves(2), PLAN, "loop"))


@pytest.mark.slow
def test_bvd_check_covers_float32_dropout_and_a_resume(monkeypatch, capsys):
    monkeypatch.setattr(check_nets, "CASES", [case for case in check_nets.CASES if case.name == "dense, dropout"])
    monkeypatch.setattr(check_nets, "PLAN", bvd.Subsample(3, 30))
    monkeypatch.setattr(check_nets, "BLOCK_SIZE", 2)
    monkeypatch.setattr(check_nets, "EPOCHS", 2)
    monkeypatch.setattr(check, "ENGINES", ["fused"])
    assert main(["check", "--device", "cuda"]) == 0
    assert re.search("^dense, dropout +fused .* ok$", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.usefixtures("no_trial")
def test_calls_grow_and_the_host_waits_only_to_stay_two_calls_ahead(monkeypatch):
    events = []
    run = runner.GpuRunner.run

    def watched(self, n_steps):
        with warnings.catch_warnings(action="ignore"), monkeypatch.context() as patch:
            for queued in self._queued:
                patch.setattr(queued, "synchronize", partial(events.append, "wait"), raising=False)
            torch.cuda.set_sync_debug_mode("error")
            try:
                losses = run(self, n_steps)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        events.append(n_steps)
        return losses

    monkeypatch.setattr(runner, "_FIRST_STEPS", 1)
    monkeypatch.setattr(runner.GpuRunner, "run", watched)
    net = net64(linear, epochs=4)
    assert_same(on_gpu(net), measure(net, plan=PLAN, engine="loop"))
    assert events == [1, 2, "wait", 4, "wait", 1]


@pytest.mark.usefixtures("no_trial")
def test_members_are_built_on_the_host_but_forward_is_followed_on_the_device(monkeypatch):
    class Fickle(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh() if x.device.type == "cuda" else super().forward(x)

    net = net64(partial(Fickle, 6, 3), epochs=1)
    assert_same(on_gpu(net), on_gpu(net, "loop"))


def wrong_rate(launch, self, steps):
    return launch(self, replace(steps, coefficients=steps.coefficients * 1.01))


def one_member_idle(launch, self, steps):
    return launch(self, replace(steps, active=(True, True, False)))


@pytest.fixture
def worth_timing(monkeypatch):
    """For jobs of four steps."""
    monkeypatch.setattr(selection, "WORTH_TIMING", 2)
    monkeypatch.setattr(selection, "TIMED_STEPS", 2)
    monkeypatch.setattr(runner, "_FIRST_STEPS", 1)


@pytest.mark.usefixtures("worth_timing")
@pytest.mark.parametrize("fault", [wrong_rate, one_member_idle])
@pytest.mark.slow
def test_a_faulty_kernel_is_caught_and_auto_warns_and_stacks(fault, monkeypatch):
    launch = kernel.TritonKernel.run
    monkeypatch.setattr(kernel.TritonKernel, "run", lambda self, steps: fault(launch, self, steps))
    net = net64(lambda: nn.Sequential(linear()), epochs=2)
    with pytest.warns(RuntimeWarning, match="on this GPU, in a trial"):
        run = on_gpu(net, "auto")
    assert run.engine == "stacked"
    assert "in a trial" in run.passed_over["fused"]
    assert_same(run, measure(net, plan=PLAN, engine="loop"))
    with pytest.raises(RuntimeError, match="on this GPU, in a trial"):
        on_gpu(net)


@pytest.mark.usefixtures("worth_timing", "no_trial")
@pytest.mark.parametrize("faster", ["fused", "stacked"])
@pytest.mark.slow
def test_auto_takes_the_faster_by_one_timing_in_a_process(faster, monkeypatch):
    timed = []
    time_step = selection.time_step

    def rigged(engine, job):
        timed.append(engine.name)
        assert time_step(engine, job) > 0
        return 1.0 if engine.name == faster else 2.0

    monkeypatch.setattr(selection, "time_step", rigged)
    net = net64(lambda: nn.Sequential(linear()), epochs=2)
    runs = [on_gpu(net, "auto") for _ in range(2)]
    assert [run.engine for run in runs] == [faster] * 2
    assert timed == ["fused", "stacked"]
    assert runs[1].passed_over == ({} if faster == "fused" else {"fused": "timed at 2.00 times 'stacked'"})
    assert_same(runs[0], measure(net, plan=PLAN, engine="loop"))


@pytest.mark.usefixtures("worth_timing")
def test_auto_stacks_a_net_that_does_not_fit_or_a_job_too_short_to_time():
    wide = on_gpu(net64(partial(bvd.models.mlp, 6, [1024], 3), epochs=2), "auto")
    assert wide.engine == "stacked"
    assert "registers" in wide.passed_over["fused"]
    assert on_gpu(net64(epochs=1), "auto").engine == "stacked"
    assert not fused.check_against_loop.called


@pytest.mark.slow
def test_a_faulty_kernel_is_blamed_though_the_second_trial_would_not_fit(monkeypatch):
    """The net fits the registers in float32, but not in float64."""
    launch = kernel.TritonKernel.run
    monkeypatch.setattr(kernel.TritonKernel, "run", lambda self, steps: one_member_idle(launch, self, steps))
    with pytest.raises(RuntimeError, match="on this GPU, in a trial"):
        on_gpu(bvd.Net(partial(bvd.models.mlp, 6, [128, 64], 3), epochs=1, batch_size=10, optimizer=optim.SGD))


@pytest.mark.parametrize(("loss", "name"), [(F.multi_margin_loss, "multi_margin_loss"), (nn.L1Loss(), "L1Loss")])
def test_another_loss_is_refused_by_name(loss, name):
    with pytest.raises(ValueError, match=f"does not support the loss {name} on a GPU"):
        on_gpu(net64(loss=loss), data=curves(3) if name == "L1Loss" else None)


@pytest.mark.slow
def test_a_diverged_member_is_named_and_not_blamed_on_the_kernel():
    net = net64(partial(nn.Linear, 6, 1), epochs=2, optimizer=partial(optim.SGD, lr=1e200))
    with pytest.raises(bvd.DivergenceError, match="member"):
        on_gpu(net, data=curves())
    assert fused.check_against_loop.called
