import importlib
import multiprocessing
import os
import pickle
import random
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch

import bvd_torch as bvd
from bvd_torch.sweeps.backends import dask_cluster, executor, worker
from tests.support import assert_same, blobs, measure, net64
from tests.sweeps import job
from tests.sweeps.job import assert_whole


@pytest.mark.parametrize("save_every", [0, 180])
def test_threads(save_every, tmp_path):
    with ThreadPoolExecutor(3) as executor:
        assert_whole(job.sweep(executor=executor, save_every=save_every))
        assert_whole(job.sweep(tmp_path, executor=executor, save_every=save_every))


def test_processes(tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("forkserver"), torch.set_num_threads, (1,)) as executor:
        assert_whole(job.sweep(tmp_path, executor=executor))


def test_the_largest_goes_first_and_the_data_goes_once(monkeypatch):
    generator, orders = torch.Generator().manual_seed(5), []
    x = torch.randn(20_000, 6, generator=generator)
    data = bvd.Data(x, (x[:, 0] > 0) * 1, x[:10], [0, 1] * 5)

    class Noting(ThreadPoolExecutor):
        def submit(self, function, argument):
            orders.extend([argument] * isinstance(argument, worker.Order))
            return super().submit(function, argument)

    def setup(width):
        net = bvd.Net(lambda: bvd.models.mlp(data.inputs, [width], 2), steps=1, block_size=2)
        return net, data, bvd.Subsample(4, 10)

    with Noting(1) as executor:
        bvd.sweep(setup, {"width": [2, 64, 8]}, executor=executor, progress=False)
    assert [worker._unpack(order.built, data).label["width"] for order in orders] == [64, 64, 64, 8, 8, 2, 2]
    assert [len(pickle.dumps(order)) > x.nbytes / 10 for order in orders] == [False, True] + [False] * 5


def test_what_cannot_be_sent_or_is_no_executor_is_refused():
    lock = threading.Lock()
    net = net64(lambda: lock and bvd.models.mlp(6, [2], 3))
    with ThreadPoolExecutor(1) as executor, pytest.raises(ValueError, match="can be pickled"):
        bvd.sweep(lambda n: (net, blobs(), bvd.Fixed(n)), {"n": [2]}, executor=executor, progress=False)
    with pytest.raises(ValueError, match=r"must be a concurrent\.futures\.Executor, .* not int"):
        job.sweep(executor=2)


def test_each_local_worker_gets_a_gpu_in_turn(monkeypatch):
    assert dask_cluster.visible_gpus(2, None) == [None, None]
    monkeypatch.setattr(dask_cluster, "resolve_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert dask_cluster.visible_gpus(3, None) == ["4", "6", "4"] and dask_cluster.visible_gpus(2, "cuda:1") == [
        None,
        None,
    ]


@pytest.fixture(scope="module")
def dask():
    pytest.importorskip("distributed")
    with dask_cluster.executor(None, 2, "cpu") as executor:
        executor._client.run(torch.set_num_threads, 1)
        yield executor


def test_dask_gives_the_serial_results_and_keeps_no_data(dask, tmp_path):
    assert_whole(job.sweep(tmp_path, executor=dask))
    assert dask._client.list_datasets() == () and "127.0.0.1" in dask._client.scheduler.address


def test_dask_passes_an_error_on_with_its_point(dask):
    def loss(outputs, labels):
        raise KeyError("mine")

    with pytest.raises(KeyError, match=r"(?s)mine.*n=2"):
        bvd.sweep(lambda n: (net64(loss=loss), blobs(), bvd.Fixed(n)), {"n": [2]}, executor=dask, progress=False)


def test_dask_runs_an_estimator_though_workers_cannot_start_processes(dask):
    from sklearn.linear_model import LogisticRegression

    setup = bvd.Estimator(LogisticRegression(), jobs=2), blobs(), bvd.Subsample(4, 27)
    result = bvd.sweep(lambda n: setup, {"n": [1]}, executor=dask, progress=False)
    assert_same(result.run(n=1), measure(bvd.Estimator(LogisticRegression(), jobs=1)))


def test_dasks_own_draws_do_not_reach_a_member(dask):
    def augment(x):
        if multiprocessing.parent_process():  # it samples a long list, and a worker calls it for each heartbeat
            importlib.import_module("dask.sizeof").sizeof([0] * 100)
        return x + random.random()

    setup = net64(augment=augment), blobs(), bvd.Subsample(4, 27)
    result = bvd.sweep(lambda n: setup, {"n": [1]}, executor=dask, progress=False)
    assert_same(result.run(n=1), measure(*setup))


def test_a_scheduler_is_reached_by_its_address(dask, tmp_path):
    with dask_cluster.executor(dask._client.scheduler.address, None, None) as executor:
        assert_whole(job.sweep(tmp_path, executor=executor))


def test_dask_survives_a_worker_that_is_killed_in_a_task(dask, tmp_path, monkeypatch):
    sent, submit = [], executor.OnExecutor._submit

    def dying_once(order, mark=tmp_path / "killed"):
        if not mark.exists():
            mark.touch()
            os.kill(os.getpid(), 9)
        return worker.run_task(order)

    def sending(self, function, argument):
        sent.append(function)
        return submit(self, dying_once if len(sent) == 8 else function, argument)

    monkeypatch.setattr(executor.OnExecutor, "_submit", sending)
    assert_whole(job.sweep(tmp_path / "out", executor=dask, save_every=0))
    assert (tmp_path / "killed").exists()
