"""One run from the shards of a sweep."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from .parts import join_evaluations, join_pools
from .run import Run
from .run_file import MEMBER_TENSORS
from .weights import StoredModules


def join_members(parts: Sequence[tuple[Run, slice]], levels: tuple[int, ...] = ()) -> Run:
    """Join some members of each of several runs that have the same settings, but for the ``levels`` of ``Crossed``.

    The result has what all parts have: older files lack labels, and weights or evaluation sets may be in only some.
    """
    first = parts[0][0]
    levels = levels or first._levels
    if len(parts) == 1 and len(first.outputs[parts[0][1]]) == first.members and levels == first._levels:
        return first
    joined: dict[str, Any] = {}
    for name in MEMBER_TENSORS:
        tensors = [tensor[members] for run, members in parts if (tensor := getattr(run, name)) is not None]
        joined[name] = torch.cat(tensors) if len(tensors) == len(parts) else None
    for name in ("row_numbers", "_columns"):  # any part can give these
        joined[name] = next((tensor for run, _ in parts if (tensor := getattr(run, name)) is not None), None)
    if first._checkpoints is not None:
        stored = [(run._checkpoints, members) for run, members in parts if run._checkpoints]
        joined["_checkpoints"] = replace(
            first._checkpoints,
            outputs=torch.cat([checkpoints.outputs[members] for checkpoints, members in stored]),
            train_error=torch.cat([checkpoints.train_error[members] for checkpoints, members in stored]),
        )
    seeds = tuple(seed for run, members in parts for seed in run._seeds[members])
    kept = [run.modules[members] for run, members in parts if isinstance(run.modules, StoredModules)]
    readers = tuple(reader for modules in kept for reader in modules.readers)
    extent = dict(zip(("samples", "seeds", "noise_draws"), levels, strict=False)) or {"members": len(joined["outputs"])}
    return replace(
        first,
        **joined,
        modules=StoredModules(readers, seeds) if len(kept) == len(parts) else None,
        engine="+".join(dict.fromkeys(name for run, _ in parts for name in run.engine.split("+"))),
        passed_over={engine: why for run, _ in parts for engine, why in run.passed_over.items()},
        settings={**first.settings, "plan": {**first.settings["plan"], **extent}},
        _levels=levels,
        _seeds=seeds if len(seeds) == len(joined["outputs"]) else (),
        _pool=join_pools([(run._pool, members) for run, members in parts]),
        _evaluations={
            name: join_evaluations([(run._evaluations[name], members) for run, members in parts])
            for name in first._evaluations
            if all(name in run._evaluations for run, _ in parts)
        },
    )
