"""These names have moved to ``run``."""

from .run import Entry as Entry
