"""What a run holds of its pool: where the rows came from and, with ``predict_pool``, how members score them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

_MEMBER_FIELDS = ("label_probability", "correct", "rivals", "rival_probability", "means")
_RIVALS = 2


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool:
    """A run's pool. The fields from ``target`` on are there only with ``predict_pool``.

    A classifier takes 13 bytes for each member and row, however many classes there are.

    Attributes:
        row_numbers: each row's number in the table, or in the array that was split.
        clusters: each row's cluster.
        target: each row's label, with any noise that all members share.
        columns: a table's raw columns, packed.
        label_probability: ``(members, rows)``, the probability that a member gives to the row's label.
        correct: ``(members, rows)``, whether the member votes for that label.
        rivals, rival_probability: ``(members, rows, 2)``, the member's most probable other classes.
        means: ``(members, rows, outputs)``, in regression what the member predicts.
    """

    row_numbers: Tensor | None = None
    clusters: Tensor | None = None
    target: Tensor | None = None
    columns: Tensor | None = None
    label_probability: Tensor | None = None
    correct: Tensor | None = None
    rivals: Tensor | None = None
    rival_probability: Tensor | None = None
    means: Tensor | None = None

    @property
    def scored(self) -> bool:
        return self.target is not None

    def without_scores(self) -> Pool:
        return Pool(row_numbers=self.row_numbers, clusters=self.clusters)


def class_scores(probabilities: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Reduce one member's ``(rows, classes)`` to its part of a ``Pool``."""
    classes = probabilities.shape[1]
    others = probabilities.scatter(1, labels[:, None], -1.0).topk(min(_RIVALS, classes - 1))
    return {
        "label_probability": probabilities.gather(1, labels[:, None])[:, 0].float(),
        "correct": probabilities.argmax(1) == labels,
        "rivals": others.indices.to(torch.int16 if classes <= 2**15 else torch.int32),
        "rival_probability": others.values.half(),
    }


def join_pools(parts: Sequence[tuple[Pool | None, slice]]) -> Pool | None:
    """Join some members of each part. The result has scores only if every part has them."""
    known = [pool for pool, _ in parts if pool is not None]
    if len(known) < len(parts) or not all(pool.scored for pool in known):
        return known[0].without_scores() if known else None
    joined = {
        name: torch.cat([getattr(pool, name)[members] for pool, members in parts])
        for name in _MEMBER_FIELDS
        if getattr(known[0], name) is not None
    }
    return replace(known[0], **joined)
