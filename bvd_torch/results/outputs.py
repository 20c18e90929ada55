"""These names have moved to ``record``."""

from .record import class_probabilities as class_probabilities
