"""What earlier releases stored still opens, resumes and extends, and their seeds give the same members.

The folders in ``fixtures`` are as those releases wrote them, and must never be made again.
"""

import csv
import shutil
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import bvd_torch as bvd
from bvd_torch.results import storage
from tests import release
from tests.support import TERMS, assert_same, blobs, close, values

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
    assert len(result.points) == 2
    assert rows
    for row in rows:
        run = result.run(**{axis: float(row[axis])})
        run = run.at(float(row["epoch"])) if "epoch" in row else run
        run = run.on(row.get("eval_set", "main"))
        terms = run.decompose(row["decomposition"], unbiased=row["decomposition"] != "cross_entropy")
        assert values(terms) == close([float(row[name]) for name in TERMS], 1e-5)


@pytest.fixture(scope="module")
def fresh_sweep(tmp_path_factory):
    return cache(lambda program: program(tmp_path_factory.mktemp("fresh") / "out", members=3))


@pytest.mark.slow
def test_it_resumes_on_the_users_word_and_extends_to_the_sweep_that_a_new_folder_gets(stored, fresh_sweep):
    folder, program = stored
    before = shards(folder)
    with pytest.raises(ValueError, match=r"the release that stored them.*same_experiment=True"):
        program(folder)
    with warnings.catch_warnings(action="ignore"):
        assert not program(folder, same_experiment=True).failed
    assert shards(folder) == before
    extended, fresh = program(folder, members=3), fresh_sweep(program)
    assert before.items() < shards(folder).items()
    for point in fresh.points:
        ours, theirs = extended.run(**point), fresh.run(**point)
        assert torch.equal(ours.rows, theirs.rows)
        torch.testing.assert_close(ours.outputs, theirs.outputs, rtol=1e-3, atol=1e-3)


def test_a_folder_of_format_3_resumes_without_the_users_word(tmp_path, trained):
    assert not release.built_in(shutil.copytree(FIXTURES / "sweep-format-3", tmp_path / "stored")).failed
    assert not trained


@pytest.mark.parametrize("change", [{"seed": 1}, {"first_row": 1}])
def test_other_members_are_never_joined_to_an_older_folder(change, tmp_path):
    folder = shutil.copytree(FIXTURES / "release-37f47ee/estimator", tmp_path / "stored")
    with pytest.raises(ValueError, match="cannot be joined"):
        release.estimator(folder, same_experiment=True, **change)


def test_the_columns_of_an_older_folder_still_open():
    run = bvd.load_sweep(FIXTURES / "release-37f47ee/estimator").run(strength=2)
    assert run.columns.age.tolist() == release.visits()[0].age.iloc[run.row_numbers].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["auto", "loop", "stacked"])
def test_a_seed_gives_the_members_that_it_gave(engine):
    run, pinned = release.one_run(engine), bvd.Run.load(FIXTURES / "release-cb5528c/run.safetensors")
    assert torch.equal(run.rows, pinned.rows)
    for epoch in (2, 4):
        assert_same(run.at(epoch), pinned.at(epoch))


ROW = np.arange(24)
VISITS = pd.DataFrame({"age": 40 + ROW * 7 % 31, "site": np.array(["north", "south"])[ROW % 2]})
ILL = VISITS.age > 55
DATA = bvd.Data.out_of_bag(VISITS, ILL, clusters=ROW // 2, eval_sets={"older": (VISITS[:6].assign(age=70), [True] * 6)})


def setup(members):
    """What the folder of format 2 holds, with 3 members and then with 6."""
    net = bvd.Net(lambda: torch.nn.Linear(3, 1), epochs=2, checkpoints=[1], output="binary_logits")
    return net, DATA, bvd.Subsample(members, 10, label_noise=0.1)


def test_a_sweep_stored_in_format_2_opens_whole(tmp_path):
    folder = shutil.copytree(FIXTURES / "sweep-format-2", tmp_path / "old")
    assert [storage.read_metadata(path)["format"] for path in folder.glob("runs/*")] == [2, 2]
    run = bvd.load_sweep(folder).run(seed=0)
    assert (run.output, run.eval_sets, run.epochs) == ("binary_logits", ("main", "older"), (1, 2))
    assert run.columns.to_dict() == VISITS.to_dict()
    assert run.on("older").columns.age.tolist() == [70] * 6
    assert run.clusters.tolist() == (ROW // 2).tolist()
    assert run.row_numbers.tolist() == ROW.tolist()
    assert run.history.shape == (6, 2)
    assert run.stopped_at.tolist() == [2] * 6

    # Clustered draws, too, must stay as they were, or stored sweeps could not be extended.
    sets = setup(6)[2]._draw(DATA, 0, range(6))
    assert torch.equal(run.rows, sets.rows)
    assert torch.equal(run.labels, sets.labels)
    assert run.mask.tolist() == [[row not in rows for row in ROW] for rows in sets.rows.tolist()]

    table = pd.read_csv(folder / "results.csv")
    assert len(table) == 4 * len(run.losses)
    for row in table.itertuples():
        unbiased = row.decomposition != "binary_cross_entropy"  # as it was then
        terms = run.at(row.epoch).on(row.eval_set).decompose(row.decomposition, unbiased=unbiased)
        assert [float(terms.loss), float(terms.variance)] == pytest.approx([row.loss, row.variance], abs=1e-6)


def test_a_sweep_stored_in_format_1_opens_whole(tmp_path):
    folder = shutil.copytree(FIXTURES / "sweep-format-1", tmp_path / "old")
    result = bvd.load_sweep(folder)
    with (folder / "results.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["decomposition"]]
    assert len(rows) == 12
    assert [point["width"] for point, _ in result.failed] == [4]
    for row in rows:
        run = result.run(width=int(row["width"]), epoch=float(row["epoch"]))
        terms = run.decompose(row["decomposition"], unbiased=row["decomposition"] != "cross_entropy")  # as it was then
        assert values(terms) == close([float(row[name]) for name in TERMS], 1e-6)
        assert (run.members, run.classes, run.groups.tolist()) == (4, ("a", "b", "c"), [0, 0, 1, 1])
    assert torch.equal(run.rows, bvd.Disjoint(4, 27)._draw(blobs(), 0, range(4)).rows)
