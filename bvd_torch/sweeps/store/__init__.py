"""Where a sweep keeps its results."""
