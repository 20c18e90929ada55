"""The scripts at a tiny size."""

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
# What each table must show even at the tiny size.
GENERATED = {
    "kw_majority": lambda t: t.variance[0] > 0.24 and 0.5 < t.loss[0] < 0.55 and t.variance[3] < -0.45,
    "blog_linear": lambda t: (t.noise == 4).all() and t.bias[5] == pytest.approx((25 / 12) ** 2, rel=0.3),
    "blog_tradeoff": lambda t: t.bias[1] < t.bias[0] and t.variance[3] > t.variance[2],
    "blog_interpolation": lambda t: (t.train_error[2:] == 0).all() and t.variance[3] < t.variance[2],
    "min_norm": lambda t: t.variance[:4].tolist() == pytest.approx(t.theory_variance[:4].tolist(), rel=0.35),
    "mnist1d_widths": lambda t: t.parameters[1] == 41 * 16 + 17 * 16 + 17 * 10,
    "conv_double_descent": lambda t: t.train_error[2] > t.train_error[5] == 0 < t.variance[5],
    "wrong_labels": lambda t: len(t) == 2 and (t.auroc > 0.95).all(),
    "calibration": lambda t: t.difference[0] > max(t.difference[3], 0),
}
PUBLIC = {
    "kw_table1": lambda t: t[["features", "rows"]].values.tolist() == [[38, 898], [25, 3163]],
    "kw_figure1": lambda t: (t.uncorrected > t.corrected).all(),
    "kw_figure2": lambda t: t.train_error[0] == 0 < t.train_error[2],
    "kw_figure3": lambda t: len(t) == 6 and (t.loss < 0.15).all(),
    "belkin_features": lambda t: t.loss[:3].idxmax() == 1,
    "belkin_forest": lambda t: t.train_error[0] > t.train_error[1] == 0 and t.loss[2] < t.loss[1],
    "mnist_rows": lambda t: (
        len(suspects := t.dropna(subset="suggested")) and (suspects.suggested != suspects.label).all()
    ),
    "recipe_ablation": lambda t: t.difference[0] == pytest.approx(t.difference[1] + t.difference[2], abs=1e-6),
}


@pytest.fixture
def run(monkeypatch):
    """Runs a script, and gives its variables."""
    monkeypatch.syspath_prepend(FOLDER)

    def script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")

    return script


@pytest.fixture
def tiny(run, tmp_path, request):
    """Runs a script at its tiny size, and gives its table and its variables."""

    def script(name):
        data = [] if name in GENERATED else ["--data", request.getfixturevalue("shared_data")]
        variables = run(name, "--tiny", "--out", tmp_path, *data)
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return pd.read_csv(tmp_path / f"{name}.csv"), variables

    return script


@pytest.mark.filterwarnings("ignore:no row.s influence stands out")  # a tiny size has too few members
@pytest.mark.parametrize("name", GENERATED | PUBLIC)
def test_a_script_writes_its_table_and_figure(name, tiny):
    assert (GENERATED | PUBLIC)[name](tiny(name)[0])


def test_belkins_nets_go_on_from_the_narrower_ones_weights(tiny):
    table, variables = tiny("belkin_net")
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
    assert likeness.argmax(0).tolist() == [0, 1, 2] and likeness.diag().min() > 0.8


def test_yangs_bias_falls_and_the_variance_has_a_peak(tiny):
    table, variables = tiny("yang")
    narrow, middle, wide = table.query("decomposition == 'squared'").itertuples()
    assert narrow.bias > middle.bias > wide.bias
    assert narrow.variance < middle.variance > wide.variance
    run = variables["result"].run(width=middle.width)
    assert sorted(run.rows.flatten().tolist()) == list(range(1000))
    assert middle.variance == pytest.approx(float(run.outputs.softmax(-1).var(0).sum(-1).mean()), rel=1e-5)
    expected = F.mse_loss(run.outputs[0].softmax(-1), torch.eye(10)[run.target])
    assert float(variables["loss"](run.outputs[0], run.target)) == pytest.approx(float(expected))


def test_neals_bias_and_the_variance_from_the_seed_fall_with_width(tiny):
    table, variables = tiny("neal")
    from_seed = table["seed"] + table["sample × seed"]
    assert table.bias[1] < table.bias[0] and from_seed[1] < from_seed[0] / 2
    run = variables["sources"].run(width=table.width[1])
    by_sample = torch.stack([run.outputs[(run.rows == rows).all(1)] for rows in run.rows.unique(dim=0)])
    assert from_seed[1] == pytest.approx(float(by_sample.softmax(-1).var(1).sum(-1).mean()), rel=1e-4)


def test_nakkirans_resnets_learn_and_each_row_is_its_checkpoint(tiny):
    table, variables = tiny("nakkiran")
    table = table.query("data == 'CIFAR-10' and decomposition == 'zero_one'")
    errors = table.groupby("epoch").train_error.mean()
    assert errors.iloc[-1] < errors.iloc[0]
    for row in table.itertuples():
        trained = variables["result"].run(width=row.width, epoch=row.epoch)
        first, second = trained.outputs.argmax(-1)
        assert row.loss == pytest.approx(float((torch.stack([first, second]) != trained.target).float().mean()))
        assert row.variance == pytest.approx(float((first != second).float().mean()) / 2)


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
    assert PUBLIC["kw_table1"](pd.read_csv(tmp_path / "kw_table1.csv"))


def test_interval_coverage(run, tmp_path):
    run("interval_coverage", "--repeats", 10, "--cases", "squared", "--out", tmp_path)
    table = pd.read_csv(tmp_path / "coverage.csv")
    assert len(table) == 16 and table[["loss", "bias", "variance"]][:6].mean().min() > 0.8


def test_training_loop(run, capsys):
    run("training_loop", "--epochs", 3, "--members", 3)
    losses = [float(line.split()[3]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 3 and losses[2] < losses[0]
