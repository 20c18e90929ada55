"""``measure``, and the ways that people train an ensemble without it.

Each does the whole job: it draws each member's rows, builds it, trains it with the data on the device and
the same fused optimizer, predicts at the points and on its own rows, and returns the zero-one loss.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import bvd_torch as bvd

from .cases import Case

RATE = 0.01
MOMENTUM = 0.9
ADAM_RATE = 0.001


def _optimizer(case: Case) -> Callable[[Iterable[Tensor]], torch.optim.Optimizer]:
    if case.adam:
        return partial(torch.optim.Adam, lr=ADAM_RATE, fused=True)
    return partial(torch.optim.SGD, lr=RATE, momentum=MOMENTUM, fused=True)


def run_measure(case: Case, device: torch.device, engine: str = "auto") -> bvd.Run:
    net = bvd.Net(
        case.model,
        epochs=case.epochs,
        batch_size=case.batch_size,
        optimizer=_optimizer(case),
        precision=case.precision,
        engine=engine,
    )
    plan = (bvd.Bootstrap if case.bootstrap else bvd.Subsample)(case.members, case.size)
    return bvd.measure(net, case.data, plan, device=device, progress=False)


def with_engine(engine: str, case: Case, device: torch.device) -> float:
    return float(run_measure(case, device, engine).zero_one().loss)


def _rows(case: Case, device: torch.device) -> Tensor:
    pool = len(case.data.y)
    return (torch.randint(pool, (case.size,)) if case.bootstrap else torch.randperm(pool)[: case.size]).to(device)


def _autocast(case: Case, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=case.precision == "bfloat16")


def _loss(case: Case, outputs: Tensor, train_errors: Tensor) -> float:
    assert train_errors.cpu().shape == (case.members,)
    return float((outputs.cpu().argmax(2) != case.data.y_eval).float().mean())


def loop(case: Case, device: torch.device, *, channels_last: bool = False, compiled: bool = False) -> float:
    """``torch.compile`` reuses its code for each new member. It compiles the training step, and not the prediction."""
    layout = torch.channels_last if channels_last else torch.preserve_format
    x, points = (t.to(device, memory_format=layout) for t in (case.data.x, case.data.x_eval))
    y = case.data.y.to(device)
    outputs, errors = [], []
    for _ in range(case.members):
        rows, model = _rows(case, device), case.model().to(device)
        model = model.to(memory_format=layout) if channels_last else model  # type: ignore[call-overload]
        forward = torch.compile(model, dynamic=False) if compiled else model
        optimizer = _optimizer(case)(model.parameters())
        for _ in range(case.epochs):
            for batch in rows[torch.randperm(case.size, device=device)].split(case.batch_size):
                optimizer.zero_grad()
                with _autocast(case, device):
                    loss = F.cross_entropy(forward(x[batch] if channels_last else x.index_select(0, batch)), y[batch])
                loss.backward()
                optimizer.step()
        model.eval()
        with torch.no_grad(), _autocast(case, device):
            outputs.append(torch.cat([model(part) for part in points.split(4 * case.batch_size)]))
            wrong = [model(x[part]).argmax(1) != y[part] for part in rows.split(4 * case.batch_size)]
            errors.append(torch.cat(wrong).float().mean())
    return _loss(case, torch.stack(outputs), torch.stack(errors))


@cache
def _mapped(model: Callable[[], nn.Module]) -> tuple[nn.Module, Callable[..., Tensor], Callable[..., Tensor]]:
    """Kept between calls, so that the compiled recipe is timed without its compilation."""
    template = copy.deepcopy(model()).to("meta")

    def one(parameters: dict[str, Tensor], buffers: dict[str, Tensor], batch: Tensor) -> Any:
        return functional_call(template, (parameters, buffers), (batch,))

    forward = vmap(one, randomness="different")
    return template, forward, torch.compile(forward)


@contextmanager
def _mappable_attention() -> Iterator[None]:
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


@_mappable_attention()
def vmap_recipe(case: Case, device: torch.device, *, compiled: bool = False) -> float:
    x, y, points = (t.to(device) for t in (case.data.x, case.data.y, case.data.x_eval))
    rows = torch.stack([_rows(case, device) for _ in range(case.members)])
    parameters, buffers = stack_module_state([case.model().to(device) for _ in range(case.members)])
    optimizer = _optimizer(case)(parameters.values())
    template, forward, fast = _mapped(case.model)

    def take(batch: Tensor) -> Tensor:
        return x.index_select(0, batch.flatten()).unflatten(0, batch.shape)

    template.train()
    for _ in range(case.epochs):
        order = torch.rand(rows.shape, device=device).argsort(1) if device.type == "cuda" else None
        order = torch.stack([torch.randperm(case.size) for _ in rows]) if order is None else order
        for batch in rows.gather(1, order).split(case.batch_size, 1):
            optimizer.zero_grad()
            with _autocast(case, device):
                logits = (fast if compiled else forward)(parameters, buffers, take(batch))
            (F.cross_entropy(logits.float().mT, y[batch]) * case.members).backward()
            optimizer.step()
    template.eval()
    with torch.no_grad(), _autocast(case, device):
        parts = points.expand(case.members, *points.shape).split(case.batch_size, 1)
        outputs = [forward(parameters, buffers, part) for part in parts]
        wrong = [forward(parameters, buffers, take(p)).argmax(2) != y[p] for p in rows.split(case.batch_size, 1)]
    return _loss(case, torch.cat(outputs, 1), torch.cat(wrong, 1).float().mean(1))


def compiled_recipe(case: Case, device: torch.device) -> float:
    return vmap_recipe(case, device, compiled=True)


def mlxtend(case: Case, device: torch.device) -> float:
    """``bias_variance_decomp`` draws bootstrap samples, and ``MLPClassifier`` takes the same steps on a CPU."""
    from mlxtend.evaluate import bias_variance_decomp
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier

    classifier = MLPClassifier(
        case.widths[1:-1],
        solver="sgd",
        learning_rate_init=RATE,
        momentum=MOMENTUM,
        nesterovs_momentum=False,
        alpha=0,
        batch_size=case.batch_size,
        max_iter=case.epochs,
        n_iter_no_change=case.epochs,
    )
    arrays = (tensor.numpy() for tensor in (case.data.x, case.data.y, case.data.x_eval, case.data.y_eval))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return float(bias_variance_decomp(classifier, *arrays, num_rounds=case.members, random_seed=0)[0])
