"""Learners turn a plan's training sets into predictions at the points."""

from .net import Net
from .protocol import Checkpoints, Fitted, Learner, Request

__all__ = ["Checkpoints", "Fitted", "Learner", "Net", "Request"]
