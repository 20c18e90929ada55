"""The exception by which an engine, or the compiler behind one, declines a job."""


class UnsupportedByEngine(Exception):
    """An engine cannot be shown to give the loop's result. The message says why."""
