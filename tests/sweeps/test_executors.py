import contextlib
import importlib
import logging
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from joblib.externals import loky
from sklearn.linear_model import LogisticRegression
from torch.utils.data import TensorDataset

import bvd_torch as bvd
from bvd_torch.sweeps import executors, processes
from tests.support import assert_same, blobs, measure, needs_proc, net64, small_mlp
from tests.sweeps import job
from tests.sweeps.job import assert_whole, until


@pytest.mark.slow
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("save_every", [0, 180])
def test_threads(stored, save_every, tmp_path):
    with ThreadPoolExecutor(3) as executor:
        result = job.sweep(tmp_path if stored else None, executor=executor, save_every=save_every, engine="auto")
    assert_whole(result, "auto")


def test_an_estimator_is_sent_whole():
    setup = bvd.Estimator(LogisticRegression(), jobs=1), blobs(), bvd.Subsample(4, 27)
    with ThreadPoolExecutor(1) as executor:
        result = bvd.sweep(lambda n: setup, {"n": [1]}, executor=executor, progress=False)
    assert_same(result.run(n=1), measure(*setup))


@pytest.mark.slow
def test_processes(tmp_path):
    with ProcessPoolExecutor(2, job.forkserver(), torch.set_num_threads, (1,)) as executor:
        assert_whole(job.sweep(tmp_path, executor=executor))


def pool_sweep(out, endless):
    """Two forked workers, of which only one gets a task."""
    os.setsid()
    script = os.getpid()

    def fit(rows, seed, device):
        (torch.ones(300, 300) @ torch.ones(300, 300)).exp()
        if os.getpid() != script:
            (out / "began").touch()
            while endless:
                time.sleep(0.01)
        return torch.nn.Linear(6, 3)

    torch.set_num_threads(2)
    fit(None, 0, None)  # which starts OpenMP's threads
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        setup = bvd.Custom(fit), blobs(), bvd.Fixed(1)
        bvd.sweep(lambda n: setup, {"n": [1]}, out=out / "sweep", executor=pool, device="cpu", progress=False)


@pytest.mark.slow
@needs_proc
@pytest.mark.parametrize(
    ("signals", "status"), [((), 0), ((signal.SIGKILL,), -9), ((signal.SIGTERM, signal.SIGTERM), 143)]
)
def test_a_forked_pool_neither_hangs_nor_outlives_its_sweep(signals, status, tmp_path):
    process = job.forkserver().Process(target=pool_sweep, args=(tmp_path, bool(signals)))
    process.start()
    try:
        until((tmp_path / "began").exists)
        for number in signals:
            os.kill(process.pid, number)
            time.sleep(0.1)
        process.join(executors.GRACE_SECONDS * 0.75 if signals else 60)
        assert process.exitcode == status
        until(lambda: not living(session=process.pid))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def living(*, parent=None, session=None):
    """The ids of the processes with this parent or in this session."""
    found = set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, own_parent, _, own_session, *_ = path.read_text().rpartition(")")[2].split()
            if state != "Z" and (int(own_parent) == parent or int(own_session) == session):
                found.add(int(path.parent.name))
    return found


