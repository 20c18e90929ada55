"""The old place of ``SaveTimer``."""

from ..tasks import SaveTimer as SaveTimer
