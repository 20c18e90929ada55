"""What the release cb5528c stored still opens, resumes and extends, and its seeds give the same members."""

import csv
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import bvd_torch as bvd
from tests import release
from tests.support import TERMS, assert_same, close, values

FIXTURES = Path(__file__).parent / "fixtures" / "release-cb5528c"
PYTHON = json.loads((FIXTURES / "versions.json").read_text())["python"]

same_python = pytest.mark.skipif(
    list(sys.version_info[:2]) != PYTHON, reason="that release compares code as the bytecode of one Python version"
)


@pytest.fixture(params=["resnet", "lambda_optimizer", "regression"])
def stored(request, tmp_path):
    """A copy of the folder, and the program that wrote it."""
    return shutil.copytree(FIXTURES / request.param, tmp_path / request.param), getattr(release, request.param)


def shards(folder):
    return {path.name: path.read_bytes() for path in (folder / "runs").glob("*.safetensors")}


def test_it_opens_with_the_terms_that_the_release_reported(stored):
    folder, _ = stored
    result = bvd.load_sweep(folder)
    (axis,) = result.points[0]
    with (folder / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(result.points) == 2 and rows
    for row in rows:
        run = result.run(**{axis: float(row[axis])})
        run = run.at(float(row["epoch"])) if "epoch" in row else run
        assert values(getattr(run, row["decomposition"])()) == close([float(row[name]) for name in TERMS], 1e-5)


@same_python
def test_it_resumes_without_training(stored, monkeypatch):
    folder, program = stored
    before = shards(folder)
    monkeypatch.setattr(bvd.Net, "_fit", lambda *_: pytest.fail("a finished sweep trained again"))
    assert not program(folder).failed
    assert shards(folder) == before


@same_python
def test_it_extends_to_the_sweep_that_a_new_folder_gets(stored, tmp_path):
    folder, program = stored
    before = shards(folder)
    extended, fresh = program(folder, members=3), program(tmp_path / "fresh", members=3)
    assert before.items() < shards(folder).items()
    for point in fresh.points:
        ours, theirs = extended.run(**point), fresh.run(**point)
        assert ours.members == 3 and torch.equal(ours.rows, theirs.rows)
        torch.testing.assert_close(ours.outputs, theirs.outputs, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("engine", ["auto", "loop", "stacked"])
def test_a_seed_gives_the_members_that_it_gave(engine):
    run, pinned = release.one_run(engine), bvd.Run.load(FIXTURES / "run.safetensors")
    assert torch.equal(run.rows, pinned.rows)
    for epoch in (2, 4):
        assert_same(run.at(epoch), pinned.at(epoch))
