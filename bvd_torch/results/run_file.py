"""These names have moved to ``storage``."""

from .storage import has_weights as has_weights
from .storage import save_run as save_run
from .storage import stored_tensors as stored_tensors
from .storage import without_quotes as without_quotes
