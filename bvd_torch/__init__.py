"""Train many copies of a torch module at once, and split their error into bias, variance and noise."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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
    from .learners import ID3, KNN, Aggregated, Estimator, LeastSquares, Net, Polynomial, RandomFourier, RandomReLU
    from .measuring import DivergenceError, measure
    from .plans import Bootstrap, Crossed, Disjoint, Fixed, Subsample
    from .results.run import Run
    from .sweeps import Sweep, load_sweep, sweep
    from .training import CropFlip

__all__ = [
    "ID3",
    "KNN",
    "Aggregated",
    "Bootstrap",
    "CropFlip",
    "Crossed",
    "Data",
    "Decomposition",
    "Disjoint",
    "DivergenceError",
    "Estimator",
    "Fixed",
    "LeastSquares",
    "MemberAccumulator",
    "Net",
    "PointAccumulator",
    "Polynomial",
    "RandomFourier",
    "RandomReLU",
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

_HOMES = ("_version", "data", "decompose", "plans", "training", "learners", "results.run", "measuring", "sweeps")


def __getattr__(name: str) -> Any:
    """torch takes seconds to import, so it waits for a name's first use. The command line can then answer at once."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("datasets", "models"):
        return importlib.import_module(f".{name}", __name__)
    homes = (vars(importlib.import_module(f".{home}", __name__)) for home in _HOMES)
    globals()[name] = next(home[name] for home in homes if name in home)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
