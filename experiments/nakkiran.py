"""Nakkiran et al. (2019): double descent of ResNet-18 with wrong labels, over width and over epochs.

The default trains on disjoint halves of 6,500 CIFAR-10 images, with SGD and no augmentation, so that narrow nets
interpolate within 30 epochs. Double descent over epochs is also looked for on MNIST. The full size is the paper's,
with Adam, crops and flips, and needs a GPU and days.
"""

from functools import partial

import pandas as pd
import torch
from common import Experiment, both_tables, legend_below, panels, stack
from torch.nn import functional as F

import bvd_torch as bvd

PAPER_WIDTHS = [*range(1, 13), 14, 16, 20, 24, 32, 48, 64]
PAPER_EPOCHS = [1, 3, 10, 30, 100, 200, 400, 1000, 2000, 4000]
MNIST_EPOCHS = [1, 2, 3, 5, 8, 12, 20, 30, 45, 60]

experiment = Experiment(__doc__, takes_widths=True)
is_papers = experiment.pick(False, False, True)
widths = experiment.widths or experiment.pick([1, 2], [1, 2, 3, 4, 6, 8, 16], PAPER_WIDTHS)
epochs = experiment.pick([1, 12], [2, 4, 7, 10, 15, 30], PAPER_EPOCHS)
members, size = experiment.pick((2, 16), (10, 3200), (5, 50_000))
# Where the loss should start, turn twice and end. They were fixed after a trial with other members.
turning_widths = experiment.pick([1, 2], [1, 2, 3, 16], [1, 5, 11, 64])
turning_epochs = experiment.pick([1, 2], [1, 5, 20, 60], [1, 5, 20, 60])


def inverse_root(epoch: int) -> float:
    return float((1 + epoch / 10) ** -0.5)


def resnet(width: int, channels: int, epochs: list[int]) -> bvd.Net:
    net = partial(bvd.Net, partial(bvd.models.resnet18, width, channels), epochs=epochs[-1], checkpoints=epochs[:-1])
    if is_papers and channels == 3:
        return net(optimizer=partial(torch.optim.Adam, lr=1e-4), augment=bvd.CropFlip())
    schedule = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=inverse_root)
    return net(optimizer=partial(torch.optim.SGD, lr=0.1, momentum=0.9), scheduler=schedule, scheduler_step="epoch")


def halved(images: torch.Tensor) -> torch.Tensor:
    """Pad MNIST's images to 32 pixels, and pool them to 16."""
    return F.avg_pool2d(F.pad(images.view(-1, 1, 28, 28).float(), [2] * 4), 2).round().byte()


cifar = experiment.cifar10()
plan = (bvd.Subsample if is_papers else bvd.Disjoint)(members, size, label_noise=0.15, noise_per="pool")
result = experiment.sweep(lambda width: (resnet(width, 3, epochs), cifar, plan), {"width": widths})

whole = experiment.mnist()
mnist = bvd.Data(halved(whole.x[:4096]), whole.y[:4096], halved(whole.x_eval[:4000]), whole.y_eval[:4000])
mnist_width, mnist_epochs, mnist_size = experiment.pick((1, [1, 2], 16), *[(16, MNIST_EPOCHS, 2048)] * 2)
mnist_plan = bvd.Disjoint(members, mnist_size, label_noise=0.2, noise_per="pool")
over_epochs = experiment.sweep(
    lambda width: (resnet(width, 1, mnist_epochs), mnist, mnist_plan), {"width": [mnist_width]}, "mnist"
)


def paired_tests(runs: dict[int, bvd.Run]) -> pd.DataFrame:
    """Test the change in zero-one loss from each run to the next."""
    rows = []
    for name, before, after in zip(("fall", "rise", "second fall"), runs, list(runs)[1:], strict=False):
        change = bvd.compare(runs[before].zero_one(), runs[after].zero_one())
        errors = (float(change.stderr.loss), change.p_value.loss) if members > 2 else (None, None)
        rows.append((name, before, after, float(change.loss), *errors))
    return pd.DataFrame(rows, columns=["test", "from", "to", "difference", "stderr", "p_value"])


by_width = {width: result.run(width=width) for width in turning_widths if width in widths}
by_epoch = {epoch: over_epochs.run(width=mnist_width, epoch=epoch) for epoch in turning_epochs}
print(stack("over", {"width": paired_tests(by_width), "epochs": paired_tests(by_epoch)}).to_string(index=False))

figure, axes = panels(2, 2, width=4.6, height=3.4)
for ax, name in zip(axes, ("zero_one", "squared"), strict=False):
    result.plot(name, x="width", where={"epoch": epochs[-1]}, ax=ax, legend=False)
    ax.set_title(f"CIFAR-10, after {epochs[-1]} epochs")
result.plot("zero_one", x="epoch", where={"width": widths[-1]}, ax=axes[2], legend=False)
over_epochs.plot("zero_one", x="epoch", where={"width": mnist_width}, ax=axes[3], legend=False)
axes[2].set_title(f"CIFAR-10, width {widths[-1]}")
axes[3].set_title(f"MNIST, width {mnist_width}")
legend_below(figure)
figure.suptitle(f"ResNet-18 with 15% (CIFAR-10) and 20% (MNIST) wrong labels, {members} members")
experiment.save(stack("data", {"CIFAR-10": both_tables(result), "MNIST": both_tables(over_epochs)}), figure)
