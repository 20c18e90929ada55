"""The scripts of the gallery, each at its tiny size, with what its table must show even there."""

import gzip
import runpy
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import bvd_torch as bvd

# Tiny training sets lack classes, and matplotlib copies tensors in a way that NumPy deprecates.
pytestmark = pytest.mark.filterwarnings("ignore:.*have no training row", "ignore:__array__ implementation")
FOLDER = Path(__file__).parents[1] / "experiments"
KW_SIZES = [[38, 898], [25, 3163]]  # the features and rows of anneal and hypothyroid


@pytest.fixture
def run(monkeypatch):
    """Give a function that runs a script and returns its variables."""
    monkeypatch.syspath_prepend(FOLDER)

    def script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")

    return script


@pytest.fixture
def tiny(run, tmp_path):
    """Give a function that runs a script at its tiny size, and returns its table and its variables."""

    def script(name, data=None):
        variables = run(name, "--tiny", "--out", tmp_path, *(["--data", data] if data else []))
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return pd.read_csv(tmp_path / f"{name}.csv"), variables

    return script


@pytest.fixture
def small_data(shared_data, tmp_path):
    """Unpack only MNIST's first rows, as the tiny size takes no more. One test below reads the whole archives."""
    raw = tmp_path / "data/MNIST/raw"
    raw.mkdir(parents=True)
    rows = 1000
    for archive in (shared_data / "MNIST/raw").glob("*.gz"):
        shape_bytes, row_bytes = (8, 28 * 28) if "images" in archive.name else (0, 1)
        with gzip.open(archive) as file:
            magic, _count, rest = file.read(4), file.read(4), file.read(shape_bytes + rows * row_bytes)
        (raw / archive.stem).write_bytes(magic + rows.to_bytes(4) + rest)
    (tmp_path / "data/cifar10-subset.npz").symlink_to(shared_data / "cifar10-subset.npz")
    return tmp_path / "data"


def test_straight_lines_have_the_bias_of_the_closed_form(tiny):
    table, _ = tiny("blog_linear")
    assert (table.noise == 4).all()
    assert table.bias[5] == pytest.approx((25 / 12) ** 2, rel=0.3)


@pytest.mark.slow
def test_bias_gives_way_to_variance(tiny):
    table, _ = tiny("blog_tradeoff")
    assert table.bias[1] < table.bias[0]
    assert table.variance[3] > table.variance[2]


@pytest.mark.slow
def test_the_variance_falls_after_interpolation(tiny):
    table, _ = tiny("blog_interpolation")
    assert (table.train_error[2:] == 0).all()
    assert table.variance[3] < table.variance[2]


@pytest.mark.slow
def test_minimum_norm_has_the_variance_of_the_closed_form(tiny):
    table, _ = tiny("min_norm")
    assert table.variance[:4].tolist() == pytest.approx(table.theory_variance[:4].tolist(), rel=0.35)


@pytest.mark.slow
def test_mnist1d_has_two_hidden_layers(tiny):
    table, _ = tiny("mnist1d_widths")
    assert table.parameters[1] == 41 * 16 + 17 * 16 + 17 * 10


@pytest.mark.slow
def test_the_wider_convolutional_net_interpolates(tiny):
    table, _ = tiny("conv_double_descent")
    assert table.train_error[2] > table.train_error[5] == 0
    assert table.variance[5] > 0


@pytest.mark.slow
def test_both_methods_find_the_wrong_labels(tiny):
    table, _ = tiny("wrong_labels")
    assert len(table) == 2
    assert (table.auroc > 0.95).all()


