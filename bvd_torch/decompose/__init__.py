"""Bias-variance decompositions as pure tensor mathematics."""

from .accumulators import MemberAccumulator, PointAccumulator
from .comparison import Comparison, compare
from .losses.cross_entropy import cross_entropy
from .losses.squared import squared
from .losses.zero_one import zero_one
from .terms import Decomposition
from .unlabelled import estimate_error, variance

__all__ = [
    "Comparison",
    "Decomposition",
    "MemberAccumulator",
    "PointAccumulator",
    "compare",
    "cross_entropy",
    "estimate_error",
    "squared",
    "variance",
    "zero_one",
]
