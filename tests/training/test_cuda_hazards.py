"""What a GPU lets pass and gets wrong. The first tests show that the simulated device notices it."""

import gc
import threading
import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn

import bvd_torch as bvd
from bvd_torch._utils import seeds
from bvd_torch.training import batches, selection
from bvd_torch.training.engines import cuda_graphs
from bvd_torch.training.engines.streams import StreamsRunner
from tests.simulated_cuda import simulated_cuda
from tests.support import assert_same, measure, net64, small_mlp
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
    with cuda_graphs.SideStream(x.device).use():
        y.sum()
    del y
    x + 1


def destroy_one_of_two_graphs(x):
    with cuda_graphs.SideStream(x.device).between():
        first, second = record(x.neg_), record(x.neg_)
        del first
        second.replay()


def destroy_a_graph_in_a_capture(x):
    with cuda_graphs.SideStream(x.device).between():
        record(record(x.neg_).reset)


def keep_a_graph(x):
    with cuda_graphs.SideStream(x.device).between():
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
    assert len(device.hazards) == 1 and hazard in device.hazards[0]
    assert (torch.cuda.CUDAGraph, torch.Generator) == real and not torch.cuda.is_available()


def test_the_simulated_device_refuses(simulated):
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    for read in (x.cpu, x.tolist, x[0].item, x.nonzero, lambda: x[x > 0], lambda: torch.tensor(1.0, device="cuda")):
        with cuda_graphs.SideStream(x.device).between(), pytest.raises(RuntimeError, match="capture"):
            record(read)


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


@pytest.mark.cuda
@pytest.mark.parametrize("engine", ["stacked", "streams"])
def test_a_block_that_runs_out_of_memory_frees_it_at_once(engine, monkeypatch, without_garbage_collection):
    kind = type(selection.ENGINES[engine])
    start, capture = kind.start, cuda_graphs.capture
    memory, sizes, captures = [], [], []

    def noting(self, block):
        if not block.job.trial:
            assert not any(storage() for storage in memory)
            sizes.append(len(block))
        runner = start(self, block)
        if not block.job.trial:
            memory.extend(weakref.ref(t.untyped_storage()) for own in runner.weights() for t in own.values())
        return runner

    def running_out(graph, work):
        def failing():
            work()
            raise torch.OutOfMemoryError

        captures.extend(sizes[-1:])
        return capture(graph, failing if captures == [4, 4] else work)

    monkeypatch.setattr(kind, "start", noting)
    monkeypatch.setattr(cuda_graphs, "capture", running_out)
    net = net64(epochs=4)
    assert_same(measure(net, engine=engine, device="cuda"), measure(net, engine="loop", device="cpu"))
    assert sizes == [4, 2, 2]


@pytest.mark.filterwarnings("ignore:training goes on without a CUDA graph")
def test_a_host_read_is_found_before_any_capture(simulated):
    measure(net64(modules.UNSTACKABLE["data-dependent branch"][0]), plan=THREE, engine="streams", device="cuda")
    assert not simulated.failed_captures and not simulated.sync_debug_mode


class DeepRecurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.GRU(3, 3, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.layers(x.view(-1, 2, 3))[0][:, -1]


def test_each_lane_has_its_own_recurrent_dropout(graphed):
    net = net64(DeepRecurrent, epochs=4, batch_size=60, engine="streams")
    together = graphed(net, plan=bvd.Fixed(3))
    assert_same(graphed(replace(net, block_size=1), plan=bvd.Fixed(3)), together)
    assert graphed.replays and torch.backends.cudnn.enabled


def test_a_stopped_lane_takes_no_more_steps(graphed, monkeypatch):
    run = StreamsRunner.run
    losses = []

    def stopping(self, n_steps):
        losses.append(run(self, n_steps))
        self.stop(0)
        return losses[-1]

    monkeypatch.setattr(cuda_graphs, "STEPS_PER_CALL", 3)
    monkeypatch.setattr(StreamsRunner, "run", stopping)
    outputs = graphed(net64(), engine="streams").outputs
    one_epoch, all_epochs = (measure(net64(epochs=n), engine="loop", device="cpu").outputs for n in (1, 3))
    torch.testing.assert_close(outputs, torch.cat([one_epoch[:1], all_epochs[1:]]))
    assert losses[-1].isnan().all(1).tolist() == [True, False, False, False]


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
    net = net64(block_size=3)
    run = measure(net, plan=THREE, engine=engine, device="cuda")
    assert_same(run, measure(net, plan=THREE, engine="loop", device="cpu"))


@pytest.mark.cuda
def test_batches_are_shuffled_beside_the_steps_and_in_the_same_order(monkeypatch):
    stream, threads = seeds.stream, set()

    class Noting:
        def __init__(self, *path):
            self._stream = stream(*path)

        def permuted(self, *arguments, **options):
            threads.add(threading.current_thread())
            return self._stream.permuted(*arguments, **options)

    expected = measure(net64(), engine="loop", device="cpu")
    monkeypatch.setattr(batches, "_POSITIONS_PER_DRAW", 1)
    monkeypatch.setattr(seeds, "stream", lambda *path: Noting(*path) if path[1:] == ("order",) else stream(*path))
    assert_same(measure(net64(), engine="stacked", device="cuda"), expected)
    assert threads and threading.main_thread() not in threads
