"""The tensor functions, each with its checks, its formula and its ``LossSpec``."""
