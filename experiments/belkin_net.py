"""Belkin et al. (2019): one hidden layer on MNIST, trained on the squared loss.

They place the interpolation threshold where the parameters number ten times the rows. Up to there each net starts from
the next narrower one's trained weights, and beyond it afresh. As a control, some of the narrow nets also
start afresh.
"""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from common import Experiment, both_tables
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, Dataset

import bvd_torch as bvd

WIDTHS = [4, 7, 10, 15, 20, 30, 40, 50]  # up to the threshold

experiment = Experiment(__doc__)
data = experiment.mnist()
members, size, epochs = experiment.pick((3, 400, 40), (4, 4000, 1000), (10, 4000, 6000))
reused = experiment.pick([4, 5], WIDTHS, WIDTHS)
afresh = experiment.pick([5, 30], [10, 15, 30, 50, 64, 128], [*WIDTHS, 64, 128, 256, 1000])
weights = experiment.folder("weights")
weights.mkdir(parents=True, exist_ok=True)


def fresh(width: int) -> nn.Module:
    return bvd.models.mlp(784, [width], 10)


def widened(width: int, narrower: dict[str, torch.Tensor]) -> nn.Module:
    """Build a net of the narrower one's units, beside new ones whose weights are normal with variance 0.01."""
    net = fresh(width)
    for name, tensor in net.state_dict().items():
        tensor.normal_(std=0.1)
        tensor[tuple(map(slice, narrower[name].shape))] = narrower[name]
    return net


def learner(model: Callable[[], nn.Module]) -> bvd.Net:
    sgd = partial(torch.optim.SGD, lr=0.002, momentum=0.95)
    return bvd.Net(model, epochs=epochs, batch_size=200, optimizer=sgd, loss="squared")


def fit(width: int, dataset: Dataset, seed: int, device: torch.device) -> nn.Module:
    """Train one member at one width, and save its weights for the next width."""
    place = reused.index(width)
    if place == 0:
        model = partial(fresh, width)
    else:
        model = partial(widened, width, load_file(weights / f"{reused[place - 1]}-{seed}.safetensors"))
    x, y = next(iter(DataLoader(dataset, batch_size=size)))
    own = bvd.Data(x, y, x[:1], y[:1])  # the sweep predicts at the real points
    run = bvd.measure(learner(model), own, bvd.Fixed(1), seed=seed, device=device, progress=False, keep_modules=True)
    assert run.modules is not None
    save_file(run.modules[0].state_dict(), weights / f"{width}-{seed}.safetensors")
    return run.modules[0]


def setup(width: int, start: str) -> tuple[bvd.Net | bvd.Custom, bvd.Data, bvd.Disjoint]:
    plan = bvd.Disjoint(members, size)
    if start == "reused":
        return bvd.Custom(partial(fit, width), output="values"), data, plan
    return learner(partial(fresh, width)), data, plan


# One width at a time, so that the narrower net is there. Both kinds of start are stored in one folder.
# A sweep's probe is no member and has no narrower net, so these results are compared by their settings and code.
warnings.filterwarnings("ignore", "a probe member could not be trained")
for width in reused:
    experiment.sweep(setup, {"width": [width], "start": ["reused"]})
experiment.sweep(setup, {"width": afresh, "start": ["fresh"]})
result = bvd.load_sweep(experiment.folder())

figure = result.plot("squared", threshold=reused[-1], figsize=(10, 6.5))
figure.suptitle(f"One hidden layer on {size:,} rows of MNIST, {members} members, {epochs:,} epochs at each width")
experiment.save(both_tables(result), figure)
