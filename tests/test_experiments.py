"""The scripts at a tiny size."""

import runpy
import sys
from pathlib import Path

import pandas as pd


def run(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(Path(__file__).parents[1] / "experiments" / f"{name}.py"), run_name="__main__")


def test_interval_coverage(tmp_path, monkeypatch):
    run("interval_coverage", monkeypatch, "--repeats", 10, "--out", tmp_path)
    table = pd.read_csv(tmp_path / "coverage.csv")
    assert len(table) == 11 and table[["loss", "bias", "variance"]][:6].mean().min() > 0.8


def test_training_loop(monkeypatch, capsys):
    run("training_loop", monkeypatch, "--epochs", 3, "--members", 3)
    losses = [float(line.split()[3]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 3 and losses[2] < losses[0]
