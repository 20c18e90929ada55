from contextlib import suppress
from dataclasses import replace

import pytest
import torch

import bvd_torch as bvd
from bvd_torch.results import storage
from bvd_torch.training import Saver, Snapshot
from tests.support import measure


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.cuda)])
def graphed(request, monkeypatch):
    """``measure`` on CUDA. It counts its graphs' replays in ``graphed.replays``."""
    kind = torch.cuda.CUDAGraph
    replay = kind.replay

    def counted(graph):
        run.replays += 1
        replay(graph)

    def run(*arguments, **options):
        return measure(*arguments, device="cuda", **options)

    monkeypatch.setattr(kind, "replay", counted)
    run.replays = 0
    return run


def with_saver(net, saver):
    """The net, which trains with this ``Saver``, as it would in a sweep."""

    class Saving(bvd.Net):
        def _fit(self, data, sets, context):
            return super()._fit(data, sets, replace(context, saver=saver))

    return Saving(**vars(net))


class Stopped(BaseException):
    pass


@pytest.fixture
def stopping(tmp_path):
    """Calls a ``measure``, which stops after each step and goes on from a file; ``stopping.count`` is how often."""
    path = tmp_path / "state"

    def save(state):
        storage.save(path, state.tensors, {"state": state.tree})
        raise Stopped

    def load():
        tensors, metadata = storage.load(path)
        return Snapshot(metadata["state"], tensors)

    def run(measure, net, *arguments, **options):
        for run.count in range(100):
            saver = Saver(load() if run.count else None, 0, lambda: False, save)
            with suppress(Stopped):
                return measure(with_saver(net, saver), *arguments, **options)
        raise AssertionError("it makes no headway")

    return run
