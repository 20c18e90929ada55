"""Ready data sets. Each function returns a ``Data``."""

from .data.loaders import cifar10, cifar100, digits, fashion_mnist, mnist, mnist1d, npz
from .data.tables import openml, table

__all__ = ["cifar10", "cifar100", "digits", "fashion_mnist", "mnist", "mnist1d", "npz", "openml", "table"]
