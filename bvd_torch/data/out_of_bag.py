"""Forwards to the new place of these names, until their importers have switched."""

from .sampling import check_points_are_new, out_of_bag_mask  # noqa: F401
