"""The programs behind ``fixtures/release-*``, which those releases wrote and which must never be made again."""

import io
import math
from contextlib import redirect_stderr

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression

import bvd_torch as bvd
from bvd_torch.cli import main


def data(*shape):
    """Whole sixteenths from a formula, which no processor or version of torch rounds differently."""
    index = torch.arange(40 * math.prod(shape))
    x = (index * index * 7919 % 61 - 30).view(40, *shape) / 16
    y = x.flatten(1)[:, :3].argmax(1)
    return bvd.Data(x[:30], y[:30], x[30:], y[30:])


def resnet(out, members=2, **options):
    def setup(width):
        net = bvd.Net(lambda: bvd.models.resnet18(width, 1, 3), epochs=1, batch_size=10, engine="loop")
        return net, data(1, 9, 9), bvd.Subsample(members, 20)

    return bvd.sweep(setup, {"width": [1, 2]}, out=out, device="cpu", progress=False, **options)


def lambda_optimizer(out, members=2, **options):
    def setup(rate):
        net = bvd.Net(
            lambda: bvd.models.mlp(6, [5], 3),
            epochs=3,
            batch_size=8,
            optimizer=lambda parameters: torch.optim.SGD(parameters, lr=rate, momentum=0.9),
            scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
            checkpoints=[1],
        )
        return net, data(6), bvd.Subsample(members, 20, label_noise=0.1)

    return bvd.sweep(setup, {"rate": [0.1, 0.01]}, out=out, device="cpu", progress=False, **options)


def regression(out, members=2, same_experiment=False):
    table = out.parent / "houses.csv"
    rows = [f"{row % 7},{row * 5 % 11},{100.5 + 3 * (row % 7) + row % 4}" for row in range(32)]
    table.write_text("\n".join(["rooms,age,price", *rows]))
    flags = f"--target price --pool 16 --width 2,3 --members {members} --size 8 --epochs 2 --device cpu"
    flags += " --plan subsample" + " --same-experiment" * same_experiment
    with redirect_stderr(io.StringIO()) as errors:
        status = main(["sweep", "--data", str(table), "--out", str(out), *flags.split()])
    if status:
        raise ValueError(errors.getvalue())
    return bvd.load_sweep(out)


def one_run(engine):
    def model():
        return torch.nn.Sequential(
            torch.nn.Linear(6, 5, dtype=torch.float64), torch.nn.Tanh(), torch.nn.Linear(5, 3, dtype=torch.float64)
        )

    net = bvd.Net(model, epochs=4, batch_size=8, clip_norm=0.5, checkpoints=[2], engine=engine)
    return bvd.measure(net, data(6), bvd.Bootstrap(3, 20, label_noise=0.2), seed=7, device="cpu", progress=False)


def visits():
    row = np.arange(30)
    table = pd.DataFrame({"age": 40 + row * 7 % 31, "site": np.array(["north", "south"])[row % 2]})
    return table, table.age > 55


def custom(out, members=2, **options):
    def fit(rows, seed, device):
        model = torch.nn.Linear(6, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        x, y = rows[:]
        for _ in range(5):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        return model

    def setup(size):
        return bvd.Custom(fit), data(6), bvd.Disjoint(members, size)

    return bvd.sweep(setup, {"size": [12, 15]}, out=out, device="cpu", progress=False, **options)


def estimator(out, members=2, first_row=0, **options):
    table, ill = visits()
    rows = bvd.Data.split(table, ill, pool=20, eval_sets={"older": (table[:6].assign(age=70), [True] * 6)})
    plan = bvd.Indices([list(range(member, member + 16)) for member in range(first_row, first_row + members)])

    def setup(strength):
        return bvd.Estimator(LogisticRegression(C=strength), jobs=1), rows, plan

    return bvd.sweep(setup, {"strength": [0.5, 2.0]}, out=out, device="cpu", progress=False, **options)


def crossed(out, members=2, **options):
    """It has ``members`` seeds for each of two samples."""

    def setup(width):
        net = bvd.Net(lambda: bvd.models.mlp(6, [width], 3), epochs=2, batch_size=8, checkpoints=[1])
        return net, data(6), bvd.Crossed(20, samples=2, seeds=members)

    return bvd.sweep(setup, {"width": [2, 3]}, out=out, device="cpu", progress=False, **options)


def built_in(out, **options):
    """It holds no code of a user's, so its fingerprints are the same under every version of Python."""
    rows = data(6)
    rows = rows.with_eval_sets({"shifted": (rows.x_eval + 1, rows.y_eval)})
    setups = {
        "knn": (bvd.KNN(3), rows, bvd.Indices(torch.arange(30).view(2, 15))),
        "ridge": (bvd.LeastSquares(ridge=0.5), rows, bvd.Disjoint(2, label_noise=0.1)),
    }
    return bvd.sweep(lambda kind: setups[kind], {"kind": [*setups]}, out=out, device="cpu", progress=False, **options)
