"""The two ways that people train an ensemble without this library.

Both do the whole job that ``measure`` does: draw each member's rows, build it, train it with the data on
the device and a fused optimizer, and predict at the points and on its own rows.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.func import functional_call, stack_module_state, vmap
from torch.nn import functional as F

from .cases import Case


def _optimizer(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9, fused=True)


def loop(case: Case, device: torch.device) -> tuple[Tensor, Tensor]:
    x, y, points = (t.to(device) for t in (case.data.x, case.data.y, case.data.x_eval))
    outputs, errors = [], []
    for _ in range(case.members):
        rows = torch.randperm(len(x), device=device)[: case.size]
        model = case.model().to(device)
        optimizer = _optimizer(model.parameters())
        for _ in range(case.epochs):
            for batch in rows[torch.randperm(case.size, device=device)].split(case.batch_size):
                optimizer.zero_grad()
                F.cross_entropy(model(x.index_select(0, batch)), y[batch]).backward()
                optimizer.step()
        model.eval()
        with torch.no_grad():
            outputs.append(model(points))
            errors.append((model(x[rows]).argmax(1) != y[rows]).float().mean())
    return torch.stack(outputs).cpu(), torch.stack(errors).cpu()


def vmap_recipe(case: Case, device: torch.device) -> tuple[Tensor, Tensor]:
    x, y, points = (t.to(device) for t in (case.data.x, case.data.y, case.data.x_eval))
    rows = torch.stack([torch.randperm(len(x), device=device)[: case.size] for _ in range(case.members)])
    models = [case.model().to(device) for _ in range(case.members)]
    parameters, buffers = stack_module_state(models)
    template = copy.deepcopy(models[0]).to("meta")
    optimizer = _optimizer(parameters.values())

    def one(parameters: dict[str, Tensor], buffers: dict[str, Tensor], batch: Tensor) -> Tensor:
        output: Tensor = functional_call(template, (parameters, buffers), (batch,))
        return output

    def take(batch: Tensor) -> Tensor:
        return x.index_select(0, batch.flatten()).unflatten(0, batch.shape)

    forward = vmap(one, randomness="different")
    for _ in range(case.epochs):
        order = torch.stack([torch.randperm(case.size, device=device) for _ in range(case.members)])
        for batch in rows.gather(1, order).split(case.batch_size, 1):
            optimizer.zero_grad()
            logits = forward(parameters, buffers, take(batch))
            (F.cross_entropy(logits.flatten(0, 1), y[batch].flatten()) * case.members).backward()
            optimizer.step()
    template.eval()
    with torch.no_grad():
        outputs = [vmap(one, in_dims=(0, 0, None))(parameters, buffers, part) for part in points.split(500)]
        wrong = [forward(parameters, buffers, take(part)).argmax(2) != y[part] for part in rows.split(500, 1)]
    return torch.cat(outputs, 1).cpu(), torch.cat(wrong, 1).float().mean(1).cpu()