@pytest.mark.slow
def test_the_largest_goes_first_and_the_data_goes_once():
    generator, sent = torch.Generator().manual_seed(5), []
    x = torch.randn(20_000, 6, generator=generator)
    data = bvd.Data(x, (x[:, 0] > 0) * 1, x[:10], [0, 1] * 5)

    class Noting(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            if function is executors.run_task:
                sent.append(arguments)
            return super().submit(function, *arguments)

    def setup(width):
        net = bvd.Net(lambda: bvd.models.mlp(data.inputs, [width], 2), steps=1, block_size=2, engine="loop")
        return net, data, bvd.Subsample(4, 10)

    with Noting(1) as executor:
        bvd.sweep(setup, {"width": [2, 64, 8]}, executor=executor, progress=False)
    assert [pickle.loads(request).task.grid_point["width"] for request, _ in sent] == [64, 64, 64, 8, 8, 2, 2]
    assert [len(pickle.dumps(arguments)) > x.nbytes / 10 for arguments in sent] == [False, True] + [False] * 5


def test_what_cannot_be_sent_or_is_no_executor_is_refused():
    lock = threading.Lock()
    net = net64(lambda: lock and bvd.models.mlp(6, [2], 3))
    with ThreadPoolExecutor(1) as executor, pytest.raises(ValueError, match="can be pickled"):
        bvd.sweep(lambda n: (net, blobs(), bvd.Fixed(n)), {"n": [2]}, executor=executor, progress=False)
    with pytest.raises(ValueError, match=r"must be a concurrent\.futures\.Executor, .* not int"):
        job.sweep(executor=2)


def test_each_local_worker_gets_a_gpu_in_turn(monkeypatch):
    def gpus(workers, device):
        return [own.get("CUDA_VISIBLE_DEVICES") for own in processes.worker_environments(workers, device)]

    assert gpus(2, None) == [None, None]
    for name, value in (("is_available", True), ("device_count", 2), ("current_device", 0)):
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert gpus(3, None) == ["4", "6", "4"]
    assert gpus(2, "cuda:1") == [None, None]


@pytest.mark.slow
@needs_proc
def test_a_local_worker_that_is_killed_is_replaced_and_gives_the_serial_table(tmp_path):
    others = living(parent=os.getpid())
    with job.one_thread(), processes.LocalWorkers(1, "cpu") as workers:
        (child,) = living(parent=os.getpid()) - others
        os.kill(child, signal.SIGKILL)
        assert_whole(job.sweep(tmp_path, executor=workers, save_every=0))
    assert living(parent=os.getpid()) <= others
    table = (tmp_path / "results.csv").read_bytes()
    (tmp_path / "results.csv").unlink()
    job.sweep(tmp_path)
    assert (tmp_path / "results.csv").read_bytes() == table


@pytest.fixture(scope="module")
def dask():
    """One worker on the loopback, as each takes seconds to start."""
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    worker = {"cls": distributed.Nanny, "options": {**options, "nthreads": 1, "env": {"OMP_NUM_THREADS": "1"}}}
    scheduler = {"cls": distributed.Scheduler, "options": {**options, "port": 0}}
    with (
        importlib.import_module("dask").config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        distributed.SpecCluster({0: worker}, scheduler, silence_logs=logging.CRITICAL) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client.get_executor()


@pytest.mark.slow
def test_dask_survives_a_worker_that_is_killed_in_a_task(dask, tmp_path):
    """It comes first and uses no optimizer, so that the process that is lost has imported little."""
    (worker,) = dask._client.run(os.getpid).values()

    def fit(rows, seed, device):
        if os.getppid() == worker and any(tmp_path.glob("runs/*")):  # so the data has been fetched, and is lost too
            os.kill(worker, signal.SIGKILL)
            time.sleep(60)
        layer = torch.nn.Linear(6, 3).double()
        layer.bias.data += rows[0][0].sum()
        return layer

    setup = bvd.Custom(fit), blobs(), bvd.Subsample(4, 20)
    result = bvd.sweep(lambda n: setup, {"n": [1]}, out=tmp_path, executor=dask, progress=False)
    assert_same(result.run(n=1), measure(*setup))
    assert worker not in dask._client.run(os.getpid).values()


@pytest.mark.slow
def test_dask_at_an_address_gives_the_serial_results_and_keeps_no_data(dask, tmp_path):
    with processes.open_executor(dask._client.scheduler.address, None, None) as executor:
        assert_whole(job.sweep(tmp_path, executor=executor, save_every=0))
    assert dask._client.list_datasets() == ()
    assert "127.0.0.1" in dask._client.scheduler.address


@pytest.mark.slow
def test_dask_passes_an_error_on_with_its_point(dask):
    def loss(outputs, labels):
        raise KeyError("mine")

    net = net64(loss=loss, engine="loop")
    with pytest.raises(KeyError, match=r"(?s)mine.*n=2"):
        bvd.sweep(lambda n: (net, blobs(), bvd.Fixed(n)), {"n": [2]}, executor=dask, progress=False)


@pytest.mark.slow
def test_a_learner_on_dask_can_start_processes_as_an_estimator_with_jobs_does(dask):
    script = os.getpid()

    def fit(rows, seed, device):
        if os.getpid() != script:
            with loky.ProcessPoolExecutor(1) as pool:  # which a daemon may not start
                assert pool.submit(os.getppid).result() == os.getpid()
        return torch.nn.Linear(6, 3)

    setup = bvd.Custom(fit), blobs(), bvd.Fixed(1)
    assert not bvd.sweep(lambda n: setup, {"n": [1]}, executor=dask, progress=False).failed


@pytest.mark.slow
def test_dasks_own_draws_do_not_reach_a_member_and_its_modules_are_left_alone(dask, tmp_path):
    def keep_drawing(stop=tmp_path / "stop"):
        def draw():  # as a worker does for each heartbeat, when it samples a long list
            while not stop.exists():
                importlib.import_module("dask.sizeof").sizeof([0] * 100)
                time.sleep(0.001)

        threading.Thread(target=draw).start()

    def augment(x):
        time.sleep(0.003)
        return x + random.random()

    setup = net64(augment=augment, engine="loop"), blobs(), bvd.Subsample(3, 20)
    dask._client.run(keep_drawing)
    try:
        result = bvd.sweep(lambda n: setup, {"n": [1]}, executor=dask, progress=False)
    finally:
        (tmp_path / "stop").touch()
    assert_same(result.run(n=1), measure(*setup))
    assert all(dask._client.run(lambda: sys.modules["dask.sizeof"].random is sys.modules["random"]).values())


@pytest.mark.slow
def test_dask_runs_a_custom_fit_on_lazy_rows_and_passes_its_warnings_on(dask, tmp_path):
    rows = blobs()
    pool, points = TensorDataset(rows.x, rows.y), TensorDataset(rows.x_eval, rows.y_eval)
    fog = TensorDataset(rows.x_eval + 1, rows.y_eval)
    data = bvd.Data.from_torch(pool, points, lazy=True, num_workers=0, eval_sets={"fog": fog})

    def fit(dataset, seed, device):
        print("this must not reach the pipe to the worker")
        warnings.warn("from fit", stacklevel=1)
        layer = torch.nn.Linear(6, 3).double()
        layer.bias.data += dataset[0][0].sum()
        return layer

    setup = bvd.Custom(fit), data, bvd.Indices(torch.arange(30).view(3, 10))
    with pytest.warns(UserWarning, match="from fit"):
        result = bvd.sweep(lambda n: setup, {"n": [1]}, out=tmp_path, executor=dask, progress=False)
    with warnings.catch_warnings(action="ignore"):
        assert_same(result.run(n=1).on("fog"), measure(*setup).on("fog"))
    assert bvd.sweep(lambda n: setup, {"n": [1]}, out=tmp_path, progress=False).run(n=1).members == 3


@pytest.mark.slow
def test_dask_returns_the_state_of_a_training_that_is_stopped(dask, tmp_path):
    script = os.getpid()

    def loss(outputs, labels):
        if os.getpid() != script and not (tmp_path / "stopped").exists():
            (tmp_path / "stopped").touch()
            os.kill(script, signal.SIGINT)
        return torch.nn.functional.cross_entropy(outputs, labels)

    setup = bvd.Net(small_mlp, epochs=10**6, loss=loss, engine="loop"), blobs(), bvd.Fixed(1)
    with pytest.raises(KeyboardInterrupt):
        bvd.sweep(lambda n: setup, {"n": [1]}, out=tmp_path / "out", executor=dask, progress=False)
    assert len(list(tmp_path.glob("out/partial/*"))) == 1
