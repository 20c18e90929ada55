"""Bias-variance decompositions as pure tensor mathematics."""

from .accumulators import MemberAccumulator, PointAccumulator
from .cross_entropy import cross_entropy
from .squared import squared
from .terms import Decomposition
from .unlabelled import estimate_error, variance
from .zero_one import zero_one

__all__ = [
    "Decomposition",
    "MemberAccumulator",
    "PointAccumulator",
    "cross_entropy",
    "estimate_error",
    "squared",
    "variance",
    "zero_one",
]
