"""Learners turn a plan's training sets into predictions at the points."""

from .net import Net
from .protocol import Fitted, Learner

__all__ = ["Fitted", "Learner", "Net"]
