"""Trains many modules at once: the engines, the choice among them, and CUDA graphs."""

from .augment import CropFlip
from .choice import ENGINES
from .entry import train
from .feed import Feed
from .job import Job, Recipe
from .members import Members

__all__ = ["ENGINES", "CropFlip", "Feed", "Job", "Members", "Recipe", "train"]
