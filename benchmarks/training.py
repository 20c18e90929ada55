"""Times each case under each contender, in turns, so that a machine's drift falls on all alike."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import torch

import bvd_torch as bvd

from . import contenders, hardware
from .cases import CASES, Case

BASELINES: dict[str, Callable[[Case, torch.device], float]] = {
    "loop": contenders.loop,
    "vmap": contenders.vmap_recipe,
    "compiled": contenders.compiled_recipe,
    "mlxtend": contenders.mlxtend,
}


def time_case(
    name: str, device: torch.device, precision: str, baselines: Sequence[str], repeats: int
) -> dict[str, Any]:
    torch.manual_seed(0)
    case = replace(CASES[name](device.type == "cuda"), precision=precision)
    result: dict[str, Any] = {"case": name, "title": case.title, "members": case.members, "steps": case.steps}

    def measure(case: Case, device: torch.device) -> float:
        run = contenders.run_measure(case, device)
        result["engine"] = run.engine
        return float(run.zero_one().loss)

    runners = {"measure": measure} | {key: BASELINES[key] for key in baselines if key != "mlxtend" or case.bootstrap}
    result |= {key: {} for key in ("warm_up_seconds", "failed", "loss")}
    data = case.data
    short = replace(case, epochs=1, size=case.batch_size, data=bvd.Data(data.x, data.y, data.x[:2], data.y[:2]))
    for key, run in list(runners.items()):
        try:  # imports, and the compilation, which needs the real shapes
            trial = short if key == "compiled" else replace(short, members=2)
            result["warm_up_seconds"][key] = hardware.seconds(lambda: run(trial, device), device)  # noqa: B023
        except RuntimeError as error:
            if key == "measure":
                raise
            result["failed"][key] = str(error).strip().partition("\n")[0]
            del runners[key]
    times: dict[str, list[float]] = {key: [] for key in runners}
    for _ in range(repeats):
        for key, run in runners.items():
            times[key].append(hardware.seconds(lambda: result["loss"].update({key: run(case, device)}), device))  # noqa: B023
            print(f"{name} {key}: {times[key][-1]:.2f} s, loss {result['loss'][key]:.3f}", file=sys.stderr)
    ours, peaks = median(times["measure"]), hardware.ceilings(device, precision)
    result["seconds"] = times
    result["ratios"] = {key: median(times[key]) / ours for key in runners if key != "measure"}
    result["share_of_peak"] = {kind: work / ours / peaks[kind] for kind, work in hardware.least_work(case).items()}
    return result


def table(results: Sequence[dict[str, Any]]) -> str:
    lines = [
        f"| case | members × steps | engine | `measure`, s | {' | '.join(BASELINES)} | arithmetic | bandwidth |",
        "|---" * (6 + len(BASELINES)) + "|",
    ]
    for result in results:
        times, ratios = result["seconds"]["measure"], result["ratios"]
        spread = f" ({min(times):.1f} to {max(times):.1f})" if len(times) > 1 else ""
        cells = [
            result["title"],
            f"{result['members']} × {result['steps']}",
            result["engine"],
            f"{median(times):.1f}{spread}",
        ]
        cells += [
            f"{ratios[key]:.2f}×" if key in ratios else "fails" if key in result["failed"] else "" for key in BASELINES
        ]
        cells += [f"{share:.0%}" for share in result["share_of_peak"].values()]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
