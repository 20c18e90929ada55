"""Graph replay and the streams engine."""

import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler as schedulers

import bvd_torch as bvd
from bvd_torch.training import selection
from tests.support import PLAN, assert_same, blobs, halving, measure, net64, sgd, small_mlp, tokens
from tests.training import modules

THREE = bvd.Subsample(3, 27)


def loop(net, data=None, plan=PLAN):
    return measure(net, data, plan, engine="loop", device="cpu")


# After a tanh: a bias right before BatchNorm has a gradient of pure rounding, which Adafactor would scale up.
BATCH_NORM = modules.around(lambda: torch.nn.Sequential(torch.nn.Tanh(), torch.nn.BatchNorm1d(6)))
ONE_CYCLE = {"scheduler": partial(schedulers.OneCycleLR, max_lr=0.1, total_steps=15), "scheduler_step": "step"}


@pytest.mark.slow
@pytest.mark.parametrize("model", [small_mlp, BATCH_NORM])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"scheduler": None},
        {"scheduler": None, "optimizer": partial(optim.AdamW, lr=0.01, eps=1e-4), "clip_norm": 0.3},
        {"optimizer": partial(optim.RMSprop, eps=1e-4), "checkpoints": [4]},
        {"optimizer": optim.Adafactor, "augment": lambda x: x.flip(1)},
        ONE_CYCLE,
    ],
)
def test_replays_give_the_loops_result_in_float64(graphed, model, settings):
    net = net64(model, epochs=5, **settings)
    expected = loop(net, plan=THREE)
    for engine, lanes in (("stacked", 1), ("streams", 3)):
        graphed.replays = 0
        assert_same(graphed(net, plan=THREE, engine=engine), expected)
        assert graphed.replays == 11 * lanes  # of 15 steps, each of the two batch shapes takes its first two eagerly


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [sgd, partial(optim.Adam, lr=0.02)])
@pytest.mark.parametrize("schedule", [{"scheduler": halving}, ONE_CYCLE])
def test_a_schedule_acts_inside_a_graph(graphed, optimizer, schedule):
    net = bvd.Net(small_mlp, epochs=5, batch_size=10, optimizer=optimizer, **schedule)
    expected = loop(net, plan=THREE)
    assert (expected.outputs - loop(replace(net, scheduler=None), plan=THREE).outputs).abs().max() > 1e-2
    for engine in ("stacked", "streams"):
        graphed.replays = 0
        assert_same(graphed(net, plan=THREE, engine=engine), expected, tolerance=1e-4)
        assert graphed.replays


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "data", "settings"),
    [
        (lambda: bvd.models.cnn(2, 1, 3), blobs((1, 9, 9)), {"augment": bvd.CropFlip(1)}),
        (lambda: modules.Recurrent(torch.nn.GRU), blobs(), {}),
        (lambda: modules.Bag(padding_idx=0), tokens(), {}),
        (modules.UNSTACKABLE["random float attribute"][0], blobs(), {}),
    ],
)
def test_streams_take_what_stacking_cannot(graphed, model, data, settings):
    net = net64(model, **settings)
    assert_same(graphed(net, data, engine="streams"), loop(net, data))
    assert graphed.replays


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:training goes on without a CUDA graph")
@pytest.mark.parametrize("name", ["reassigned buffer", "step counter", "late change", "Python's generator"])
def test_what_a_graph_would_freeze_goes_to_the_loop(graphed, name):
    model, reason = modules.UNSTACKABLE[name]
    run = graphed(net64(model))
    assert run.engine == "loop"
    assert reason in run.passed_over["streams"]
    assert_same(run, loop(net64(model)))


@pytest.mark.parametrize("engine", ["stacked", "streams"])
def test_dropout_differs_between_members_and_repeats(graphed, engine):
    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Dropout(), torch.nn.Linear(9, 3))

    first, second = (graphed(net64(model, epochs=6, batch_size=60), plan=bvd.Fixed(3), engine=engine) for _ in "12")
    assert_same(first, second)
    assert graphed.replays


@pytest.mark.parametrize("fault", ["wrong", "failed"])
def test_a_bad_graph_falls_back_with_a_warning_and_loses_nothing(graphed, fault, monkeypatch):
    replay = torch.cuda.CUDAGraph.replay

    def faulty(graph):
        if fault == "failed":
            raise RuntimeError("the replay failed")
        replay(graph)
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", faulty)
    net = net64(scheduler=None)
    with pytest.warns(UserWarning, match="without a CUDA graph.*(differed|replay failed)") as caught:
        run = graphed(net, engine="stacked")
    assert len(caught) == 1
    assert_same(run, loop(net))


def test_a_step_that_reads_a_value_trains_without_a_graph(graphed):
    net = net64(modules.UNSTACKABLE["data-dependent branch"][0])
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same(graphed(net, engine="streams"), loop(net))
    assert not graphed.replays
    assert "without a CUDA graph" in str(caught[0].message)


@pytest.mark.slow
@pytest.mark.parametrize("winner", ["stacked", "streams", "loop"])
def test_a_long_job_takes_the_engine_that_is_timed_fastest(graphed, winner, monkeypatch):
    real = selection.time_step

    def rigged(engine, job):
        assert real(engine, job) > 0
        return 1.0 if engine.name == winner else 2.0

    monkeypatch.setattr(selection, "WORTH_TIMING", 1)
    monkeypatch.setattr(selection, "time_step", rigged)
    net = net64(BATCH_NORM, epochs=4)
    run = graphed(net)
    assert run.engine == winner
    slower = dict.fromkeys({"stacked", "streams"} - {winner}, f"timed at 2.00 times {winner!r}")
    assert run.passed_over == slower | {"fused": run.passed_over["fused"]}
    assert "BatchNorm" in run.passed_over["fused"]
    assert_same(run, loop(net))


@pytest.mark.slow
@pytest.mark.cuda
def test_more_members_keep_the_stored_engine(tmp_path):
    def sweep(members, engine):
        def setup(width):
            return net64(engine=engine), blobs(), bvd.Subsample(members, 27)

        return bvd.sweep(setup, {"width": [5]}, out=tmp_path, device="cuda", progress=False).run(width=5)

    sweep(2, "streams")
    run = sweep(4, "auto")
    assert run.engine == "streams"
    assert "stored members" in run.passed_over["stacked"]
    assert_same(run, loop(net64()))


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_precisions_on_cuda(precision):
    net = bvd.Net(lambda: bvd.models.cnn(4, 1, 3), epochs=4, batch_size=27, optimizer=partial(optim.SGD, lr=1e-3))
    data, plan = blobs((1, 9, 9)), bvd.Subsample(2, 27)
    expected = loop(net, data, plan).outputs
    draws, switch = torch.cuda.get_rng_state(), torch.backends.cuda.matmul.fp32_precision
    for engine in ("loop", "stacked", "streams"):
        run = measure(replace(net, precision=precision), data, plan, engine, device="cuda")
        torch.testing.assert_close(run.outputs, expected, rtol=0, atol=0.05)
        assert torch.equal(torch.cuda.get_rng_state(), draws)
        assert torch.backends.cuda.matmul.fp32_precision == switch
