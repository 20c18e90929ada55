"""A small sweep whose settings can each be an axis, or be changed."""

import torch

import bvd_torch as bvd
from tests.support import blobs, net64

DATA = blobs()


def setup(width=4, lr=0.05, members=4, data=DATA, size=27, checkpoints=(), epochs=3, engine="loop", **_):
    def optimizer(parameters):
        return torch.optim.SGD(parameters, lr)

    net = net64(
        lambda: bvd.models.mlp(6, [width], 3),
        optimizer=optimizer,
        loss="squared",
        checkpoints=checkpoints,
        epochs=epochs,
        engine=engine,
    )
    return net, data, bvd.Subsample(members, size)


def sweep(grid, out=None, seed=0, version=None, **fixed):
    return bvd.sweep(lambda **point: setup(**fixed | point), grid, out=out, seed=seed, version=version, progress=False)


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}
