"""Comparable descriptions of the user's functions, modules and values.

Sweeps use them to recognise stored results, and engines to see what a module holds and changes.
"""

from .trees import Tree, differences, shorten, tensor_digest
from .values import Describer

__all__ = ["Describer", "Tree", "differences", "shorten", "tensor_digest"]
