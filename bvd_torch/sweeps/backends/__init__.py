"""Where a sweep's tasks run: in this process, or on an executor."""
