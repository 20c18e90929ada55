"""``Data``, and the loaders behind ``bvd.datasets``."""

from .data import Data

__all__ = ["Data"]