@pytest.mark.slow
def test_a_temperature_takes_back_what_label_smoothing_costs(tiny):
    table, _ = tiny("calibration")
    assert table.difference[0] > max(table.difference[3], 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:no row.s influence stands out")  # the tiny size has too few members
def test_mnists_suspects_get_another_label(tiny, small_data):
    table, _ = tiny("mnist_rows", small_data)
    suspects = table.dropna(subset="suggested")
    assert len(suspects) > 0
    assert (suspects.suggested != suspects.label).all()


@pytest.mark.slow
def test_a_recipes_differences_add_up(tiny, shared_data):
    table, _ = tiny("recipe_ablation", shared_data)
    assert table.difference[0] == pytest.approx(table.difference[1] + table.difference[2], abs=1e-6)


def test_the_majority_vote_has_a_negative_variance_under_some_definitions(tiny):
    table, _ = tiny("kw_majority")
    assert 0.5 < table.loss[0] < 0.55
    assert table.variance[0] > 0.24
    assert table.variance[3] < -0.45


def test_kohavi_and_wolperts_data_sets_have_the_papers_sizes(tiny, shared_data):
    table, _ = tiny("kw_table1", shared_data)
    assert table[["features", "rows"]].values.tolist() == KW_SIZES


@pytest.mark.slow
def test_the_correction_lowers_the_bias(tiny, shared_data):
    table, _ = tiny("kw_figure1", shared_data)
    assert (table.uncorrected > table.corrected).all()


@pytest.mark.slow
def test_only_one_neighbour_interpolates(tiny, shared_data):
    table, _ = tiny("kw_figure2", shared_data)
    assert table.train_error[0] == 0 < table.train_error[2]


@pytest.mark.slow
def test_trees_and_their_votes_learn(tiny, shared_data):
    table, _ = tiny("kw_figure3", shared_data)
    assert len(table) == 6
    assert (table.loss < 0.15).all()


@pytest.mark.slow
def test_belkins_features_peak_at_the_threshold(tiny, small_data):
    table, _ = tiny("belkin_features", small_data)
    assert table.loss[:3].idxmax() == 1


@pytest.mark.slow
def test_belkins_forest_improves_on_its_interpolating_tree(tiny, shared_data):
    table, _ = tiny("belkin_forest", shared_data)
    assert table.train_error[0] > table.train_error[1] == 0
    assert table.loss[2] < table.loss[1]


@pytest.mark.slow
def test_belkins_nets_go_on_from_the_narrower_ones_weights(tiny, small_data):
    table, variables = tiny("belkin_net", small_data)
    rows = table.query("decomposition == 'squared'").set_index(["start", "width"])
    assert rows.train_error["fresh", 30] < rows.train_error["fresh", 5] / 2
    run = variables["result"].run(width=5, start="reused")
    by_hand = (run.outputs - torch.eye(10)[run.target]).square().sum(-1).mean()
    assert rows.loss["reused", 5] == pytest.approx(float(by_hand))

    # Of all the narrower nets, each member's first units are like those of its own.
    narrow, wide = (
        torch.stack([load_file(path)["1.weight"][:4].flatten() for path in sorted(variables["weights"].glob(f"{n}-*"))])
        for n in (4, 5)
    )
    likeness = F.cosine_similarity(narrow[:, None], wide, dim=-1)
    assert likeness.argmax(0).tolist() == [0, 1, 2]
    assert likeness.diag().min() > 0.8


@pytest.mark.slow
def test_yangs_bias_falls_and_the_variance_has_a_peak(tiny, small_data):
    table, variables = tiny("yang", small_data)
    narrow, middle, wide = table.query("decomposition == 'squared'").itertuples()
    assert narrow.bias > middle.bias > wide.bias
    assert narrow.variance < middle.variance > wide.variance
    run = variables["result"].run(width=middle.width)
    assert sorted(run.rows.flatten().tolist()) == list(range(1000))
    assert middle.variance == pytest.approx(float(run.outputs.softmax(-1).var(0).sum(-1).mean()), rel=1e-5)
    expected = F.mse_loss(run.outputs[0].softmax(-1), torch.eye(10)[run.target])
    assert float(variables["loss"](run.outputs[0], run.target)) == pytest.approx(float(expected))


@pytest.mark.slow
def test_neals_bias_and_the_variance_from_the_seed_fall_with_width(tiny, small_data):
    table, variables = tiny("neal", small_data)
    from_seed = table["seed"] + table["sample × seed"]
    assert table.bias[1] < table.bias[0]
    assert from_seed[1] < from_seed[0] / 2
    run = variables["sources"].run(width=table.width[1])
    by_sample = torch.stack([run.outputs[(run.rows == rows).all(1)] for rows in run.rows.unique(dim=0)])
    assert from_seed[1] == pytest.approx(float(by_sample.softmax(-1).var(1).sum(-1).mean()), rel=1e-4)


@pytest.mark.slow
def test_nakkirans_resnets_learn_and_each_row_is_its_checkpoint(tiny, small_data):
    table, variables = tiny("nakkiran", small_data)
    table = table.query("data == 'CIFAR-10' and decomposition == 'zero_one'")
    errors = table.groupby("epoch").train_error.mean()
    assert errors.iloc[-1] < errors.iloc[0]
    for row in table.itertuples():
        trained = variables["result"].run(width=row.width, epoch=row.epoch)
        first, second = trained.outputs.argmax(-1)
        assert row.loss == pytest.approx(float((torch.stack([first, second]) != trained.target).float().mean()))
        assert row.variance == pytest.approx(float((first != second).float().mean()) / 2)


@pytest.mark.slow
def test_without_data_a_script_asks_the_public_homes(run, tmp_path, shared_data, monkeypatch):
    def download(url, path):
        assert url.endswith("thyroid-disease/hypothyroid.data")
        (tmp_path / "rows").write_text((shared_data / "uci/hypothyroid.csv").read_text().partition("\n")[2])
        return shutil.copy(tmp_path / "rows", path), None

    def openml(number, root, **options):
        return bvd.datasets.table(shared_data / {2: "uci/anneal.arff"}[number], **options)

    monkeypatch.setattr("urllib.request.urlretrieve", download)
    monkeypatch.setattr(bvd.datasets, "openml", openml)
    run("kw_table1", "--tiny", "--out", tmp_path)
    assert pd.read_csv(tmp_path / "kw_table1.csv")[["features", "rows"]].values.tolist() == KW_SIZES


@pytest.mark.slow
def test_interval_coverage(run, tmp_path):
    run("interval_coverage", "--repeats", 10, "--cases", "squared(?!, kernel)|Poisson", "--out", tmp_path)
    table = pd.read_csv(tmp_path / "coverage.csv")
    assert len(table) == 15
    assert table[["loss", "bias", "variance"]][:6].mean().min() > 0.8


def test_training_loop(run, capsys):
    run("training_loop", "--epochs", 3, "--members", 3)
    losses = [float(line.split()[3]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 3
    assert losses[2] < losses[0]
