from .config import EarlyStopping, Interpolation  # noqa: F401
