"""The scripts at a tiny size."""

import runpy
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

import bvd_torch as bvd

FOLDER = Path(__file__).parents[1] / "experiments"
# What each table must show even at the tiny size.
GENERATED = {
    "kw_majority": lambda t: t.variance[0] > 0.24 and 0.5 < t.loss[0] < 0.55 and t.variance[3] < -0.45,
    "blog_linear": lambda t: (t.noise == 4).all() and t.bias[5] == pytest.approx((25 / 12) ** 2, rel=0.3),
    "blog_tradeoff": lambda t: t.bias[1] < t.bias[0] and t.variance[3] > t.variance[2],
    "blog_interpolation": lambda t: (t.train_error[2:] == 0).all() and t.variance[3] < t.variance[2],
    "min_norm": lambda t: t.variance[:4].tolist() == pytest.approx(t.theory_variance[:4].tolist(), rel=0.35),
    "mnist1d_widths": lambda t: t.parameters[1] == 41 * 16 + 17 * 16 + 17 * 10,
}
PUBLIC = {
    "kw_table1": lambda t: t[["features", "rows"]].values.tolist() == [[38, 898], [25, 3163]],
    "kw_figure1": lambda t: (t.uncorrected > t.corrected).all(),
    "kw_figure2": lambda t: t.train_error[0] == 0 < t.train_error[2],
    "kw_figure3": lambda t: len(t) == 6 and (t.loss < 0.15).all(),
    "belkin_features": lambda t: t.loss[:3].idxmax() == 1,
    "belkin_net": lambda t: t.parameters[1] == 785 * 8 + 90,
    "belkin_forest": lambda t: t.train_error[0] > t.train_error[1] == 0 and t.loss[2] < t.loss[1],
    "yang": lambda t: t.parameters[1] == 794 * 8,
    "neal": lambda t: {"sample", "seed", "sample × seed"} < set(t),
    "nakkiran": lambda t: t[["width", "epoch"]].values.tolist() == [[1, 1], [1, 2], [2, 1], [2, 2]],
}


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)

    def script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")

    return script


@pytest.mark.parametrize("name", GENERATED | PUBLIC)
def test_a_script_writes_its_table_and_figure(name, run, tmp_path, request):
    data = ["--data", request.getfixturevalue("shared_data")] if name in PUBLIC else []
    run(name, "--tiny", "--out", tmp_path, *data)
    assert (GENERATED | PUBLIC)[name](pd.read_csv(tmp_path / f"{name}.csv"))
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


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
    run("interval_coverage", "--repeats", 10, "--out", tmp_path)
    table = pd.read_csv(tmp_path / "coverage.csv")
    assert len(table) == 11 and table[["loss", "bias", "variance"]][:6].mean().min() > 0.8


def test_training_loop(run, capsys):
    run("training_loop", "--epochs", 3, "--members", 3)
    losses = [float(line.split()[3]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 3 and losses[2] < losses[0]
