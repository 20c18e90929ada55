"""``Data``, with its inputs, labels and tables, and the drawing of its rows. ``io`` reads files."""

from .data import Data

__all__ = ["Data"]
