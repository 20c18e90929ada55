"""Telling "this engine cannot take this job" from an error of the user's, or of ours."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .._utils.refusal import UnsupportedByEngine


def explain(error: BaseException) -> str:
    """In one line, for ``Run.passed_over``."""
    text = str(error) if isinstance(error, UnsupportedByEngine) else f"{type(error).__name__}: {error}"
    return text.strip().partition("\n")[0]


@contextmanager
def refused_by_torch() -> Iterator[None]:
    """Around the user's code under ``vmap`` or ``autograd.grad``, where torch refuses much that the loop takes.

    If the fault is the user's after all, the loop raises it again.
    """
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        in_torch = str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"
        if in_torch or isinstance(error, RuntimeError | IndexError):  # the errors of torch's C++ code
            raise UnsupportedByEngine(explain(error)) from error
        raise
