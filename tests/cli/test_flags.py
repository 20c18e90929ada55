"""The flags for strata, clusters, given rows, further test sets and out-of-bag evaluation."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import bvd_torch as bvd
from tests.support import assert_same, blobs, measure, mixed_table

SWEEP = "sweep --width 3 --epochs 1 --engine loop --quiet --out out"


@pytest.fixture
def files(bvd_command, tmp_path):
    x, y = mixed_table()
    table = x.assign(zip=["01", "02"] * 40, patient=np.arange(80) // 4, kind=np.array(list("abc"))[y])
    table.to_csv(tmp_path / "t.csv", index=False)
    table[table.kind == "b"].iloc[:, ::-1].to_csv(tmp_path / "b.csv", sep=";", decimal=",", index=False)
    data = blobs()
    np.savez(tmp_path / "a.npz", x=data.x, y=data.y, Site=np.arange(60) // 3)
    np.savez(tmp_path / "fog.npz", x=data.x_eval, y=data.y_eval)
    np.save(tmp_path / "rows.npy", np.arange(60).reshape(3, 20))
    return table


@pytest.mark.slow
def test_a_table_with_clusters_and_a_further_file(bvd_command, files):
    flags = "--data t.csv --target kind --nominal zip --clusters patient --out-of-bag --eval-set b=b.csv --members 9"
    out, _ = bvd_command(f"{SWEEP} {flags} --keep patient")
    run = bvd.load_sweep("out").run(width=3)
    assert "eval_set" in out
    assert run.mask.view(9, 20, 4).diff().count_nonzero() == 0
    same_rows = torch.tensor((files.kind == "b").to_numpy())
    torch.testing.assert_close(run.on("b").outputs, run.outputs[:, same_rows])
    worst = run.on("b").worst_points(count=3)
    assert pd.read_csv("b.csv", sep=";").patient[worst.row].tolist() == worst.patient.tolist()


@pytest.mark.slow
def test_arrays_with_given_rows_and_a_further_file(bvd_command, files):
    bvd_command(f"{SWEEP} --data a.npz --out-of-bag --clusters site --indices rows.npy --eval-set fog=fog.npz")
    run = bvd.load_sweep("out").run(width=3)
    net = bvd.Net(partial(bvd.models.mlp, 6, [3], 3), epochs=1, engine="loop")
    assert_same(run.on("fog"), measure(net, blobs(), bvd.Indices(np.load("rows.npy"))), 1e-6)
    assert run.clusters.tolist() == (np.arange(60) // 3).tolist()


@pytest.mark.slow
def test_stratify(bvd_command, files):
    bvd_command(f"{SWEEP} --data a.npz --pool 40 --members 5 --stratify")
    labels = bvd.load_sweep("out").run(width=3).labels.sort().values
    assert (labels == labels[0]).all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data a.npz --pool 40 --plan fixed --stratify", "--stratify does not apply to --plan fixed"),
        ("--data a.npz --pool 40 --indices rows.npy", "member 2 has the row 40"),
        ("--data a.npz --pool 40 --indices rows.npy --members 3", "--members does not apply to --indices"),
        ("--data a.npz --pool 40 --indices t.csv", "must be a .npy file"),
        ("--data a.npz --pool 40 --clusters ward", "x, y and ward alone"),
        ("--data a.npz --pool 40 --eval-set fog.npz", "must be NAME=FILE"),
        ("--data a.npz --out-of-bag --plan fixed", "leaves no row out"),
        ("--data digits --eval-set fog=fog.npz", "(64,) but one of x of eval_sets['fog'] (6,)"),
        ("--data b.csv --target a --drop kind --eval-set t=t.csv --clusters ward", "no column 'ward'"),
    ],
)
def test_bad_flags_are_refused(bvd_command, files, flags, message):
    assert message in bvd_command(f"{SWEEP} {flags}", status=1)[1]
