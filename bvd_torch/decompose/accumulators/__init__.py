"""Decompositions of predictions that arrive in pieces."""

from .members import MemberAccumulator
from .points import PointAccumulator

__all__ = ["MemberAccumulator", "PointAccumulator"]
