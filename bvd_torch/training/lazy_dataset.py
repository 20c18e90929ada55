from .device_dataset import dataset_of  # noqa: F401
