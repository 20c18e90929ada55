"""Adjustment of p-values for several comparisons."""

from __future__ import annotations

import math
from collections.abc import Iterable


def holm(p_values: Iterable[float]) -> list[float]:
    """Holm's step-down adjustment, which bounds the probability of any false finding. NaN stays, and is no test.

    >>> holm([0.01, 0.04, 0.03])
    [0.03, 0.06, 0.06]
    """
    adjusted = [float(p) for p in p_values]
    order = sorted((p, place) for place, p in enumerate(adjusted) if not math.isnan(p))
    largest = 0.0
    for rank, (p, place) in enumerate(order):
        largest = max(largest, min(1.0, (len(order) - rank) * p))
        adjusted[place] = largest
    return adjusted
