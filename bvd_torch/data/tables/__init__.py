"""Tables from files and from OpenML."""

from .loading import openml, table

__all__ = ["openml", "table"]
