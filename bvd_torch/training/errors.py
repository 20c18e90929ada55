from .._utils.refusal import UnsupportedByEngine  # noqa: F401
