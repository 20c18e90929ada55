"""Forwards to the new place of these names, until their importers have switched."""

from .sampling import noisy_labels  # noqa: F401
