from .factory import evaluation_mode  # noqa: F401
from .forward import Predictor, outputs_in_batches  # noqa: F401
