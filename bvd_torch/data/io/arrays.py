"""Named arrays from binary files, without running any code in them."""

from __future__ import annotations

import pickle
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._utils import limits

KINDS = {
    ".npy": "a NumPy array",
    ".npz": "a .npz file of numeric or text arrays",
    ".safetensors": "safetensors",
    ".pt": "tensors saved by torch.save, without other objects",
    ".pth": "tensors saved by torch.save, without other objects",
    ".ckpt": "tensors saved by torch.save, without other objects",
}
_EVALUATE = "load each into its module, and give those to bvd.evaluate(models, data) in Python"


@contextmanager
def reading_as(path: Path, kind: str) -> Iterator[None]:
    """Name the file in any error, as each library has errors of its own, which seldom do."""
    path.open("rb").close()
    try:
        yield
    except Exception as error:
        raise ValueError(f"cannot read {path} as {kind}: {error or type(error).__name__}") from error


def unpacked_size(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with reading_as(path, "a zip archive"), zipfile.ZipFile(path) as archive:
        return sum(entry.file_size for entry in archive.infolist())


def read_arrays(path: Path, wanted: Collection[str] | None = None, *, suffix: str = "") -> dict[str, Any]:
    """Read a file's arrays by name. A file with one array gives it under the name ''.

    Arrays whose names are not ``wanted``, in any letter case, are None; those of a ``.npz`` file are never read.
    ``suffix`` gives the format of a file with another name.
    """
    suffix = suffix or path.suffix.lower()
    limits.check_memory(2 * unpacked_size(path), f"reading {path}", "use a part of it, or an accumulator")
    with reading_as(path, KINDS[suffix]), ExitStack() as opened:
        found: Any
        if suffix == ".npy":
            found = np.lib.format.open_memmap(path, "c")  # checks the header's shape against the file
        elif suffix == ".npz":
            file = opened.enter_context(path.open("rb"))
            found = opened.enter_context(np.lib.npyio.NpzFile(file, allow_pickle=False))
        elif suffix == ".safetensors":
            from safetensors.torch import load_file

            found = load_file(path)
        else:
            found = _load_tensors(path)
        named = found if isinstance(found, Mapping) else {"": found}
        if _holds_weights(named):
            raise ValueError(f"it is a state dict, which holds a model's weights and not its predictions; {_EVALUATE}")
        return {
            str(name): _as_array(named[name]) if wanted is None or str(name).lower() in wanted else None
            for name in named
        }


def _holds_weights(named: Mapping[Any, Any]) -> bool:
    """Recognise a state dict by its names, also within a checkpoint."""
    layers = any(re.search(r"\.weight(_\w+)?$", str(name)) for name in named) or {"weight", "bias"} == set(named)
    parts = named.values() if isinstance(named, dict) else ()  # those of a .npz file would be read
    return layers or any(isinstance(part, Mapping) and _holds_weights(part) for part in parts)


def _load_tensors(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # torch's own message advises the unsafe way
        raise ValueError(
            f"it holds something else, which is never loaded. If such files are models, {_EVALUATE}"
        ) from None


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        value = torch.stack(list(value))
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def read_npz(path: Path, *choices: list[str]) -> dict[str, Any]:
    """Read the arrays of one of ``choices``, by their names in lower case."""
    wanted = {name for choice in choices for name in choice}
    arrays = read_arrays(path, wanted, suffix=".npz")
    names = [name for name in arrays if name.lower() in wanted]
    if sorted(map(str.lower, names)) not in map(sorted, choices):
        listings = (f"{', '.join(choice[:-1])} and {choice[-1]}" for choice in reversed(choices))
        raise ValueError(f"{path} must hold {', or '.join(listings)} alone, once each; it holds {list(arrays)}")
    return {name.lower(): arrays[name] for name in names}
