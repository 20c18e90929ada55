"""Trains many modules at once: the engines, the choice among them, and CUDA graphs."""

from .augment import CropFlip
from .device_dataset import DeviceDataset
from .entry import estimate_workload, train
from .factory import ModelFactory
from .job import Job, Saver, TrainConfig
from .selection import ENGINES
from .snapshots import Snapshot

__all__ = [
    "ENGINES",
    "CropFlip",
    "DeviceDataset",
    "Job",
    "ModelFactory",
    "Saver",
    "Snapshot",
    "TrainConfig",
    "estimate_workload",
    "train",
]
