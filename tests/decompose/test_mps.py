"""Apple's GPU has no float64, but NumPy's arrays and Python's lists come in it."""

import numpy as np
import pytest
import torch

import bvd_torch as bvd
from tests.simulated_cuda import simulated_mps
from tests.support import close, values

DRAWS = np.random.default_rng(0)
OUTPUTS = torch.from_numpy(DRAWS.normal(size=(5, 12, 3))).float()
LABELS = DRAWS.integers(3, size=12)
VALUES = DRAWS.normal(size=(12, 3))
WEIGHTS = DRAWS.uniform(0.5, 1, 12)
CALLS = [
    ("zero_one", LABELS.astype(float), {}, {}),
    ("zero_one", LABELS, {"validate": False}, {}),
    ("zero_one", DRAWS.dirichlet([1, 1, 1], 12), {}, {}),
    ("cross_entropy", LABELS, {}, {}),
    ("squared", VALUES, {}, {"noise": WEIGHTS / 10}),
]


@pytest.mark.parametrize(("name", "target", "settings", "per_point"), CALLS)
def test_functions_and_accumulators_give_the_cpus_result(name, target, settings, per_point):
    options = settings | per_point
    function = getattr(bvd, name)
    expected = function(OUTPUTS, target, weights=WEIGHTS, **options)
    with simulated_mps():
        outputs = OUTPUTS.to("mps")
        terms = function(outputs, target, weights=WEIGHTS, **options)
        by_member = bvd.MemberAccumulator(name, target, weights=WEIGHTS, **options)
        for member in outputs:
            by_member.update(member)
        by_point = bvd.PointAccumulator(name, **settings)
        by_point.update(outputs, target, weights=WEIGHTS, **per_point)

        assert terms.bias.device.type == "mps"
        for found in (terms, by_member.compute(), by_point.compute()):
            assert values(found) == close(values(expected), 1e-5)
        assert values(terms.stderr) == close(values(expected.stderr), 1e-5)
        assert float(bvd.compare(terms, terms).variance) == 0
