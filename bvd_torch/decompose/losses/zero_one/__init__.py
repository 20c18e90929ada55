"""Zero-one loss, under each of its definitions."""

from .decomposition import SPEC, zero_one

__all__ = ["SPEC", "zero_one"]
