"""What earlier releases stored still opens, resumes and extends, and their seeds give the same members."""

import csv
import shutil
import warnings
from pathlib import Path

import pytest
import torch

import bvd_torch as bvd
from tests import release
from tests.support import TERMS, assert_same, close, values

FIXTURES = Path(__file__).parents[1] / "fixtures"
FOLDERS = [f"release-cb5528c/{name}" for name in ("resnet", "lambda_optimizer", "regression")]
FOLDERS += [f"release-37f47ee/{name}" for name in ("lambda_optimizer", "regression", "custom", "estimator", "crossed")]


@pytest.fixture(params=FOLDERS)
def stored(request, tmp_path):
    """A copy of the folder, and the program that wrote it."""
    folder = shutil.copytree(FIXTURES / request.param, tmp_path / "stored")
    return folder, getattr(release, Path(request.param).name)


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
        run = run.on(row.get("eval_set", "main"))
        terms = run.decompose(row["decomposition"], unbiased=row["decomposition"] != "cross_entropy")
        assert values(terms) == close([float(row[name]) for name in TERMS], 1e-5)


def test_it_resumes_on_the_users_word_and_extends_to_the_sweep_that_a_new_folder_gets(stored, tmp_path):
    folder, program = stored
    before = shards(folder)
    with pytest.raises(ValueError, match=r"the release that stored them.*same_experiment=True"):
        program(folder)
    with warnings.catch_warnings(action="ignore"):
        assert not program(folder, same_experiment=True).failed
    assert shards(folder) == before
    extended, fresh = program(folder, members=3), program(tmp_path / "fresh", members=3)
    assert before.items() < shards(folder).items()
    for point in fresh.points:
        ours, theirs = extended.run(**point), fresh.run(**point)
        assert torch.equal(ours.rows, theirs.rows)
        torch.testing.assert_close(ours.outputs, theirs.outputs, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("change", [{"seed": 1}, {"first_row": 1}])
def test_other_members_are_never_joined_to_an_older_folder(change, tmp_path):
    folder = shutil.copytree(FIXTURES / "release-37f47ee/estimator", tmp_path / "stored")
    with pytest.raises(ValueError, match="cannot be joined"):
        release.estimator(folder, same_experiment=True, **change)


def test_the_columns_of_an_older_folder_still_open():
    run = bvd.load_sweep(FIXTURES / "release-37f47ee/estimator").run(strength=2)
    assert run.columns.age.tolist() == release.visits()[0].age.iloc[run.row_numbers].tolist()


@pytest.mark.parametrize("engine", ["auto", "loop", "stacked"])
def test_a_seed_gives_the_members_that_it_gave(engine):
    run, pinned = release.one_run(engine), bvd.Run.load(FIXTURES / "release-cb5528c/run.safetensors")
    assert torch.equal(run.rows, pinned.rows)
    for epoch in (2, 4):
        assert_same(run.at(epoch), pinned.at(epoch))
