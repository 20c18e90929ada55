"""Trains many modules at once: the engines, the choice among them, and CUDA graphs."""

from .augment import CropFlip
from .choice import ENGINES
from .entry import size_up, train
from .feed import Feed
from .job import Job, Recipe, Saver
from .members import Members
from .snapshots import Snapshot

__all__ = ["ENGINES", "CropFlip", "Feed", "Job", "Members", "Recipe", "Saver", "Snapshot", "size_up", "train"]
