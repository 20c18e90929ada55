"""The grid, the result folder, and running one into the other."""

from .result import Sweep, load_sweep
from .running import sweep

__all__ = ["Sweep", "load_sweep", "sweep"]
