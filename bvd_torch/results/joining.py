"""One run from the shards of a sweep."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from .checkpoints import Checkpoints
from .evaluation import join_evaluations
from .run import Run
from .run_file import MEMBER_TENSORS


def join_members(parts: Sequence[tuple[Run, slice]]) -> Run:
    """One run from some members of each of several runs that have the same settings."""
    first = parts[0][0]
    if len(parts) == 1 and len(first.outputs[parts[0][1]]) == first.members:
        return first
    joined: dict[str, Any] = {}
    for name in MEMBER_TENSORS:
        tensors = [tensor[members] for run, members in parts if (tensor := getattr(run, name)) is not None]
        joined[name] = torch.cat(tensors) if len(tensors) == len(parts) else None  # older files have no labels
    for name in ("row_numbers", "_columns"):  # nor these, which any part can give
        joined[name] = next((tensor for run, _ in parts if (tensor := getattr(run, name)) is not None), None)
    joined["_evaluations"] = {
        name: join_evaluations([(run._evaluations[name], members) for run, members in parts])
        for name in first._evaluations
    }
    if first.epochs:
        stored = [(run._checkpoints, members) for run, members in parts if run._checkpoints]
        joined["_checkpoints"] = Checkpoints(
            epochs=first.epochs,
            outputs=torch.cat([checkpoints.outputs[members] for checkpoints, members in stored]),
            train_error=torch.cat([checkpoints.train_error[members] for checkpoints, members in stored]),
        )
    plan = {**first.settings["plan"], **({} if first._levels else {"members": len(joined["outputs"])})}
    return replace(
        first,
        **joined,
        engine="+".join(dict.fromkeys(name for run, _ in parts for name in run.engine.split("+"))),
        passed_over={engine: why for run, _ in parts for engine, why in run.passed_over.items()},
        settings={**first.settings, "plan": plan},
    )
