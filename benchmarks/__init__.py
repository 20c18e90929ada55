"""Speed, as ratios within one run. Start it with ``scripts/benchmark``."""
