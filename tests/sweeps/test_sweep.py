import csv
import math

import numpy as np
import pytest
import torch
from torch import nn

import bvd_torch as bvd
from tests.support import assert_same, close, curves, measure, net64, values
from tests.sweeps.support import DATA, contents, setup, sweep

COLUMNS = ["parameters", "members", "train_error", "loss", "bias", "variance", "noise"]


@pytest.mark.slow
@pytest.mark.parametrize("stored", [False, True])
def test_each_row_is_that_points_measurement(stored, tmp_path):
    result = sweep({"width": np.array([5, 3]), "lr": [0.05, 0.01]}, tmp_path if stored else None, seed=3, engine="auto")
    table = result.table("squared", unbiased=False)
    assert list(table)[:9] == ["width", "lr", *COLUMNS]
    assert table[["width", "lr"]].values.tolist() == [[5, 0.05], [5, 0.01], [3, 0.05], [3, 0.01]]
    for row, point in zip(table.itertuples(), result.points, strict=True):
        run = measure(*setup(**point, engine="auto"), seed=3)
        assert torch.equal(result.run(**point).outputs, run.outputs)
        assert [row.loss, row.bias, row.variance, row.noise] == values(run.squared(unbiased=False))
        assert (row.parameters, row.members, row.train_error) == (10 * row.width + 3, 4, float(run.train_error.mean()))
    if stored:
        assert bvd.load_sweep(tmp_path).table("zero_one").equals(result.table("zero_one"))


def test_a_setup_may_leave_out_its_plan():
    run = bvd.sweep(lambda k: (bvd.KNN(k), DATA), {"k": [1]}, progress=False).run(k=1)
    assert torch.equal(run.outputs, measure(bvd.KNN(1), DATA, bvd.Disjoint(20, 30)).outputs)


def test_setup_may_share_state_with_its_functions():
    settings = {}

    def shared(width):
        settings["width"] = width
        return net64(lambda: bvd.models.mlp(6, [settings["width"]], 3), engine="loop"), DATA, bvd.Fixed(2)

    assert bvd.sweep(shared, {"width": [2, 3]}, progress=False).table("squared").parameters.tolist() == [23, 33]


def test_running_again_trains_only_what_is_missing(tmp_path, trained):
    sweep({"width": [2, 8]}, tmp_path)
    before = contents(tmp_path)
    sweep({"width": [8]}, tmp_path)
    assert sweep({"width": [2, 8]}, tmp_path, members=3).run(width=2).members == 3
    assert trained == [range(4)] * 2
    assert contents(tmp_path) == before
    result = sweep({"width": [2, 4]}, tmp_path, members=6)
    assert trained[2:] == [range(4, 6), range(6)]
    assert_same(result.run(width=2), measure(*setup(2, members=6)))
    whole = bvd.load_sweep(tmp_path).table("squared")
    assert whole[["width", "members"]].values.tolist() == [[2, 6], [4, 6], [8, 4]]


@pytest.mark.slow
def test_an_interrupted_sweep_keeps_what_it_finished(tmp_path, trained):
    def failing(width):
        if width == 4:
            raise RuntimeError("no GPU")
        return setup(width)

    with pytest.raises(RuntimeError, match="no GPU"):
        bvd.sweep(failing, {"width": [2, 4]}, out=tmp_path, progress=False)
    (tmp_path / "runs" / ".left-behind.tmp").write_bytes(b"half")
    assert bvd.load_sweep(tmp_path).points == [{"width": 2}]
    assert len(sweep({"width": [2, 4]}, tmp_path).points) == 2
    assert len(trained) == 2


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    sweep({"width": [2]}, out := tmp_path_factory.mktemp("finished"))
    return out


@pytest.mark.slow
@pytest.mark.parametrize("grid", [{"width": [9, 2]}, {"width": [9]}])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"version": "b"}, "version was absent and is now 'b'"),
        ({"lr": 0.06}, "optimizer.lr was 0.05 and is now 0.06"),
        ({"epochs": 4}, "epochs was 3 and is now 4"),
        ({"size": 20}, "plan.size was 27 and is now 20"),
        ({"data": bvd.Data(DATA.x + 1e-9, DATA.y, DATA.x_eval, DATA.y_eval)}, "data.x differs"),
    ],
)
def test_other_settings_are_refused_and_nothing_is_touched(grid, change, message, finished):
    before = contents(finished)
    with pytest.raises(ValueError, match=f"other settings: at width=2, .*{message}"):
        sweep(grid, finished, **change)
    assert contents(finished) == before


def test_a_folder_that_is_not_this_sweeps_is_refused(finished, tmp_path):
    with pytest.raises(ValueError, match=r"axes are \['width'\], not \['lr'\]"):
        sweep({"lr": [0.1]}, finished)
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(FileExistsError, match="belongs to no sweep"):
        sweep({"width": [2]}, tmp_path)
    with pytest.raises(NotADirectoryError, match="is a file"):
        sweep({"width": [2]}, tmp_path / "results.csv")
    with pytest.raises(ValueError, match="not the folder of a sweep"):
        bvd.load_sweep(tmp_path)


