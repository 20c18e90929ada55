"""Independent random streams from one seed, and the protection of the caller's own."""

from __future__ import annotations

import hashlib
import json
import pickle
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

# Factories and dropout draw from the global generators, so threads must take turns with them.
_TURN = threading.RLock()
_HOST_GENERATORS = (random.getstate.__self__, np.random.get_state.__self__)  # type: ignore[attr-defined]
# The script's own generators that are treated as the global ones are, each with a hash of the state that it had.
_INCLUDED: ContextVar[tuple[tuple[Any, int], ...]] = ContextVar("included", default=())


def derive(seed: int, *path: int | str) -> int:
    """Return a 63-bit seed that depends on ``seed`` and ``path`` alone.

    Stored sweeps are extended on the strength of this function, so its values must never change.
    """
    text = "/".join(map(str, (seed, *path)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little") >> 1


def stream(seed: int, *path: int | str) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(derive(seed, *path)))


def seed_everything(seed: int, device: torch.device) -> None:
    """Seed every generator that a user's function may draw from."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif torch.cuda.is_initialized():  # a factory may build there all the same, as after set_default_device("cuda")
        torch.cuda.manual_seed_all(seed)
    for generator, salt in _INCLUDED.get():
        own = derive(seed, "own generator", salt)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(own % 2**32)


@contextmanager
def including(generators: Sequence[Any]) -> Iterator[None]:
    """Seed and protect a script's own generators along with the global ones, and put them back afterwards.

    A member's draws from one then follow from the member's seed and the script's, whichever members came before it.
    """
    with _TURN if generators else nullcontext(), _restored(generators):
        salted = ((generator, derive(0, _state_text(generator))) for generator in generators)
        token = _INCLUDED.set((*_INCLUDED.get(), *salted))
        try:
            yield
        finally:
            _INCLUDED.reset(token)


def included() -> list[Any]:
    return [generator for generator, _ in _INCLUDED.get()]


@contextmanager
def fork_rng(device: torch.device) -> Iterator[None]:
    """Put the global generators of torch, NumPy and Python, and the included ones, back as they were."""
    if device.type == "cuda":
        torch.cuda.init()
    # A factory that calls torch.manual_seed reseeds every GPU, not only the one in use.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with _TURN, torch.random.fork_rng(devices=gpus), _restored(host_generators()):
        yield


@contextmanager
def _restored(generators: Sequence[Any]) -> Iterator[None]:
    states = [get_state(generator) for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            set_state(generator, state)


def host_generators() -> list[Any]:
    """List Python's and NumPy's global generators, and the included ones."""
    return [*_HOST_GENERATORS, *included()]


def host_generators_state() -> list[object]:
    """Return a value that changes when one of ``host_generators`` is drawn from."""
    states = map(get_state, host_generators())
    return [state.tolist() if isinstance(state, torch.Tensor) else pickle.dumps(state) for state in states]


def is_generator(value: Any) -> bool:
    kinds = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def is_seeded(value: Any) -> bool:
    """Tell whether a value is a generator that ``seed_everything`` seeds, so that its present state cannot act."""
    return value is torch.default_generator or any(value is generator for generator in host_generators())


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def _state_text(generator: Any) -> str:
    state = get_state(generator)
    return json.dumps(state, default=lambda values: values.tolist())
