"""Forwards to the new place of these names, until their importers have switched."""

from .io.arrays import read_npz  # noqa: F401
