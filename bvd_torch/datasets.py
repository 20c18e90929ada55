"""Ready data sets. Each function returns a ``Data``."""

from .data.io.tables import openml, table
from .data.loaders import cifar10, cifar100, digits, fashion_mnist, mnist, mnist1d, npz

__all__ = ["cifar10", "cifar100", "digits", "fashion_mnist", "mnist", "mnist1d", "npz", "openml", "table"]
