"""Bias-variance decompositions as pure tensor mathematics."""

from .squared import squared
from .terms import Decomposition
from .zero_one import zero_one

__all__ = ["Decomposition", "squared", "zero_one"]
