"""What a GPU lets pass and gets wrong. The first tests show that the simulated device notices it."""

import gc
import threading
import weakref
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import bvd_torch as bvd
from bvd_torch.training import DeviceDataset
from bvd_torch.training.device_dataset import load_dataset
from bvd_torch.training.engines import cuda_graphs, stacked, streams
from bvd_torch.training.engines.cuda_graphs import on_side_streams, side_stream
from tests.simulated_cuda import simulated_cuda
from tests.support import assert_same, blobs, measure, net64, small_mlp
from tests.training import modules

THREE = bvd.Subsample(3, 27)


def record(work):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        work()
    finally:
        graph.capture_end()
    return graph


def read_without_waiting(x):
    with torch.cuda.stream(torch.cuda.Stream()):
        x.sum()


def free_what_another_stream_reads(x):
    y = x + 1
    stream = side_stream(x.device)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        y.sum()
    del y
    x + 1


def destroy_one_of_two_graphs(x):
    with on_side_streams(side_stream(x.device)):
        first, second = record(x.neg_), record(x.neg_)
        del first
        second.replay()


def destroy_a_graph_in_a_capture(x):
    with on_side_streams(side_stream(x.device)):
        record(record(x.neg_).reset)


def keep_a_graph(x):
    with on_side_streams(side_stream(x.device)):
        return record(x.neg_)


@pytest.mark.parametrize(
    ("mistake", "hazard"),
    [
        (read_without_waiting, "races with another stream"),
        (free_what_another_stream_reads, "handed out again"),
        (destroy_one_of_two_graphs, "another on its stream lives"),
        (destroy_a_graph_in_a_capture, "during a capture"),
        (keep_a_graph, "outlives its block"),
    ],
)
def test_the_simulated_device_reports(mistake, hazard):
    real = torch.cuda.CUDAGraph, torch.Generator
    with simulated_cuda() as device:
        _kept = mistake(torch.ones(3, device="cuda"))
    assert len(device.hazards) == 1
    assert hazard in device.hazards[0]
    assert (torch.cuda.CUDAGraph, torch.Generator) == real
    assert not torch.cuda.is_available()


def test_the_simulated_device_refuses(simulated):
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    for read in (x.cpu, x.tolist, x[0].item, x.nonzero, lambda: x[x > 0], lambda: torch.tensor(1.0, device="cuda")):
        with on_side_streams(side_stream(x.device)), pytest.raises(RuntimeError, match="capture"):
            record(read)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["stacked", "streams"])
def test_a_schedule_of_momentum_replaces_all_graphs_at_once(graphed, engine):
    class LateMomentum(torch.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            self.optimizer.param_groups[0]["momentum"] = 0.9 if self.last_epoch < 3 else 0.5
            return self.base_lrs

    net = bvd.Net(small_mlp, epochs=5, batch_size=10, optimizer=net64().optimizer, scheduler=LateMomentum)
    assert_same(graphed(net, plan=THREE, engine=engine), measure(net, plan=THREE, engine="loop", device="cpu"), 1e-4)
    assert graphed.replays


@pytest.fixture
def without_garbage_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize(("name", "engine"), [("stacked", stacked), ("streams", streams)])
def test_a_block_that_runs_out_of_memory_frees_it_at_once(name, engine, monkeypatch, without_garbage_collection):
    start, capture = engine.start, cuda_graphs.capture
    memory, sizes, captures = [], [], []

    def noting(block, **options):
        assert not any(storage() for storage in memory)
        sizes.append(len(block))
        runner = start(block, **options)
        memory.extend(weakref.ref(t.untyped_storage()) for own in runner.weights() for t in own.values())
        return runner

    def running_out(graph, work):
        def failing():
            work()
            raise torch.OutOfMemoryError

        captures.append(sizes[-1])
        return capture(graph, failing if captures == [4, 4] else work)

    monkeypatch.setattr(engine, "start", noting)
    monkeypatch.setattr(cuda_graphs, "capture", running_out)
    net = net64(epochs=4)
    assert_same(measure(net, engine=name, device="cuda"), measure(net, engine="loop", device="cpu"))
    assert sizes == [4, 2, 2]


@pytest.mark.filterwarnings("ignore:training goes on without a CUDA graph")
def test_a_host_read_is_found_before_any_capture(simulated):
    measure(net64(modules.UNSTACKABLE["data-dependent branch"][0]), plan=THREE, engine="streams", device="cuda")
    assert not simulated.failed_captures
    assert not simulated.sync_debug_mode


class DeepRecurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.GRU(3, 3, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.layers(x.view(-1, 2, 3))[0][:, -1]


@pytest.mark.slow
def test_each_lane_has_its_own_recurrent_dropout(graphed):
    net = net64(DeepRecurrent, epochs=4, batch_size=60, engine="streams")
    together = graphed(net, plan=bvd.Fixed(3))
    assert_same(graphed(replace(net, block_size=1), plan=bvd.Fixed(3)), together)
    assert graphed.replays
    assert torch.backends.cudnn.enabled


@pytest.mark.slow
def test_a_stopped_lane_takes_no_more_steps(graphed):
    net = net64(epochs=14, scheduler=None, optimizer=partial(torch.optim.Adam, lr=0.1), stop=bvd.Interpolation())
    run = graphed(net, engine="streams")
    assert len(run.stopped_at.unique()) > 1
    # An epoch has two whole batches and a short one, and the first two of each shape are taken eagerly.
    assert graphed.replays == sum(2 * epochs - 2 + max(0, epochs - 2) for epochs in run.stopped_at.tolist())


@pytest.mark.slow
@pytest.mark.cuda
def test_a_loss_that_holds_class_weights_on_the_gpu_is_stacked():
    def net(device):
        weights = torch.tensor([1.0, 2.0, 4.0], dtype=torch.float64, device=device)
        return net64(loss=lambda outputs, y: nn.functional.cross_entropy(outputs, y, weight=weights))

    run = measure(net("cuda"), device="cuda")
    assert run.engine == "stacked"
    assert_same(run, measure(net("cpu"), engine="loop", device="cpu"))


@pytest.mark.parametrize("engine", ["stacked", "streams"])
def test_a_pool_too_large_for_the_gpu_stays_on_the_host(simulated, engine):
    simulated.free_bytes = 1000
    images = blobs((1, 2, 3))
    assert load_dataset(DeviceDataset(images.x, None), torch.device("cuda", 0), torch.float64).on_host
    net = net64(augment=bvd.CropFlip(1), block_size=3)
    run = measure(net, images, THREE, engine, device="cuda")
    assert_same(run, measure(net, images, THREE, "loop", device="cpu"))


@pytest.mark.cuda
def test_batches_are_shuffled_beside_the_steps_and_in_the_same_order(monkeypatch):
    threads = []

    class Noting(np.random.Generator):
        def permuted(self, *arguments, **options):
            threads.append(threading.current_thread())
            return super().permuted(*arguments, **options)

    # So many rows are shuffled one epoch at a time.
    net, data, plan = net64(batch_size=2100), blobs(pool=4200), bvd.Fixed(3)
    expected = measure(net, data, plan, "loop", device="cpu")
    monkeypatch.setattr(np.random, "Generator", Noting)
    assert_same(measure(net, data, plan, "stacked", device="cuda"), expected)
    assert len(threads) >= 3 * 3
    assert threading.main_thread() not in threads
