"""Train many copies of a torch module at once, and split their error into bias, variance and noise."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import datasets, models
    from . import metrics as metrics
    from ._version import __version__
    from .data import Data
    from .decompose import (
        Comparison,
        Decomposition,
        MemberAccumulator,
        PointAccumulator,
        binary_cross_entropy,
        compare,
        cross_entropy,
        estimate_error,
        gaussian_nll,
        poisson,
        squared,
        variance,
        zero_one,
    )
    from .learners import (
        ID3,
        KNN,
        Aggregated,
        Custom,
        Estimator,
        LeastSquares,
        MemberError,
        Net,
        Polynomial,
        RandomFourier,
        RandomReLU,
    )
    from .measuring import DivergenceError, MissingClassWarning, measure
    from .plans import Bootstrap, Crossed, Disjoint, Fixed, Indices, Subsample
    from .results.run import Run
    from .sweeps import Sweep, load_sweep, sweep
    from .training import CropFlip, EarlyStopping, Interpolation

__all__ = [
    "ID3",
    "KNN",
    "Aggregated",
    "Bootstrap",
    "Comparison",
    "CropFlip",
    "Crossed",
    "Custom",
    "Data",
    "Decomposition",
    "Disjoint",
    "DivergenceError",
    "EarlyStopping",
    "Estimator",
    "Fixed",
    "Indices",
    "Interpolation",
    "LeastSquares",
    "MemberAccumulator",
    "MemberError",
    "MissingClassWarning",
    "Net",
    "PointAccumulator",
    "Polynomial",
    "RandomFourier",
    "RandomReLU",
    "Run",
    "Subsample",
    "Sweep",
    "__version__",
    "binary_cross_entropy",
    "compare",
    "cross_entropy",
    "datasets",
    "estimate_error",
    "gaussian_nll",
    "load_sweep",
    "measure",
    "models",
    "poisson",
    "squared",
    "sweep",
    "variance",
    "zero_one",
]

# The module that defines each name, so that using one loads only what it needs.
_MODULES = {
    "__version__": "_version",
    "Data": "data",
    "Comparison": "decompose",
    "Decomposition": "decompose",
    "MemberAccumulator": "decompose",
    "PointAccumulator": "decompose",
    "binary_cross_entropy": "decompose",
    "compare": "decompose",
    "cross_entropy": "decompose",
    "estimate_error": "decompose",
    "gaussian_nll": "decompose",
    "poisson": "decompose",
    "squared": "decompose",
    "variance": "decompose",
    "zero_one": "decompose",
    "Bootstrap": "plans",
    "Crossed": "plans",
    "Disjoint": "plans",
    "Fixed": "plans",
    "Indices": "plans",
    "Subsample": "plans",
    "Run": "results.run",
    "CropFlip": "training",
    "EarlyStopping": "training",
    "Interpolation": "training",
    "Aggregated": "learners",
    "Custom": "learners",
    "Estimator": "learners",
    "MemberError": "learners",
    "ID3": "learners",
    "KNN": "learners",
    "LeastSquares": "learners",
    "Net": "learners",
    "Polynomial": "learners",
    "RandomFourier": "learners",
    "RandomReLU": "learners",
    "DivergenceError": "measuring",
    "MissingClassWarning": "measuring",
    "measure": "measuring",
    "Sweep": "sweeps",
    "load_sweep": "sweeps",
    "sweep": "sweeps",
}


def __getattr__(name: str) -> Any:
    """torch takes seconds to import, so it waits for a name's first use. The command line can then answer at once."""
    if name not in __all__ and name != "metrics":  # it needs an extra, so ``import *`` leaves it out
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name not in _MODULES:  # a public submodule
        return importlib.import_module(f".{name}", __name__)
    globals()[name] = getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
