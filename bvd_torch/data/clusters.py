"""Forwards to the new place of these names, until their importers have switched."""

from .splitting import read_clusters  # noqa: F401
