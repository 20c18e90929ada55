from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bvd_torch as bvd
from tests.support import blobs, mixed_table, net64


@pytest.mark.slow
def test_users_text_stays_text(bvd_command):
    x, y = mixed_table()
    x.columns = names = ["=1+1", "<b>", "$x^", "$x^$"]
    data = bvd.Data.split(x, np.array(names)[y], pool=50)
    grid = {"<b>": names, "$x^$": ["=1+1", "$x^$"]}
    bvd.sweep(lambda **_: (bvd.ID3(), data, bvd.Subsample(3, 20)), grid, out="<b>", progress=False)
    bvd_command("report <b>")
    page = Path("<b>/report/report.html").read_text()
    assert "<b>" not in page
    assert "&lt;b&gt;" in page
    assert "$x^" in page
    for file in ("results.csv", "report/table.csv"):
        assert set(pd.read_csv(f"<b>/{file}")["<b>"]) == {"'=1+1", *names[1:]}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bvd_torch.MissingClassWarning")
def test_a_report_of_an_unfinished_sweep(bvd_command):
    bvd.sweep(lambda n: (net64(block_size=2), blobs(), bvd.Subsample(6, n)), {"n": [10, 20, 30]}, out="out")
    for pattern in ("n=20.*.4-6.*", "n=30.*.0-2.*"):
        next(Path("out/runs").glob(pattern)).unlink()
    assert "unfinished" in bvd_command("report out --loss cross-entropy")[0]
    assert pd.read_csv("out/report/table.csv").members.fillna(0).tolist() == [6, 4, 0]
