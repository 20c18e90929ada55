"""Plain torch modules with a width."""

from ._images import cnn, resnet18
from ._mlp import mlp

__all__ = ["cnn", "mlp", "resnet18"]
