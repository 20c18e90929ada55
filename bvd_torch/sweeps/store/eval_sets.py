"""Evaluation sets that were added to a shard after its training. Each has a file of its own, as shards never change."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ...identity.fingerprint import digest
from ...results import storage
from ...results.parts import Evaluation
from ...results.run_file import stored_tensors


def _folder_of(shard: Path) -> Path:
    return shard.parents[1] / "eval_sets" / shard.stem


def write_added_set(shard: Path, name: str, points: str, evaluation: Evaluation) -> None:
    """``points`` describes the set, so that another one of the same name is not taken for it."""
    record = {"name": name, "points": points, "of": storage.read_metadata(shard)["tensors"]["outputs"]}
    path = _folder_of(shard) / f"{digest(name)[1:]}.safetensors"
    storage.save(path, stored_tensors(vars(evaluation)), {"eval_set": record})


def added_sets(shard: Path, *, skip_damaged: bool = False) -> Iterator[tuple[str, str, Evaluation]]:
    """Yield the name, the description and the predictions of each set that was added to this very shard."""
    for path in sorted(_folder_of(shard).glob("[!.]*.safetensors")):
        try:
            tensors, metadata = storage.load(path)
        except storage.Damaged:
            if skip_damaged:
                continue
            raise
        record = metadata["eval_set"]
        if record["of"] == storage.read_metadata(shard)["tensors"]["outputs"]:
            yield record["name"], record["points"], Evaluation(**tensors)
