"""Train many copies of a torch module at once, and split their error into bias, variance and noise."""

import lazy_loader as _lazy_loader

# torch takes seconds to import, so it waits for a name's first use. The command line can then answer at once.
__getattr__, __dir__, _names = _lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "metrics"]  # that one needs an extra, so ``import *`` leaves it out
