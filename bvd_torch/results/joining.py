"""These names have moved to ``run``."""

from .run import join_members as join_members
