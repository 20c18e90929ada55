from .device_dataset import free_bytes  # noqa: F401
from .job import Footprint  # noqa: F401
