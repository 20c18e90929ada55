import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import bvd_torch as bvd
from bvd_torch.learners.least_squares import solve
from tests.support import blobs, curves, measure


def linear(features, pool, points, deviation=0.5):
    draws, beta = np.random.default_rng(0), np.ones(features) / features**0.5
    x, x_eval = draws.normal(size=(pool, features)), draws.normal(size=(points, features))
    y = draws.normal(x @ beta, deviation)
    return bvd.Data(x, y, x_eval, x_eval @ beta, expected=x_eval @ beta, noise=deviation**2)


@pytest.mark.parametrize("plan", [bvd.Subsample(5, 12), bvd.Bootstrap(5, 12)], ids=["distinct", "repeated rows"])
@pytest.mark.parametrize("features", [3, 11, 12, 13, 40])
def test_each_member_is_the_pseudo_inverse(features, plan, device):
    data = linear(features, 15, 7)
    run = measure(bvd.LeastSquares(), data, plan, device=device)
    for rows, outputs, error in zip(run.rows, run.outputs, run.train_error, strict=True):
        w = np.linalg.pinv(data.x[rows].numpy(), rcond=1e-13) @ data.y[rows].numpy()
        np.testing.assert_allclose(outputs[:, 0], data.x_eval.numpy() @ w, atol=1e-8)
        assert error == pytest.approx(np.mean((data.x[rows].numpy() @ w - data.y[rows].numpy()) ** 2), abs=1e-12)


@pytest.mark.parametrize(("d", "bias", "variance"), [(10, 0, 0.25 * 10 / 19), (60, 0.25, 0.25 + 0.25 * 30 / 29)])
@pytest.mark.slow
def test_the_closed_forms(d, bias, variance, device):
    terms = measure(bvd.LeastSquares(), linear(d, 30 * 400, 3000), bvd.Disjoint(400, 30), device=device).squared()
    assert abs(terms.bias - bias) < 3 * terms.stderr.bias < 0.04
    assert abs(terms.variance - variance) < 3 * terms.stderr.variance < 0.04
    assert terms.noise == 0.25


@pytest.mark.parametrize("condition", [1e6, 1e11])
def test_a_nearly_singular_matrix_keeps_its_small_directions(condition, device):
    u, v = (torch.linalg.qr(torch.randn(3, 20, 20, dtype=torch.float64)).Q for _ in range(2))
    a, w = u * torch.logspace(0, -np.log10(condition), 20, dtype=torch.float64) @ v.mT, torch.randn(3, 20, 1).double()
    torch.testing.assert_close(solve(a.to(device), (a @ w).to(device), 0).cpu(), w, rtol=0, atol=1e-14 * condition)


def test_a_direction_far_below_rounding_is_dropped_even_where_its_square_overflows():
    a = torch.eye(20, dtype=torch.float64).repeat(500, 1, 1)
    a[:, 7, 7] = torch.logspace(-70, -85, 500, dtype=torch.float64)
    b = a.new_ones(500, 20, 1)
    np.testing.assert_allclose(solve(a, b, 0), np.linalg.pinv(a.numpy()) @ b.numpy(), atol=1e-12)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("degree", [1, 3])
def test_ridge_and_polynomials_are_scikit_learns(degree, intercept, device):
    data = curves(2)
    run = measure(bvd.LeastSquares(0.3, bvd.Polynomial(degree), intercept=intercept), data, device=device)
    for rows, outputs in zip(run.rows, run.outputs, strict=True):
        theirs = make_pipeline(PolynomialFeatures(degree), Ridge(0.3, fit_intercept=intercept, solver="svd"))
        theirs.fit(data.x[rows].numpy(), data.y[rows].numpy())
        np.testing.assert_allclose(outputs, theirs.predict(data.x_eval.numpy()), atol=1e-9)


def gaussian_kernel(a, b):
    return (-(0.4**2) * torch.cdist(a, b).square() / 2).exp()


def arc_cosine_kernel(a, b):
    lengths = a.norm(dim=1)[:, None] * b.norm(dim=1)
    angle = (a @ b.T / lengths).clamp(-1, 1).acos()
    return lengths * (angle.sin() + (torch.pi - angle) * angle.cos()) / (torch.pi * a.shape[1])


@pytest.mark.parametrize(
    ("features", "kernel"),
    [(bvd.RandomFourier(20_000, scale=0.4), gaussian_kernel), (bvd.RandomReLU(20_000), arc_cosine_kernel)],
)
@pytest.mark.slow
def test_many_random_features_tend_to_their_kernel(features, kernel, device):
    data = curves()
    run = measure(bvd.LeastSquares(0.5, features), data, bvd.Fixed(2), device=device)
    exact = kernel(data.x_eval, data.x) @ torch.linalg.solve(kernel(data.x, data.x) + 0.5 * torch.eye(60), data.y)
    assert (run.outputs[..., 0] - exact).abs().max() < 0.05 < exact.std()
    assert not torch.equal(*run.outputs)


def test_classes_are_fitted_one_hot():
    data = blobs()
    run = measure(bvd.LeastSquares(), data, bvd.Fixed(2))
    torch.testing.assert_close(run.outputs[1], data.x_eval @ data.x.pinverse() @ torch.eye(3).double()[data.y])
    assert not run.logits
    assert run.parameters == 18


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bvd.LeastSquares(-1), "ridge must be a finite number of at least 0, not -1"),
        (lambda: bvd.LeastSquares(features="poly"), "features must be None, .* not 'poly'"),
        (lambda: bvd.RandomFourier(0), "count must be"),
        (lambda: measure(bvd.LeastSquares(features=bvd.Polynomial(500))), "would need .* of memory"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
