"""Trains many modules at once: the engines, the choice among them, and CUDA graphs."""

from .augment import CropFlip, CutMix, Cutout, Mixup
from .config import TrainConfig
from .device_dataset import DeviceDataset
from .entry import estimate_workload, train
from .factory import ModelFactory
from .fit import FitContext, Fitted, Saver, Workload
from .schedules import WarmupCosine
from .selection import ENGINE_NAMES
from .snapshots import Snapshot
from .stopping import EarlyStopping, Interpolation
