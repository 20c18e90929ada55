"""Times each case under each contender, in turns, so that a machine's drift falls on all alike."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch

import bvd_torch as bvd

from . import contenders, hardware
from .cases import CASES, Case

_IN_TORCH: dict[str, Callable[[Case, torch.device], float]] = {
    "loop": contenders.loop,
    "channels last": partial(contenders.loop, channels_last=True),
    "compiled loop": partial(contenders.loop, compiled=True),
    "vmap": contenders.vmap_recipe,
    "compiled vmap": contenders.compiled_recipe,
    "mlxtend": contenders.mlxtend,
    "stacked": partial(contenders.with_engine, "stacked"),
    "fused": partial(contenders.with_engine, "fused"),
}
BASELINES = ["loop", "channels last", "compiled loop", "JAX", "vmap", "compiled vmap", "mlxtend", "stacked", "fused"]
# A baseline takes no further turn once its turns add up to this. measure goes on four times as long.
_ENOUGH_SECONDS = 3.0
# Libraries' idle threads spin for a while after their work, which would slow the next contender.
_PAUSE_SECONDS = 0.2

Job = Callable[[], float]


def _warm_up(case: Case, device: torch.device, baselines: Sequence[str], result: dict[str, Any]) -> dict[str, Job]:
    """The baselines that can take the case, after their imports and compilation."""
    data = case.data
    short = replace(case, epochs=1, size=case.batch_size, data=bvd.Data(data.x, data.y, data.x[:2], data.y[:2]))
    jobs: dict[str, Job] = {}
    for name in baselines:
        is_measure_itself = name == result["engine"] and name != "loop"  # that baseline is a plain loop, no engine
        if is_measure_itself:
            continue
        try:
            if name == "JAX":
                from .jax_peer import compile_job

                for way in ("vmap", "map") if case.widths else ("steps",):
                    jobs[f"JAX {way}"], result["warm_up_seconds"][f"JAX {way}"] = compile_job(case, device, way)
            else:
                trial = (
                    short if name == "compiled vmap" else replace(short, members=2)
                )  # it compiles for the real shapes
                result["warm_up_seconds"][name] = hardware.seconds(partial(_IN_TORCH[name], trial, device), device)
                jobs[name] = partial(_IN_TORCH[name], case, device)
        except (ImportError, RuntimeError, ValueError) as error:
            result["failed"][name] = str(error).strip().partition("\n")[0]
            print(f"{name} failed: {result['failed'][name]}", file=sys.stderr)
    return jobs


def time_case(
    name: str, device: torch.device, precision: str, baselines: Sequence[str] | None, repeats: int
) -> dict[str, Any]:
    torch.manual_seed(0)
    case = replace(CASES[name](device.type == "cuda"), precision=precision)
    baselines = case.baselines if baselines is None else baselines
    result: dict[str, Any] = {"case": name, "title": case.title, "members": case.members, "steps": case.steps}
    result |= {"warm_up_seconds": {}, "failed": {}, "loss": {}}

    def measure(case: Case) -> float:
        run = contenders.run_measure(case, device)
        result["engine"] = run.engine
        return float(run.zero_one().loss)

    contenders.run_measure(replace(case, members=2, epochs=1), device, "fused" if device.type == "cpu" else "auto")
    result["engine"] = "fused" if device.type == "cpu" else None
    jobs: dict[str, Job] = {"measure": partial(measure, case), **_warm_up(case, device, baselines, result)}
    times: dict[str, list[float]] = {key: [] for key in jobs}
    for _ in range(repeats):
        for key, job in jobs.items():
            if sum(times[key]) < _ENOUGH_SECONDS * (4 if key == "measure" else 1):
                time.sleep(_PAUSE_SECONDS)
                times[key].append(hardware.seconds(lambda: result["loss"].update({key: job()}), device))  # noqa: B023
                print(f"{name} {key}: {times[key][-1]:.2f} s, loss {result['loss'][key]:.3f}", file=sys.stderr)

    ours = median(times["measure"])
    peaks = hardware.ceilings(device, precision)
    result["seconds"] = times
    result["ratios"] = {}
    for baseline in baselines:
        if ways := [median(found) for key, found in times.items() if key == baseline or key.startswith(f"{baseline} ")]:
            result["ratios"][baseline] = min(ways) / ours
    result["share_of_peak"] = {kind: work / ours / peaks[kind] for kind, work in hardware.least_work(case).items()}
    return result


def table(results: Sequence[dict[str, Any]]) -> str:
    timed = {name for result in results for name in (*result["ratios"], *result["failed"])}
    columns = [name for name in BASELINES if name in timed]
    head = ["case", "members × steps", "engine", "`measure`, s", *columns, "arithmetic", "bandwidth"]
    lines = [f"| {' | '.join(head)} |", "|---" * len(head) + "|"]
    for result in results:
        times = result["seconds"]["measure"]
        spread = f" ({min(times):.2f} to {max(times):.2f})" if len(times) > 1 else ""
        cells = [result["title"], f"{result['members']} × {result['steps']}", result["engine"]]
        cells.append(f"{median(times):.2f}{spread}")
        ratios = dict.fromkeys(result["failed"], "fails") | {key: f"{r:.2f}×" for key, r in result["ratios"].items()}
        cells += [ratios.get(name, "") for name in columns]
        cells += [f"{share:.0%}" for share in result["share_of_peak"].values()]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
