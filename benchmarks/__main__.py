"""Times whole jobs, set-up included, beside what people write without this library."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import bvd_torch as bvd

from . import baselines
from .cases import CASES, Case


def ours(case: Case, device: torch.device) -> tuple[Tensor, Tensor]:
    sgd = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
    net = bvd.Net(case.model, epochs=case.epochs, batch_size=case.batch_size, optimizer=sgd)
    run = bvd.measure(net, case.data, bvd.Subsample(case.members, case.size), device=device, progress=False)
    return run.outputs, run.train_error


CONTENDERS: dict[str, Callable[[Case, torch.device], tuple[Tensor, Tensor]]] = {
    "measure": ours,
    "loop": baselines.loop,
    "vmap": baselines.vmap_recipe,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    for name in arguments.cases:
        case = CASES[name](device)
        times = {name: [] for name in CONTENDERS}
        for contender in CONTENDERS.values():
            contender(replace(case, epochs=1, members=2), device)
        for _ in range(arguments.repeats):
            for name, contender in CONTENDERS.items():
                start = time.perf_counter()
                outputs, _ = contender(case, device)
                times[name].append(time.perf_counter() - start)
                print(case.name, name, times[name][-1], float(bvd.zero_one(outputs, case.data.y_eval).loss))


main()
