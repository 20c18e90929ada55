"""From the flags of ``bvd sweep`` to the plan."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any

from ..data.io.arrays import read_arrays
from ..plans import Bootstrap, Disjoint, Fixed, Indices, Plan, Subsample

_DRAWN: dict[str, Any] = {"subsample": Subsample, "disjoint": Disjoint, "bootstrap": Bootstrap}


def make_plan(arguments: Namespace, values: Namespace, pool: int) -> Plan:
    """``values`` has the numeric flags at one grid point."""
    plan = _drawn_plan(arguments, values, pool) if arguments.indices is None else _given_plan(arguments, values)
    if plan.members < 2:
        flag = "--members" if arguments.indices is None else "the members of --indices"
        raise ValueError(f"{flag} must be at least 2 to tell bias from variance, not {plan.members}")
    return plan


def _drawn_plan(arguments: Namespace, values: Namespace, pool: int) -> Plan:
    if arguments.plan == "fixed":
        _refuse(arguments, ["--size", "--stratify"], "--plan fixed, which gives each member the whole pool")
        return Fixed(values.members, label_noise=values.label_noise)
    size = values.size
    if size and size > pool and arguments.plan != "bootstrap":
        raise ValueError(f"--size must not exceed the pool of {pool} rows, but is {size}")
    if size and 2 * size > pool and "--plan" not in arguments.given:
        raise ValueError(
            f"--size {size} is above half the pool of {pool} rows, so members would share rows and their variance "
            f"would come out too low. Use at most {pool // 2}, or pass --plan subsample for the terms given this pool"
        )
    if arguments.plan == "subsample":
        size = size or max(1, pool // 2)
    plan: Plan = _DRAWN[arguments.plan](
        values.members, size, label_noise=values.label_noise, stratify=arguments.stratify
    )
    return plan


def _given_plan(arguments: Namespace, values: Namespace) -> Plan:
    _refuse(arguments, ["--plan", "--members", "--size", "--stratify"], "--indices, which gives each member's rows")
    path: Path = arguments.indices.expanduser()
    if path.suffix.lower() != ".npy":
        raise ValueError(f"--indices must be a .npy file of row numbers (members, size), not {path}")
    return Indices(read_arrays(path)[""], label_noise=values.label_noise)


def _refuse(arguments: Namespace, flags: list[str], beside: str) -> None:
    for flag in flags:
        if flag in arguments.given:
            raise ValueError(f"{flag} does not apply to {beside}")
