"""Train many copies of a torch module at once, and split their error into bias, variance and noise."""

from . import datasets, models
from ._version import __version__
from .data import Data
from .decompose import (
    Decomposition,
    MemberAccumulator,
    PointAccumulator,
    cross_entropy,
    estimate_error,
    squared,
    variance,
    zero_one,
)
from .learners import Net
from .measuring import DivergenceError, measure
from .plans import Bootstrap, Crossed, Disjoint, Fixed, Subsample
from .run import Run
from .sweeps import Sweep, load_sweep, sweep
from .training import CropFlip

__all__ = [
    "Bootstrap",
    "CropFlip",
    "Crossed",
    "Data",
    "Decomposition",
    "Disjoint",
    "DivergenceError",
    "Fixed",
    "MemberAccumulator",
    "Net",
    "PointAccumulator",
    "Run",
    "Subsample",
    "Sweep",
    "__version__",
    "cross_entropy",
    "datasets",
    "estimate_error",
    "load_sweep",
    "measure",
    "models",
    "squared",
    "sweep",
    "variance",
    "zero_one",
]
