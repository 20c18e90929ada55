"""Independent random streams from one seed, and the protection of the caller's own."""

from __future__ import annotations

import hashlib
import pickle
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

# Factories and dropout draw from the global generators, so threads must take turns with them.
_GLOBAL_GENERATORS = threading.RLock()


def derive(seed: int, *path: int | str) -> int:
    """A 63-bit seed that depends on ``seed`` and ``path`` alone.

    Stored sweeps are extended on the strength of this function, so its values must never change.
    """
    text = "/".join(map(str, (seed, *path)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little") >> 1


def stream(seed: int, *path: int | str) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(derive(seed, *path)))


def seed_everything(seed: int, device: torch.device) -> None:
    """Seed every global generator that a user's function may draw from."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def fork_rng(device: torch.device) -> Iterator[None]:
    """Put the global generators of torch, NumPy and Python back as they were."""
    if device.type == "cuda":
        torch.cuda.init()
    # A factory that calls torch.manual_seed reseeds every GPU, not only the one in use.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with _GLOBAL_GENERATORS, torch.random.fork_rng(devices=gpus):
        numpy_state = np.random.get_state()
        python_state = random.getstate()
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def host_generators_state() -> tuple[object, ...]:
    """A value that changes when NumPy's or Python's global generator is drawn from."""
    return pickle.dumps(np.random.get_state(legacy=False)), random.getstate()
