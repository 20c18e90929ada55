"""Times whole jobs, set-up included, beside what people write without this library."""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path

import torch

from bvd_torch._utils.arguments import resolve_device

from . import error_bars, functions, hardware, memory, recipe, reports, scale, startup, tables, training, workers
from .cases import CASES

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
OTHERS = "recipe", "startup", "functions", "error_bars", "report", "scale", "tables", "workers", "memory"


def write_block(name: str, text: str) -> None:
    """Replace what stands between a pair of markers in the docs."""
    start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
    PAGE.write_text(re.sub(f"{start}.*?{end}", lambda _: f"{start}\n{text}\n{end}", PAGE.read_text(), flags=re.DOTALL))


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    names = [*CASES, *OTHERS]
    parser.add_argument("--cases", nargs="*", choices=names, default=names)
    parser.add_argument("--baselines", nargs="*", choices=training.BASELINES, help="default: those of each case")
    parser.add_argument("--device", help="default: cuda where there is one")
    parser.add_argument("--precision", choices=["float32", "tf32", "bfloat16"], default="float32")
    parser.add_argument("--repeats", type=int, choices=range(1, 100), metavar="N", default=5, help="at most")
    parser.add_argument("--json", type=Path, metavar="FILE", default="benchmark.json", help="every timing")
    parser.add_argument("--docs", action="store_true", help="put the table into docs/benchmarks.md")
    arguments = parser.parse_args()
    try:
        device = resolve_device(arguments.device)
    except ValueError as error:
        parser.exit(1, f"error: {error}\n")
    # The baselines get the arithmetic that measure uses.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = arguments.precision != "float32"

    machine = f"{hardware.name(device)}; torch {torch.__version__}; {arguments.precision}"
    # Cases may be run a few at a time: those of this machine that the file holds are kept.
    stored = json.loads(arguments.json.read_text()) if arguments.json.exists() else {}
    results = stored.setdefault(machine, {})
    for name in arguments.cases:
        if name == "functions":
            results[name] = [functions.time_functions(classes, device) for classes in (1000, 10)]
        elif name == "error_bars":
            results[name] = error_bars.time_error_bars()
        elif name == "recipe":
            results[name] = recipe.time_recipe(device, arguments.repeats)
        elif name == "startup":
            results[name] = startup.time_startup(device)
        elif name == "report":
            results[name] = reports.time_report()
        elif name == "scale":
            results[name] = scale.time_scale()
        elif name == "tables":
            results[name] = tables.time_tables()
        elif name == "memory":
            results[name] = memory.peak_bytes()
        elif name == "workers":
            results[name] = workers.time_workers(min(arguments.repeats, 3))
        else:
            results[name] = training.time_case(
                name, device, arguments.precision, arguments.baselines, arguments.repeats
            )
        arguments.json.write_text(json.dumps(stored, indent=1))
    trained = [results[name] for name in CASES if name in results]
    blocks = {"training": training.table(trained)} if trained else {}
    blocks |= {"recipe": recipe.table(results["recipe"])} if "recipe" in results else {}
    blocks |= {"startup": startup.table(results["startup"], trained)} if "startup" in results else {}
    blocks |= {"functions": functions.table(results["functions"])} if "functions" in results else {}
    blocks |= {"error_bars": error_bars.table(results["error_bars"])} if "error_bars" in results else {}
    blocks |= {"report": reports.table(results["report"])} if "report" in results else {}
    blocks |= {"scale": scale.table(results["scale"])} if "scale" in results else {}
    blocks |= {"tables": tables.table(results["tables"])} if "tables" in results else {}
    blocks |= {"workers": workers.table(results["workers"])} if "workers" in results else {}
    blocks |= {"memory": memory.table(results["memory"])} if "memory" in results else {}
    print(machine, *blocks.values(), sep="\n\n")
    for name, table in blocks.items() if arguments.docs else ():
        write_block(f"{name} on {device.type}", f"{machine}.\n\n{table}")


if __name__ == "__main__":
    main()
