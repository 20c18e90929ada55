from .cuda_graphs import sync_debug_mode  # noqa: F401
