"""Sweeps, and readers of figures and pages, that several tests of reports use."""

from functools import cache
from html.parser import HTMLParser

import pytest
import torch

import bvd_torch as bvd
from tests.support import blobs, net64


def ridge_sweep(grid, data=None, members=6):
    """Each grid point gets the next larger ridge."""
    data, ridges = data or blobs(), {}

    def setup(**point):
        ridge = ridges.setdefault(str(point), 1.0 + 5 * len(ridges))
        return bvd.LeastSquares(ridge), data, bvd.Subsample(members, 27)

    return bvd.sweep(setup, grid, progress=False)


@cache
def family():
    return ridge_sweep({"method": ["none", "dropout", "mixup"], "width": [2, 4]})


@cache
def shifted():
    """Checkpoints and two evaluation sets. The last rate diverges."""
    plain = blobs()
    fog = (plain.x_eval[:15] + 1, plain.y_eval[:15])
    data = bvd.Data(plain.x, plain.y, plain.x_eval, plain.y_eval, eval_sets={"fog": fog})

    def setup(lr):
        net = net64(optimizer=lambda parameters: torch.optim.SGD(parameters, lr), loss="squared", checkpoints=[1])
        return net, data, bvd.Subsample(4, 27)

    with pytest.warns(UserWarning, match="diverged"):
        return bvd.sweep(setup, {"lr": [0.01, 0.05, 1e200]}, progress=False)


def page_cells(html):
    """The tags of a page, and its pieces of text."""
    parser, tags, texts = HTMLParser(), set(), []
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(html)
    return tags, texts


def lines(ax):
    return {line.get_label(): line for line in ax.lines}
