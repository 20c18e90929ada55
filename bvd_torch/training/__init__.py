"""Trains many modules at once: the engines, the choice among them, and CUDA graphs."""

from .augment import CropFlip
from .device_dataset import Feed
from .entry import size_up, train
from .factory import Members
from .job import Job, Recipe, Saver
from .selection import ENGINES
from .snapshots import Snapshot

__all__ = ["ENGINES", "CropFlip", "Feed", "Job", "Members", "Recipe", "Saver", "Snapshot", "size_up", "train"]
