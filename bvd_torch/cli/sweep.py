"""``bvd sweep``: check that the flags go together, run the sweep, and report on it."""

from __future__ import annotations

import inspect
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from .._utils.arguments import resolve_device
from ..plans import rows_each
from ..sweeps import Sweep, open_executor, sweep
from ..sweeps.grid import show
from .flags import load_data, load_model, make_setup
from .parser import NUMBERS
from .report import write_report


def run(arguments: Namespace) -> int:
    """Run the sweep and write its report. Each numeric flag that is a list is an axis."""
    _refuse_conflicts(arguments)
    if arguments.scheduler is None:
        resolve_device(arguments.device)
    data = load_data(arguments)
    print(f"{arguments.data}: {data.describe()}".replace("\n", "\n  "), file=sys.stderr)
    model = load_model(arguments.model)
    setup = make_setup(arguments, data, model)
    grid = {name: values for name in NUMBERS if isinstance(values := getattr(arguments, name), list)}
    for name, values in grid.items():  # a flag that cannot work is refused now, and not after days
        for value in values:
            setup(**{axis: others[0] for axis, others in grid.items()} | {name: value})
    largest = {name: max(values) for name, values in grid.items()}
    for flag, reason in _unused_flags(arguments, largest, model, rows_each(setup(**largest)[2], data)):
        warnings.warn(f"{flag} has no effect, as {reason}", stacklevel=1)

    out = arguments.out.expanduser()
    shared = arguments.scheduler is not None or arguments.workers is not None
    workers = open_executor(arguments.scheduler, arguments.workers, arguments.device) if shared else nullcontext()
    with workers as executor, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* failed: ")  # these end the command, below
        result = sweep(
            setup,
            grid,
            out=out,
            seed="seed" if "seed" in grid else arguments.seed,
            device=arguments.device,
            executor=executor,
            progress=not arguments.quiet,
            keep_modules=arguments.keep_modules,
            predict_pool=arguments.predict_pool,
            save_every=arguments.save_every,
            same_experiment=arguments.same_experiment,
        )
    if len(result.failed) < len(result.points):
        write_report(result, out, out / "report")
        _print_engines(result)
    if result.failed:
        raise ValueError("; ".join(f"{show(point)} failed: {reason}" for point, reason in result.failed))
    return 0


def _refuse_conflicts(arguments: Namespace) -> None:
    """Refuse a flag that another rules out."""
    if {"--steps", "--epochs"} <= arguments.given:
        raise ValueError("give one of --epochs and --steps, not both")

    def refuse(flags: list[str], rule: str) -> None:
        for flag in flags:
            if flag in arguments.given:
                raise ValueError(f"{flag} {rule}")

    if arguments.optimizer != "sgd":
        refuse(["--momentum"], f"applies to --optimizer sgd, not to {arguments.optimizer}")
    if arguments.stop != "early":
        refuse(["--validation", "--patience"], "applies only with --stop early")
    if arguments.indices is not None:
        refuse(["--plan", "--members", "--size", "--stratify"], "does not apply to --indices, which gives the rows")
    if arguments.plan == "fixed":
        refuse(["--size", "--stratify"], "does not apply to --plan fixed, which gives each member the whole pool")


def _unused_flags(
    arguments: Namespace, largest: dict[str, Any], model: Callable[..., Any], rows: int
) -> Iterator[tuple[str, str]]:
    """Yield each flag that has no effect even at the ``largest`` value of every axis, with the reason."""
    flags = Namespace(**vars(arguments) | largest)
    if "--depth" in flags.given and flags.model != "mlp" and "depth" not in inspect.signature(model).parameters:
        yield "--depth", f"--model {flags.model} takes no depth"
    if "--width" in flags.given and flags.model == "mlp" and flags.depth == 0:
        yield "--width", "--depth 0 has no hidden layer"
    length, unit = (flags.steps, "step") if flags.steps else (flags.epochs, "epoch")
    if late := [count for count in flags.checkpoints if count > length]:
        yield f"--checkpoints {_listing(late)}", f"training ends after {length} {unit}(s)"
    if "batch_size" in largest and len(full := sorted(size for size in arguments.batch_size if size >= rows)) > 1:
        yield f"--batch-size {_listing(full[1:])}", f"{full[0]} already covers a member's {rows} rows"
    if flags.precision == "tf32" and not flags.scheduler and resolve_device(flags.device).type == "cpu":
        yield "--precision tf32", "the device is a CPU"


def _print_engines(result: Sweep) -> None:
    """Say how many grid points each engine trained and, for the first of them, why no faster one did."""
    failed = [point for point, _ in result.failed]
    reasons_by_engine: dict[str, list[Mapping[str, str]]] = {}
    for trained in (result.run(**point) for point in result.points if point not in failed):
        reasons_by_engine.setdefault(trained.engine, []).append(trained.passed_over)
    for engine, reasons in reasons_by_engine.items():
        summary = f"Engine {engine!r} trained {len(reasons)} of {len(result.points)} grid point(s)"
        print(summary, *(f"  not {name!r}: {why}" for name, why in reasons[0].items()), sep="\n", file=sys.stderr)


def _listing(values: list[int]) -> str:
    return ",".join(map(str, values))
