"""Bias-variance decompositions as pure tensor mathematics."""

from .accumulators import MemberAccumulator, PointAccumulator
from .comparison import Comparison, compare
from .losses.likelihoods import binary_cross_entropy, cross_entropy, gaussian_nll, poisson
from .losses.squared import squared
from .losses.zero_one import zero_one
from .terms import Decomposition
from .unlabelled import estimate_error, variance
