from ..engines.trial import Mismatch, check_against_loop  # noqa: F401
