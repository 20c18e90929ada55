"""What each ingredient of training does to the bias and the variance of a small ResNet on CIFAR-10.

Each is added alone to a plain recipe, and then all but Mixup together. Members share their rows, initial weights and
batches across the recipes, so the differences are paired. The full size needs a GPU.
"""

from functools import partial
from typing import Any

import torch
from common import Experiment, legend_below, panels, stack

import bvd_torch as bvd

experiment = Experiment(__doc__)
data = experiment.cifar10()
width, members, size, epochs = experiment.pick((1, 4, 100, 1), (4, 8, 3250, 20), (16, 10, 25_000, 100))
batch_size = 64
steps = epochs * size / batch_size

ingredients: dict[str, dict[str, Any]] = {
    "crops and flips": {"augment": bvd.CropFlip()},
    "Cutout": {"augment": bvd.Cutout(8)},
    "Mixup": {"mix": bvd.Mixup(0.4)},
    "CutMix": {"mix": bvd.CutMix(1.0)},
    "label smoothing": {"loss": torch.nn.CrossEntropyLoss(label_smoothing=0.1)},
    "warm-up and cosine": {"scheduler": bvd.WarmupCosine(0.05)},
    "averaged weights": {"ema": 1 - 1 / max(2, round(steps / 10))},  # over about a tenth of the training
}
together = {key: value for own in ingredients.values() for key, value in own.items()}
recipes = {"plain": {}, **ingredients, "together": together | {"augment": [bvd.CropFlip(), bvd.Cutout(8)]}}


def setup(recipe: str) -> tuple[bvd.Net, bvd.Data, bvd.Disjoint]:
    model = partial(bvd.models.resnet18, width)
    sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=5e-4)
    net = bvd.Net(model, epochs=epochs, batch_size=batch_size, drop_last=True, optimizer=sgd, **recipes[recipe])
    return net, data, bvd.Disjoint(members, size)


result = experiment.sweep(setup, {"recipe": experiment.pick(["plain", "together"], list(recipes), list(recipes))})
baseline = {"recipe": "plain"}
losses = ("squared", "zero_one")
figure, axes = panels(2, height=4.6)
for ax, loss in zip(axes, losses, strict=True):
    result.plot_comparison(loss, baseline, ax=ax, legend=False, xlabel=f"change in {loss.replace('_', '-')} loss")
axes[0].set_yticklabels([label.get_text().removeprefix("recipe = ") for label in axes[0].get_yticklabels()])
axes[1].set_yticklabels([])
legend_below(figure)
title = f"ResNet-18 of width {width} on {size:,} rows of CIFAR-10: {members} members, {epochs} epochs"
figure.suptitle(f"{title}, against a plain recipe")
print(result.table("zero_one").to_string(index=False))
experiment.save(stack("of", {loss: result.compare(loss, baseline) for loss in losses}), figure)
