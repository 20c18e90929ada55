"""The grid, the result folder, and running one into the other."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .result import Sweep
    from .running import load_sweep, sweep

__all__ = ["Sweep", "load_sweep", "sweep"]


def __getattr__(name: str) -> Any:
    """Import a name on first use, so that Dask can import ``backends.processes`` without torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".result" if name == "Sweep" else ".running", __name__), name)
