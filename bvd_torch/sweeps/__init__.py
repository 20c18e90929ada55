"""The grid, the result folder, and running one into the other."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from .processes import open_executor
    from .result import Sweep
    from .running import load_sweep, sweep

# Names load on first use, so that Dask can import ``processes`` without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={"processes": ["open_executor"], "result": ["Sweep"], "running": ["load_sweep", "sweep"]},
)
