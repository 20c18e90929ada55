"""The loop with a member on each core: the same bits as in one process, whatever the workers meet."""

import itertools
import os
import random
import signal
import sys
import threading
import time
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import bvd_torch as bvd
from bvd_torch.measuring import measure_members
from bvd_torch.training import FitContext, blocks, entry
from bvd_torch.training.processes import planning, worker
from tests.support import assert_same, blobs, measure

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.accelerator.device_count() > 0, reason="needs Linux without a GPU"
)
PLAN = bvd.Subsample(3, 27)
PARENT = os.getpid()


@pytest.fixture(autouse=True)
def forks(monkeypatch):
    """Sends even a tiny job to two workers, and lists each one's members. torch's own threads are left alone."""
    found = []
    pids = []
    start = worker.Worker.__init__

    def noting(self, members, *arguments, **options):
        found.append([member.number for member in members])
        start(self, members, *arguments, **options)
        pids.append(self._pid)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    monkeypatch.setattr(worker.Worker, "__init__", noting)
    monkeypatch.setattr(planning, "WORTH_FORKING_SECONDS", 0)
    monkeypatch.setattr(blocks, "CPU_BYTES", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    yield found
    torch.set_num_threads(threads)
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)


def make_net(during=lambda: None, **settings):
    """``during`` is called in each training step."""

    class Noisy(nn.Module):  # a local class, which pickle cannot take
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Linear(5, 3))

        def forward(self, x):
            if self.training:
                during()
                x = x + 0.1 * (np.random.rand() + random.random())
            return self.layers(x)

    return bvd.Net(Noisy, **{"epochs": 3, "batch_size": 10} | settings)


def loop(net):
    return measure(net, plan=PLAN, engine="loop")


@pytest.mark.parametrize(("threads", "members"), [(1, [[0, 1, 2]]), (2, [[0, 1], [2]]), (64, [[0], [1], [2]])])
def test_the_result_is_the_loops_on_any_number_of_cores(threads, members, forks, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    net = make_net(checkpoints=[1], stop=bvd.EarlyStopping(validation=0.2, patience=1), batch_size=8)
    run, expected = measure(net, plan=PLAN), loop(net)
    assert forks == members and run.engine == "loop" and "processes" not in run.passed_over
    assert_same(run, expected, tolerance=0)
    assert_same(run.at(1), expected.at(1), tolerance=0)
    torch.testing.assert_close(run.history, expected.history, rtol=0, atol=0, equal_nan=True)


def test_a_small_job_and_idle_cores_stay_in_this_process(forks, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: 6)
        patch.setattr(planning, "_OPERATIONS_PER_THREAD", 1)
        measure(make_net(epochs=1), plan=PLAN)
    monkeypatch.setattr(planning, "WORTH_FORKING_SECONDS", 2.0)
    measure(make_net(epochs=1), plan=PLAN)
    assert not forks


def test_the_trained_modules_come_back(forks):
    net = make_net()
    run = measure(net, plan=PLAN, keep_modules=True)
    assert forks and "processes" not in run.passed_over
    for module, outputs in zip(run.modules, loop(net).outputs, strict=True):
        assert type(module) is net.model
        torch.testing.assert_close(module(blobs().x_eval.float()), outputs, rtol=0, atol=0)


def test_a_factory_is_called_in_the_loops_order(forks):
    def make():
        widths = (2 + number % 5 for number in itertools.count())  # a generator, whose state cannot be seen

        def model():
            width = next(widths)
            return nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.Linear(width, 3))

        return bvd.Net(model, epochs=1)

    widths = [module[0].out_features for module in measure(make(), plan=PLAN, keep_modules=True).modules]
    assert forks and [(later - width) % 5 for width, later in itertools.pairwise(widths)] == [1, 1]


def test_a_side_effect_of_a_late_step_reaches_the_caller_once():
    def make(log):
        def loss(outputs, y):
            if len(y) == 7:
                log.append(outputs.sum().item())
            return nn.functional.cross_entropy(outputs, y)

        return make_net(loss=loss)

    log, expected_log = [], []
    run = measure(make(log), plan=PLAN)
    assert_same(run, loop(make(expected_log)), tolerance=0)
    assert log == expected_log and len(log) == 9 and "log" in run.passed_over["processes"]


def test_an_open_file_keeps_training_in_this_process(forks, tmp_path):
    with (tmp_path / "log").open("w") as file:
        run = measure(make_net(lambda: file.write("step\n")), plan=PLAN)
    assert not forks and "file" in run.passed_over["processes"]
    assert (tmp_path / "log").read_text().count("step") == 27


def test_prints_and_warnings_are_passed_on(capsys):
    def during():
        print("step")
        warnings.warn("careful", FutureWarning, stacklevel=1)

    with pytest.warns(FutureWarning, match="careful"):
        run = measure(make_net(during), plan=PLAN)
    assert capsys.readouterr().out == "step\n" * 27 and "processes" not in run.passed_over


def test_the_users_error_is_raised_here_with_its_traceback(forks):
    def during():
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught:
        measure(make_net(during), plan=PLAN)
    assert forks and caught.traceback[-1].name == "during"


def test_a_worker_that_dies_costs_only_time():
    net = make_net(lambda: os.getpid() == PARENT or os.kill(os.getpid(), signal.SIGKILL))
    with pytest.warns(RuntimeWarning, match="worker process failed.*status -9"):
        assert_same(measure(net, plan=PLAN), loop(net), tolerance=0)


def test_another_thread_trains_by_itself(forks):
    runs = []
    thread = threading.Thread(target=lambda: runs.append(measure(make_net(epochs=1), plan=PLAN)))
    thread.start()
    thread.join()
    assert not forks and "main thread" in runs[0].passed_over["processes"]


def train(net, **context):
    return measure_members(net, blobs(), PLAN, range(3), 0, FitContext(device=torch.device("cpu"), **context))


def test_ctrl_c_ends_the_workers(forks):
    def interrupt(share):
        if share > 0:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(make_net(epochs=10**5), advance=interrupt)
    assert forks


class Stopped(BaseException):
    pass


class StopAtOnce:
    state = None
    stopping = False

    def due(self):
        return True

    def save(self, state):
        self.state = state
        raise Stopped


@pytest.mark.parametrize("engines", [["auto"], ["auto", "loop"]], ids=["in workers", "in turns with this process"])
def test_a_training_that_is_stopped_again_and_again_resumes_to_the_same_bits(engines):
    net = make_net(lambda: os.getpid() == PARENT or time.sleep(0.02), epochs=2)
    saver = StopAtOnce()
    for stops, engine in zip(range(30), itertools.cycle(engines), strict=False):  # noqa: B007
        shares = []
        try:
            run = train(replace(net, engine=engine), advance=shares.append, saver=saver)
        except Stopped:
            continue
        break
    assert 0 < stops < 29 and sum(shares) == pytest.approx(1)
    assert_same(run, loop(net), tolerance=0)


def test_a_stored_sweep_gives_each_core_a_member_and_its_last_shard_a_worker_too(forks, tmp_path, monkeypatch):
    monkeypatch.setattr(entry, "_WORTH_A_TASK", 1)
    net = make_net(epochs=1)
    result = bvd.sweep(lambda width: (net, blobs(), PLAN), {"width": [5]}, out=tmp_path, progress=False)
    assert forks == [[0], [1], [0]] and len(list(tmp_path.glob("runs/*"))) == 2
    assert_same(result.run(width=5), loop(net), tolerance=0)
