"""Forwards to the new place of these names, until their importers have switched."""

from .labels import DEFAULT_IGNORE_INDEX, check_class_numbers, find_ignore_index, read_class_numbers  # noqa: F401
