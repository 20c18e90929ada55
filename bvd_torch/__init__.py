"""Train many copies of a torch module at once, and split their error into bias, variance and noise."""

from . import datasets, models
from ._version import __version__
from .data import Data
from .decompose import Decomposition, squared, zero_one
from .learners import Net
from .measuring import DivergenceError, measure
from .plans import Bootstrap, Disjoint, Fixed, Subsample
from .run import Run
from .sweeps import Sweep, load_sweep, sweep
from .training import CropFlip

__all__ = [
    "Bootstrap",
    "CropFlip",
    "Data",
    "Decomposition",
    "Disjoint",
    "DivergenceError",
    "Fixed",
    "Net",
    "Run",
    "Subsample",
    "Sweep",
    "__version__",
    "datasets",
    "load_sweep",
    "measure",
    "models",
    "squared",
    "sweep",
    "zero_one",
]
