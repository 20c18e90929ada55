from .engines.protocol import WeightAverage, averages_of  # noqa: F401
