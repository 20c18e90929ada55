from dataclasses import replace

import pandas as pd
import pytest

import bvd_torch as bvd
from bvd_torch import cli
from bvd_torch.cli import demo


@pytest.mark.slow
def test_the_demo_shows_double_descent(tmp_path, capsys, monkeypatch):
    assert demo.PLAN.members == 50
    monkeypatch.setattr(demo, "PLAN", replace(demo.PLAN, members=12))  # its first members, to save time
    assert cli.main(["demo", "--out", str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    assert "Zero-one loss" in out
    assert "variance" in out
    assert "100%" in err
    table = pd.read_csv(tmp_path / "results.csv").query("decomposition == 'squared'").set_index("width")
    result = bvd.load_sweep(tmp_path)
    threshold = next(w for w in table.index if result.run(width=w).train_error.median() == 0)
    peak, loss = table.variance.idxmax(), table.loss
    assert abs(list(table.index).index(peak) - list(table.index).index(threshold)) <= 1
    dip = loss.loc[:peak].min()
    assert loss.iloc[0] > dip + 0.1
    assert loss[peak] > dip + 0.1
    assert loss.iloc[-1] < dip - 0.1
    assert (table.bias.diff().dropna() < 0.01).all()
    assert table.bias.iloc[-1] < table.bias.iloc[0] / 4
    assert result.run(width=2).engine == "fused"
    assert (tmp_path / "double_descent.png").read_bytes().startswith(b"\x89PNG")
