"""A loss that is defined in one place reaches every part of the library."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import bvd_torch as bvd
from bvd_torch._utils.choices import LOSSES
from bvd_torch.cli import main
from bvd_torch.decompose.call import Shared, compute, read_call
from bvd_torch.decompose.prepared import Kind, Prepared
from bvd_torch.decompose.spec import LossSpec, register
from bvd_torch.decompose.stats.groups import group_members
from tests.support import PLAN, close, curves, values


def cubed_error(
    predictions,
    target,
    *,
    weights=None,
    groups=None,
    clusters=None,
    mask=None,
    ignore_index=None,
    class_dim=-1,
    unbiased=True,
    validate=True,
):
    """Split the squared error of cubes."""
    shared = Shared(weights, groups, clusters, mask, ignore_index, class_dim, unbiased, validate)
    return compute(read_call(SPEC, predictions, shared, target=target))


def prepare(call):
    return Prepared(
        kind=Kind("cubed", "plug-in"),
        formula=formula,
        predictions=call.predictions,
        target=call.target.flatten(),
        groups=group_members(call.groups, len(call.predictions), unbiased=False),
        dtype=torch.float64,
        cost=len(call.predictions),
    )


def formula(part):
    cubes = part.predictions.to(part.dtype).flatten(1) ** 3
    variance = part.groups.mean(cubes**2) - part.groups.mean(cubes) ** 2
    return {"loss": part.groups.mean((cubes - part.target**3) ** 2), "variance": variance}


SPEC = LossSpec(function=cubed_error, label="error of cubes", prepare=prepare)


@pytest.fixture
def toy_loss():
    register(SPEC)
    LOSSES.append(SPEC.name)
    yield
    LOSSES.remove(SPEC.name)


@pytest.mark.slow
def test_a_toy_loss_reaches_every_part(toy_loss, tmp_path, capsys):
    folder = tmp_path / "sweep"
    grid = {"k": [1, 3]}
    sweep = bvd.sweep(lambda k: (bvd.KNN(k), curves(), PLAN), grid, out=folder, progress=False)
    run = sweep.run(k=3)
    reference = bvd.squared(run.outputs**3, run.target**3, unbiased=False)
    expected = close(values(reference))

    assert run.losses == ("squared", "cubed_error")
    assert values(run.decompose("cubed_error")) == expected
    assert float(bvd.variance(run.outputs, cubed_error)) == close(float(reference.variance))

    points = bvd.PointAccumulator("cubed_error")
    for batch in torch.arange(20).split(8):
        points.update(run.outputs[:, batch], run.target[batch])
    members = bvd.MemberAccumulator(cubed_error, run.target)
    for member in run.outputs:
        members.update(member)
    for accumulator in (points, members):
        assert values(accumulator.compute()) == expected
        assert values(accumulator.compute().stderr) == close(values(reference.stderr), 1e-9)

    assert values(sweep.table("cubed_error").iloc[1]) == expected
    assert sweep.plot("cubed_error").axes[0].get_ylabel() == "error of cubes"
    assert values(pd.read_csv(folder / "results.csv").iloc[-1]) == expected

    np.save(tmp_path / "outputs.npy", run.outputs)
    np.save(tmp_path / "target.npy", run.target)
    files = [str(tmp_path / "outputs.npy"), str(tmp_path / "target.npy")]
    assert main(["decompose", *files, "--loss", "cubed-error", "--json"]) == 0
    assert values(SimpleNamespace(**json.loads(capsys.readouterr().out))) == expected
    assert main(["report", str(folder), "--loss", "cubed-error"]) == 0
    assert values(pd.read_csv(folder / "report/table.csv").assign(noise=0).iloc[1]) == expected


@pytest.mark.parametrize(
    "call",
    [
        lambda run: run.decompose("hinge"),
        lambda run: run.ensemble_curve("hinge"),
        lambda run: run.by_point("hinge"),
        lambda run: bvd.variance(run.outputs, "hinge"),
        lambda run: bvd.PointAccumulator("hinge"),
        lambda run: bvd.MemberAccumulator("hinge", run.target),
    ],
)
def test_an_unknown_loss_is_refused(call):
    run = bvd.measure(bvd.KNN(1), curves(), PLAN, progress=False)
    with pytest.raises(ValueError, match=r"must be one of 'zero_one'.*not 'hinge'"):
        call(run)
