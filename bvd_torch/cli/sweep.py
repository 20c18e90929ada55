"""``bvd sweep``."""

from __future__ import annotations

import sys
import warnings
from argparse import Namespace
from contextlib import nullcontext

from .._utils.arguments import resolve_device
from ..sweeps import sweep
from ..sweeps.backends import dask_cluster
from . import flags
from .data_flags import load_data
from .report import write_report
from .unused_flags import warn_of_unused_flags


def run(arguments: Namespace) -> int:
    """``arguments.numbers`` has each numeric flag: a list for an axis, or one value."""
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
    workers = (
        dask_cluster.executor(arguments.scheduler, arguments.workers, arguments.device) if shared else nullcontext()
    )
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
            save_every=arguments.save_every,
            same_experiment=arguments.same_experiment,
        )
    if len(result.failed) < len(result.points):
        write_report(result, out, out / "report")
    if result.failed:
        raise ValueError("; ".join(f"{point} failed: {reason}" for point, reason in result.failed))
    return 0
