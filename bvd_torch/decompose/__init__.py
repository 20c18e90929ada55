"""Bias-variance decompositions as pure tensor mathematics."""

from .accumulators import MemberAccumulator, PointAccumulator
from .losses.cross_entropy import cross_entropy
from .losses.squared import squared
from .losses.zero_one import zero_one
from .terms import Decomposition
from .unlabelled import estimate_error, variance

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
