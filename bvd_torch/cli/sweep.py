"""``bvd sweep``, and its warnings of flags that the others leave without effect."""

from __future__ import annotations

import inspect
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

from .._utils.arguments import resolve_device
from ..data import Data
from ..plans import rows_each
from ..sweeps import open_executor, sweep
from . import flags
from .data_flags import load_data
from .report import write_report


def run(arguments: Namespace) -> int:
    """Run the sweep and write its report.

    ``arguments.numbers`` has each numeric flag: a list for an axis, or one value.
    """
    if arguments.scheduler is None:
        resolve_device(arguments.device)
    data = load_data(arguments)
    print(f"{arguments.data}: {data.describe()}".replace("\n", "\n  "), file=sys.stderr)
    grid = {name: values for name, values in arguments.numbers.items() if isinstance(values, list)}
    fixed = {name: value for name, value in arguments.numbers.items() if name not in grid}
    setup = flags.make_setup(arguments, data, fixed)
    out = arguments.out.expanduser()
    for name, values in grid.items():  # a flag that cannot work is refused now, and not after days
        for value in values:
            setup(**{axis: others[0] for axis, others in grid.items()} | {name: value})
    warn_of_unused_flags(arguments, data, setup)

    shared = arguments.scheduler is not None or arguments.workers is not None
    workers = open_executor(arguments.scheduler, arguments.workers, arguments.device) if shared else nullcontext()
    with workers as executor, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* failed: ")  # these end the command, below
        result = sweep(
            setup,
            grid,
            out=out,
            seed=fixed.get("seed", "seed"),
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
    if result.failed:
        raise ValueError("; ".join(f"{point} failed: {reason}" for point, reason in result.failed))
    return 0


def warn_of_unused_flags(arguments: Namespace, data: Data, setup: Callable[..., Any]) -> None:
    for flag, reason in _unused(arguments, data, setup):
        if flag.split()[0] in arguments.given:
            warnings.warn(f"{flag} has no effect, as {reason}", stacklevel=1)


def _unused(arguments: Namespace, data: Data, setup: Callable[..., Any]) -> Iterator[tuple[str, str]]:
    axes = {name: values for name, values in arguments.numbers.items() if isinstance(values, list)}
    largest = arguments.numbers | {name: max(values) for name, values in axes.items()}
    if not _takes_depth(arguments.model):
        yield "--depth", f"--model {arguments.model} takes no depth"
    if arguments.model == "mlp" and largest["depth"] == 0:
        yield "--width", "--depth 0 has no hidden layer"
    length, unit = (largest["steps"], "step") if largest["steps"] else (largest["epochs"], "epoch")
    if late := [count for count in arguments.checkpoints if count > length]:
        yield f"--checkpoints {_listing(late)}", f"training ends after {length} {unit}(s)"

    rows = rows_each(setup(**{name: largest[name] for name in axes})[2], data)
    full = [size for size in axes.get("batch_size", ()) if size >= rows]
    if len(full) > 1:
        yield f"--batch-size {_listing(sorted(full)[1:])}", f"{min(full)} already covers a member's {rows} rows"
    if arguments.precision == "tf32" and not arguments.scheduler and resolve_device(arguments.device).type == "cpu":
        yield "--precision tf32", "the device is a CPU"


def _takes_depth(model: str) -> bool:
    """Tell whether a model that ``flags.load_model`` has loaded takes a depth."""
    if ":" not in model:
        return model == "mlp"
    function = getattr(sys.modules["bvd_model"], model.rpartition(":")[2])
    return "depth" in inspect.signature(function).parameters


def _listing(values: list[int]) -> str:
    return ",".join(map(str, values))
