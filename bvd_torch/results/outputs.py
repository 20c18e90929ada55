"""These names have moved to ``record``."""

from .calibration import class_probabilities as class_probabilities
