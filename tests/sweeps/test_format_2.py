"""``fixtures/sweep-format-2`` is as that format's first release wrote it, and must never be made again."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import bvd_torch as bvd
from bvd_torch.results import storage

FIXTURE = Path(__file__).parents[1] / "fixtures" / "sweep-format-2"
ROW = np.arange(24)
VISITS = pd.DataFrame({"age": 40 + ROW * 7 % 31, "site": np.array(["north", "south"])[ROW % 2]})
ILL = VISITS.age > 55
DATA = bvd.Data.out_of_bag(VISITS, ILL, clusters=ROW // 2, eval_sets={"older": (VISITS[:6].assign(age=70), [True] * 6)})


def setup(members):
    """What the fixture holds, with 3 members and then with 6."""
    net = bvd.Net(lambda: torch.nn.Linear(3, 1), epochs=2, checkpoints=[1], output="binary_logits")
    return net, DATA, bvd.Subsample(members, 10, label_noise=0.1)


def test_a_sweep_stored_in_format_2_opens_whole(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "old")
    assert [storage.read_metadata(path)["format"] for path in folder.glob("runs/*")] == [2, 2]
    run = bvd.load_sweep(folder).run(seed=0)
    assert (run.output, run.eval_sets, run.epochs) == ("binary_logits", ("main", "older"), (1, 2))
    assert run.columns.to_dict() == VISITS.to_dict() and run.on("older").columns.age.tolist() == [70] * 6
    assert run.clusters.tolist() == (ROW // 2).tolist() and run.row_numbers.tolist() == ROW.tolist()
    assert run.history.shape == (6, 2) and run.stopped_at.tolist() == [2] * 6

    # Clustered draws, too, must stay as they were, or stored sweeps could not be extended.
    sets = setup(6)[2]._draw(DATA, 0, range(6))
    assert torch.equal(run.rows, sets.rows) and torch.equal(run.labels, sets.labels)
    assert run.mask.tolist() == [[row not in rows for row in ROW] for rows in sets.rows.tolist()]

    table = pd.read_csv(folder / "results.csv")
    assert len(table) == 4 * len(run.losses)
    for row in table.itertuples():
        unbiased = row.decomposition != "binary_cross_entropy"  # as it was then
        terms = run.at(row.epoch).on(row.eval_set).decompose(row.decomposition, unbiased=unbiased)
        assert [float(terms.loss), float(terms.variance)] == pytest.approx([row.loss, row.variance], abs=1e-6)