@pytest.mark.slow
def test_a_deleted_shard_is_trained_again(tmp_path, trained):
    sweep({"width": [2]}, tmp_path)
    whole = sweep({"width": [2]}, tmp_path, members=6).run(width=2)
    next(tmp_path.glob("runs/*.0-4.safetensors")).unlink()
    with pytest.raises(ValueError, match="members 0 to 3 of width=2 are missing"):
        bvd.load_sweep(tmp_path).run(width=2)
    assert_same(sweep({"width": [2]}, tmp_path, members=6).run(width=2), whole, tolerance=0)
    assert trained[2:] == [range(4)]


@pytest.mark.slow
@pytest.mark.parametrize("stored", [False, True])
def test_a_point_that_diverges_is_named_and_the_others_are_kept(stored, tmp_path):
    with pytest.warns(UserWarning, match=r"lr=1e\+99 failed: members 0, 1, 2, 3 of 4 diverged"):
        result = sweep({"lr": [0.01, 1e99, 0.05]}, tmp_path if stored else None)
    result = bvd.load_sweep(tmp_path) if stored else result
    table = result.table("squared")
    assert table.loss.isna().tolist() == [False, True, False]
    assert "diverged" in table.failure[1]
    assert [point for point, _ in result.failed] == [{"lr": 1e99}]
    assert "diverged" in repr(result)
    assert math.isnan(result.plot("squared").axes[0].lines[0].get_ydata()[2])  # the largest rate
    with pytest.raises(ValueError, match="has no run"):
        result.run(lr=1e99)


@pytest.mark.slow
def test_a_failed_point_is_tried_again(tmp_path):
    with pytest.warns(UserWarning, match="diverged"):
        sweep({"width": [2]}, tmp_path, lr=1e99)
    assert "diverged" in (tmp_path / "results.csv").read_text()
    assert not sweep({"width": [2]}, tmp_path).failed
    assert not bvd.load_sweep(tmp_path).failed


def test_an_axis_named_like_a_result_does_not_overwrite_it():
    table = sweep({"noise": [0.5], "loss": ["a"], "members": [2, 3], "grid_loss": [1]}).table("squared")
    assert list(table)[:11] == ["grid_noise", "grid_grid_loss", "grid_members", "grid_loss", *COLUMNS]
    assert table.noise.tolist() == [0, 0]
    assert table.grid_noise.tolist() == [0.5, 0.5]


@pytest.mark.slow
def test_any_value_can_label_a_point_and_text_stays_text(tmp_path):
    kinds = ["=1+1", "../up", "A", "a", "é,\n", (3, 4), None, nn.Tanh, True]
    result = sweep({"@kind": kinds}, tmp_path, members=2, epochs=1)
    loaded = bvd.load_sweep(tmp_path)
    assert loaded.points == result.points
    assert len(list(tmp_path.glob("runs/*"))) == len(kinds)
    assert loaded.run(**{"@kind": nn.Tanh}).members == loaded.run(**{"@kind": [3, 4]}).members == 2
    with (tmp_path / "results.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["'@kind"] for row in rows[::2]] == ["'=1+1", "../up", "A", "a", "é,\n", "(3, 4)", "", "Tanh", "True"]
    assert [row["decomposition"] for row in rows[:2]] == ["zero_one", "squared"]
    assert float(rows[1]["bias"]) == result.table("squared").bias[0]


def test_one_member_and_regression_are_stored(tmp_path):
    def regression(members):
        return net64(lambda: nn.Linear(6, 1), engine="loop"), curves(), bvd.Subsample(members, 20)

    bvd.sweep(regression, {"members": [1, 2]}, out=tmp_path, progress=False)
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert [(row["decomposition"], bool(row["loss"]), bool(row["bias"])) for row in rows] == [
        ("squared", True, False),
        ("squared", True, True),
    ]


@pytest.mark.slow
def test_epoch_is_an_axis_where_there_are_checkpoints(tmp_path):
    sweep({"width": [2, 3]}, tmp_path, checkpoints=[1], members=2)
    result = sweep({"width": [2, 3]}, tmp_path, checkpoints=[1])
    table = result.table("squared")
    assert table[["width", "epoch"]].values.tolist() == [[2, 1], [2, 3], [3, 1], [3, 3]]
    early = measure(*setup(3, epochs=1))
    assert_same(result.run(width=3, epoch=1), early)
    assert table.loss[2] == close(float(early.squared().loss))
    assert result.plot("squared", x="epoch").axes[0].lines[1].get_ydata().tolist() == table.loss[2:].tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sweep({}), "at least one name"),
        (lambda: sweep({"width": []}), "no values"),
        (lambda: sweep({"width": 4}), "must be a list, not 4"),
        (lambda: sweep({"width": "24"}), "must be a list"),
        (lambda: sweep({"width": [1, 1.0]}), "comes twice"),
        (lambda: sweep({"width": [lambda: 1]}), "a name that lasts"),
        (lambda: sweep({"size": [61]}), "pool of 60 rows, but is 61\nat the grid point size=61"),
        (lambda: bvd.sweep(lambda width: setup()[:1], {"width": [2]}), r"must return \(learner, data\) or"),
        (lambda: sweep({"width": [2]}).run(width=3), "no point width=3"),
        (lambda: sweep({"width": [2]}).table("hinge"), "'hinge'"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
