"""Plain torch modules with a width."""

from ._mlp import mlp

__all__ = ["mlp"]
