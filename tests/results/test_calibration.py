"""Temperatures and calibration errors against SciPy and torchmetrics."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from torch.nn import functional as F
from torchmetrics.functional.classification import multiclass_calibration_error

import bvd_torch as bvd
from bvd_torch.decompose import calibration, ensembles, training_rows
from tests.results.support import overconfident
from tests.support import blobs, close, curves, measure, net64


def test_a_point_gets_the_temperature_that_is_best_on_the_other_folds():
    logits, labels = overconfident()
    clusters = torch.arange(400) // 8
    run = bvd.Run.from_predictions(logits, labels, clusters=clusters).calibrated()
    factors = (run.outputs / logits)[2, :, 0]
    assert len(factors.round(decimals=9).unique()) == 5
    own = torch.isclose(factors, factors[0], rtol=1e-9, atol=0)
    assert not set(clusters[own].tolist()) & set(clusters[~own].tolist())
    best = minimize_scalar(lambda f: float(F.cross_entropy(f * logits[2, ~own], labels[~own])), bounds=(0, 2))
    assert float(factors[0]) == close(best.x, 1e-4)

    changed = bvd.Run.from_predictions(logits, labels.where(~own, 0), clusters=clusters).calibrated()
    torch.testing.assert_close(changed.outputs[:, own], run.outputs[:, own], rtol=1e-6, atol=0)


@pytest.mark.parametrize("scale", [1e-3, 1e4])
def test_the_scale_of_the_logits_no_longer_matters(scale):
    logits, labels = overconfident()
    logits[:, 0, (labels[0] + 1) % 4] = -torch.inf
    plain, scaled = (bvd.Run.from_predictions(own, labels, output="logits") for own in (logits, scale * logits))
    torch.testing.assert_close(scaled.calibrated().outputs, plain.calibrated().outputs, rtol=1e-6, atol=0)
    assert scaled.calibrated().zero_one().as_dict() == plain.zero_one().as_dict()


def test_one_logit_and_probabilities_are_calibrated_like_two_logits():
    z = 4 * torch.randn(3, 200, 1, dtype=torch.float64)
    labels = (torch.rand(200) < (z.mean(0)[:, 0]).sigmoid()).long()
    two = bvd.Run.from_predictions(torch.cat([0 * z, z], 2), labels)
    for outputs, output in ((z, "binary_logits"), (z.sigmoid(), "probabilities")):
        one = bvd.Run.from_predictions(outputs, labels, output=output)
        assert float(one.calibrated().binary_cross_entropy().loss) == close(
            float(two.cross_entropy(calibrated=True).loss), 1e-6
        )
        assert one.calibration().calibration_error.tolist() == close(two.calibration().calibration_error.tolist(), 1e-6)


def test_the_calibration_error_is_that_of_torchmetrics():
    logits, labels = overconfident()
    run = bvd.Run.from_predictions(logits, labels)
    table = run.calibration(bins=10).set_index("model")
    members = [float(multiclass_calibration_error(own, labels, 4, n_bins=10)) for own in logits.softmax(2)]
    ensemble = float(multiclass_calibration_error(logits.softmax(2).mean(0), labels, 4, n_bins=10))
    assert table.calibration_error.tolist() == close([np.mean(members), ensemble], 1e-6)
    assert table.low["member"] > run.calibrated().calibration().high[0]
    (ax,) = run.plot_reliability(bins=10).axes
    confidence, votes = logits.softmax(2).mean(0).max(1)
    top = ax.containers[1][0].get_xydata()[-1].tolist()
    assert top == close([float(own[confidence >= 0.9].double().mean()) for own in (confidence, votes == labels)])


@pytest.mark.slow
def test_the_interval_of_a_calibrated_model_reaches_0_and_the_error_is_that_of_repeats():
    def tables(factor):
        for _ in range(40):
            truth = 2 * torch.randn(500, 4)
            labels = torch.multinomial(truth.softmax(1), 1)[:, 0]
            yield bvd.Run.from_predictions(factor * truth.expand(3, -1, -1), labels).calibration().iloc[0]

    assert all(row.low == 0 for row in tables(1))
    errors, stderrs = zip(*((row.calibration_error, row.stderr) for row in tables(3)), strict=True)
    assert 0.7 < np.mean(stderrs) / np.std(errors) < 1.4


@pytest.mark.slow
def test_checkpoints_evaluation_sets_and_tables_are_calibrated_too():
    plain = blobs(points=60)
    data = plain.with_eval_sets({"fog": (plain.x_eval[:40] + 1, plain.y_eval[:40])})
    result = bvd.sweep(lambda n: (net64(checkpoints=[1]), data, bvd.Disjoint(6)), {"n": [1]}, progress=False)
    run = result.run(n=1)
    expected = run.at(1).on("fog").calibrated()
    assert torch.equal(run.calibrated().at(1).on("fog").outputs, expected.outputs)
    row = result.table("cross_entropy", calibrated=True).iloc[1]
    assert (row.epoch, row.eval_set, row.decomposition) == (1, "fog", "cross_entropy (calibrated)")
    assert row.bias == close(float(expected.cross_entropy().bias))
    assert "(calibrated)" in result.plot("cross_entropy", calibrated=True).get_supxlabel()


def test_out_of_bag_a_members_own_rows_do_not_set_its_temperature():
    data = blobs()
    run = measure(net64(), bvd.Data.out_of_bag(data.x, data.y), bvd.Disjoint(9))
    spoilt = replace(run, outputs=run.outputs.where(run.mask[..., None], -run.outputs))
    torch.testing.assert_close(spoilt.calibrated().outputs[run.mask], run.calibrated().outputs[run.mask])
    assert spoilt.calibration().equals(run.calibration())


def test_what_has_no_probabilities_is_refused():
    with pytest.raises(ValueError, match="task is regression"):
        measure(bvd.KNN(1), curves()).calibration()
    with pytest.raises(ValueError, match="values that are neither"):
        measure(bvd.LeastSquares()).calibration()
    with pytest.raises(ValueError, match="probability of 0"):
        measure(bvd.KNN(3)).calibrated()
    with pytest.raises(ValueError, match="combine must be one of 'votes', 'probabilities', not 'logits'"):
        measure(bvd.KNN(3)).ensemble_curve(combine="logits")


@pytest.mark.cuda
def test_the_mathematics_gives_the_same_on_a_gpu():
    logits, labels = overconfident(members=60, points=30)
    included = torch.rand(60, 8) < 0.5
    folds = calibration.folds_of(torch.arange(30))

    def results(device):
        z, y, seen, fold = (tensor.to(device) for tensor in (logits, labels, included, folds))
        own = z.gather(2, y.expand(60, -1)[..., None])[..., 0]
        counted = torch.ones_like(own, dtype=torch.bool)
        rivals = z[:, :8].softmax(2).topk(2)
        members = ensembles.any_members(60)
        found = [
            calibration.inverse_temperatures(z, own, counted, fold),
            calibration.reliability(z[0].softmax(1), y, counted[0], fold, 5).error,
            training_rows.influential_pairs(training_rows.Design(seen), own + 50 * seen[:, :1], None, 0.05).influence,
            training_rows.leading_rival(rivals.indices, rivals.values, ~seen, 4)[1],
            *training_rows.memorisation(own[:, :8], seen, ~seen, accuracy=False),
            ensembles.gains(ensembles.mean_score_errors, z, y[:, None], None, members, 2).at_points,
        ]
        return [tensor.cpu() for tensor in found]

    torch.testing.assert_close(results("cuda"), results("cpu"), rtol=1e-4, atol=1e-6)
