from ..engines.guards import MutationGuard, no_torch_draws  # noqa: F401
