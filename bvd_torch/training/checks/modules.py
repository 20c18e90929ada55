from ..engines.guards import check_alike, check_modes, has_hooks  # noqa: F401
