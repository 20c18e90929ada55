"""These names have moved to ``record``."""

from .record import Checkpoints as Checkpoints
from .record import Evaluation as Evaluation
from .record import Pool as Pool
from .record import fields_at as fields_at
from .training_rows import class_scores as class_scores
