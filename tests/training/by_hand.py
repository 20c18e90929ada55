"""The training loop that a researcher would write, sharing nothing with the package but the seeds."""

import copy
import random

import numpy as np
import torch
from torch.nn import functional as F

from bvd_torch._utils.seeds import derive, stream


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def train(net, x, y, seed, after_epoch=lambda model, loss: False):
    """One member. ``after_epoch`` is given its mean training loss, and may end the training."""
    seed_all(derive(seed, "weights"))
    model = net.model().train()
    seed_all(derive(seed, "optimizer"))
    optimizer = (net.optimizer or torch.optim.Adam)(
        list(net.param_groups(model) if net.param_groups else model.parameters())
    )
    scheduler = net.scheduler and net.scheduler(optimizer)
    criterion = copy.deepcopy(net.loss) or F.cross_entropy
    seed_all(derive(seed, "forward"))
    order = stream(seed, "order")
    for _ in range(net.epochs):
        batches = torch.from_numpy(order.permutation(len(x))).split(net.batch_size)
        batches = [batch for batch in batches if len(batch) == net.batch_size or not net.drop_last]
        total = 0.0
        for batch in batches:
            optimizer.zero_grad()
            loss = criterion(model(x[batch]), y[batch])
            loss.backward()
            total += loss.item() * len(batch)
            if net.clip_norm:
                trained = [p for group in optimizer.param_groups for p in group["params"]]
                torch.nn.utils.clip_grad_norm_(trained, net.clip_norm)
            optimizer.step()
            if scheduler and net.scheduler_step == "step":
                scheduler.step()
        if scheduler and net.scheduler_step != "step":
            scheduler.step()
        if after_epoch(model, total / sum(map(len, batches))):
            break
    return model.eval()


def outputs(net, data, run):
    """What ``run.outputs`` should be."""
    seeds = [derive(run.seed, "member", member) for member in range(run.members)]
    models = [train(net, data.x[rows], data.y[rows], seed) for rows, seed in zip(run.rows, seeds, strict=True)]
    with torch.no_grad():
        return torch.stack([model(data.x_eval) for model in models])
