"""Ready data sets. Each function returns a ``Data``."""

from .data.loaders import cifar10, cifar100, digits, fashion_mnist, mnist, mnist1d, npz

__all__ = ["cifar10", "cifar100", "digits", "fashion_mnist", "mnist", "mnist1d", "npz"]
