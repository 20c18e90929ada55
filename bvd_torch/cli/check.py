"""``bvd check``: every engine against the loop, on this machine."""

from __future__ import annotations

import platform
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from math import inf, nan

import torch
from torch import Tensor

from .._utils.arguments import resolve_device
from .._utils.refusal import UnsupportedByEngine
from .._version import __version__
from ..learners import Net
from ..measuring import measure_members
from ..training import CPU, FitContext, Saver, Snapshot
from ..training.engines.guards import explain
from ..training.selection import ENGINES
from . import check_nets
from .check_nets import Case

# Of the largest output. On a CPU rounding gives about a thousandth of this, and one step too few exceeds it.
TOLERANCE = 2e-4
# Dropout must move an engine's outputs about as far as it moves the loop's: within this factor.
DROPOUT_FACTOR = 2.0
# The share of the work after which a training is stopped, which lies inside the second block.
STOP_AT = 0.75
_LINE = "{:<20}{:<9}{:>11}{:>9}{:>9}{:>7}  {}"


def run(arguments: Namespace) -> int:
    device = resolve_device(arguments.device)
    print(*_versions(device), sep="\n")
    print()
    print(_LINE.format("net", "engine", "difference", "resumed", "seconds", "speed", "result"), flush=True)
    failed = []
    for case in check_nets.CASES:
        failed += _check_case(case, device, raising=arguments.traceback)
    print()
    print(f"Differences are from the loop on the CPU, as shares of the largest output; the limit is {TOLERANCE:g}.")
    print("Speed is against the loop on this device, for jobs so small that setting up is much of the time.")
    if failed:
        raise ValueError(f"the check failed for {', '.join(failed)}; please report it with this output")
    print("All engines agree with the loop.")
    return 0


def _versions(device: torch.device) -> Iterator[str]:
    packages = [f"bvd_torch {__version__}", f"torch {torch.__version__}"]
    for name in ("numpy", "numba", "triton"):
        with suppress(metadata.PackageNotFoundError):
            packages.append(f"{name} {metadata.version(name)}")
    yield ", ".join(packages)
    yield f"Python {platform.python_version()} on {platform.platform()}"
    yield f"cpu: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)"
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        libraries = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        yield f"{device}: {torch.cuda.get_device_name(device)}, sm_{major}{minor}, {libraries}"


def _check_case(case: Case, device: torch.device, *, raising: bool) -> list[str]:
    """Print a line for each engine, and name those that failed."""
    reference = cache(lambda dropout: _train(case.net("loop", dropout=dropout), CPU))
    seconds = {"loop": nan}
    failed = []
    for engine in ENGINES:
        figures = [""] * 4
        try:
            difference, resumed, seconds[engine], fault = _compare(case, engine, device, reference)
            speed = seconds["loop"] / seconds[engine]
            figures = [f"{difference:.0e}", f"{resumed:.0e}", f"{seconds[engine]:.2f}", f"{speed:.1f}x"]
            result = f"FAILED: {fault}" if fault else "ok"
        except Exception as error:
            refused = isinstance(error.__cause__, UnsupportedByEngine)
            if raising and not refused:
                raise
            result = f"not used: {error.__cause__}" if refused else f"FAILED: {explain(error)}"
        if result.startswith("FAILED"):
            failed.append(f"{engine} ({case.name})")
        print(_LINE.format(case.name, engine, *figures, result), flush=True)
    return failed


def _compare(
    case: Case, engine: str, device: torch.device, reference: Callable[[bool], Tensor]
) -> tuple[float, float, float, str | None]:
    """Return how far an unbroken and a resumed training differ from the loop, the seconds, and any fault.

    ``reference`` gives the loop's outputs, with dropout or without.
    """
    net = case.net(engine, dropout=False)
    resumed = _train_with_a_stop(net, device)  # first, so that no compilation is timed
    start = time.perf_counter()
    outputs = _train(net, device)
    seconds = time.perf_counter() - start
    expected = reference(False)
    gap = _difference(outputs, expected)
    resume_gap = _difference(resumed, expected)
    effect = 1.0
    if case.with_dropout is not None:
        net = case.net(engine, dropout=True)
        dropped = _train(net, device)
        effect = float((dropped - outputs).norm() / (reference(True) - expected).norm())
        resume_gap = max(resume_gap, _difference(_train_with_a_stop(net, device), dropped))
    fault = None
    if not gap <= TOLERANCE:  # so that NaN fails
        fault = "it differs from the loop"
    elif not resume_gap <= TOLERANCE:
        fault = "it resumes to another result"
    elif not 1 / DROPOUT_FACTOR <= effect <= DROPOUT_FACTOR:
        fault = f"dropout moves its outputs {effect:.2f} times as far as the loop's"
    return gap, resume_gap, seconds, fault


def _difference(outputs: Tensor, expected: Tensor) -> float:
    return float((outputs - expected).abs().max() / expected.abs().max())


class _Stopped(BaseException):
    """Ends a training, and carries the state that it saved."""


def _train_with_a_stop(net: Net, device: torch.device) -> Tensor:
    """Stop a training at ``STOP_AT``, and resume it from the state that it saves."""
    shares: list[float] = []

    def stop(state: Snapshot) -> None:
        raise _Stopped(state)

    try:
        _train(net, device, shares.append, Saver(None, inf, lambda: sum(shares) >= STOP_AT, stop))
    except _Stopped as stopped:
        return _train(net, device, saver=Saver(stopped.args[0], inf, lambda: False, stop))
    raise RuntimeError("the training ended without saving its state")


def _train(
    net: Net, device: torch.device, advance: Callable[[float], object] = lambda share: None, saver: Saver | None = None
) -> Tensor:
    """Return the outputs ``(evaluations, members, points, classes)``."""
    context = FitContext(device=device, advance=advance, saver=saver)
    plan = check_nets.PLAN
    trained = measure_members(net, check_nets.make_data(), plan, range(plan.members), 0, context)
    return torch.stack([trained.at(epoch).outputs for epoch in trained.epochs])
