import pytest
import torch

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
