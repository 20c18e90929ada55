"""These names have moved to ``record``."""

from .record import join_members as join_members
