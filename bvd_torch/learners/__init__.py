"""Learners turn a plan's training sets into predictions at the points."""

from .aggregated import Aggregated
from .common import FitContext, Learner, Workload
from .custom import Custom, MemberError
from .estimator import Estimator
from .id3 import ID3
from .knn import KNN
from .least_squares import LeastSquares, Polynomial, RandomFourier, RandomReLU
from .net import Net
