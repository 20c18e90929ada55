"""Trains many modules at once: the engines, the choice among them, and CUDA graphs."""

from .choice import ENGINES, Trained, train
from .feed import Feed
from .job import Job, Recipe
from .members import Members

__all__ = ["ENGINES", "Feed", "Job", "Members", "Recipe", "Trained", "train"]
