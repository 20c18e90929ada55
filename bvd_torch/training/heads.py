from .forward import Head  # noqa: F401
