"""Trains many modules at once. Other layers import from here.

``entry`` makes a ``Job``, ``selection`` chooses one of the ``engines`` for it, and ``trainer`` runs that.
"""

from .augment import CropFlip, CutMix, Cutout, Mixup
from .config import EarlyStopping, Interpolation, Timeline, TrainConfig
from .device_dataset import CPU, DeviceDataset, dataset_of, free_bytes
from .entry import estimate_workload, train
from .factory import ModelFactory, configure_optimizers, floating_type, tensors_of
from .fit import FitContext, Saver, Snapshot, Workload
from .forward import Forward, Head, Predictor, predict_rows, widened
from .meaning import SCORES, check_values
from .precision import isolated
from .readable import readable
from .schedules import WarmupCosine, resolve_schedule, takes_steps
from .selection import ENGINE_NAMES
