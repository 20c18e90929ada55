"""This name has moved to ``record``."""

from .record import Checkpoints as Checkpoints
