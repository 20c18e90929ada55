"""Output heads and dense targets, against torch's own losses and metrics computed by hand."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bvd_torch as bvd
from bvd_torch.results import storage
from tests.support import assert_same, close, measure, net64, small_mlp, values
from tests.training import by_hand

X = torch.randn(80, 6, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
PLAN = bvd.Subsample(3, 27)
SIGNS = X[:, :3] > 0
TAGS = (X > 0.5).long() + (X > -0.5)  # three classes at each of six positions


def data_of(y, x=X, **options):
    return bvd.Data(x[:60], y[:60], x[60:], y[60:], **options)


def linear(outputs):
    return partial(bvd.models.mlp, 6, [4], outputs)


def gaussian(outputs, labels):
    return F.gaussian_nll_loss(outputs[:, :2], labels, outputs[:, 2:].exp(), reduction="sum") / len(labels)


def bce(outputs, labels):
    return F.binary_cross_entropy_with_logits(outputs, labels.reshape(outputs.shape).double(), reduction="sum") / len(
        labels
    )


def poisson(outputs, labels):
    return F.poisson_nll_loss(outputs[:, 0], labels)


# The head, labels, outputs, torch's loss, and the predicted means.
HEADS = {
    "one logit, classes": ("binary_logits", SIGNS[:, 0].long(), 1, bce, torch.sigmoid),
    "one logit, floats": ("binary_logits", SIGNS[:, 0].double(), 1, bce, torch.sigmoid),
    "several labels": ("binary_logits", SIGNS.long(), 3, bce, torch.sigmoid),
    "several labels, floats": ("binary_logits", SIGNS.double(), 3, bce, torch.sigmoid),
    "counts": ("log_rate", X[:, 0].exp().round(), 1, poisson, torch.exp),
    "a Gaussian": ("gaussian", X[:, :2].sin(), 4, gaussian, lambda outputs: outputs[..., :2]),
}


@pytest.mark.parametrize(("output", "y", "width", "loss", "means"), HEADS.values(), ids=HEADS)
def test_a_head_sets_the_loss_the_error_and_the_decomposition(output, y, width, loss, means, tmp_path):
    data, net = data_of(y), net64(linear(width), output=output)
    run = measure(net, data, PLAN, "loop", keep_modules=True)
    torch.testing.assert_close(run.outputs, by_hand.outputs(replace(net, loss=loss), data, run), rtol=0, atol=1e-8)
    for engine in ("stacked", "auto"):
        assert_same(measure(net, data, PLAN, engine), run)

    assert float(run.squared().loss) == close(float((means(run.outputs) - y[60:].view(20, -1)).square().sum(2).mean()))
    seen, labels = means(run.predict(X[run.rows[0]])[0]), y[run.rows[0]].view(27, -1)
    errors = (seen > 0.5) != labels if output == "binary_logits" else (seen - labels).square().sum(1)
    assert float(run.train_error[0]) == close(float(errors.double().mean()))

    run.save(tmp_path / "run")
    loaded = bvd.Run.load(tmp_path / "run")
    assert loaded.output == output
    assert storage.read_metadata(tmp_path / "run")["format"] == 3
    assert [values(loaded.decompose(name)) for name in run.losses] == [values(run.decompose(n)) for n in run.losses]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "y", "output"),
    [
        (nn.BCEWithLogitsLoss(), SIGNS[:, 0].double(), "binary_logits"),
        (lambda z, y: (F.softplus(z) - y * z).mean(), SIGNS[:, 0].double(), "binary_logits"),
        (nn.PoissonNLLLoss(), X[:, 0].exp().round(), "log_rate"),
    ],
)
def test_a_loss_for_another_head_is_refused(loss, y, output):
    with pytest.raises(ValueError, match=f"give Net output='{output}'"):
        measure(net64(linear(1), loss=loss), data_of(y), PLAN)
    assert measure(net64(linear(1), loss=loss, output=output), data_of(y), PLAN).output == output
    assert measure(net64(linear(1), loss=nn.HuberLoss()), data_of(y), PLAN).output == "values"


def segmenter():
    return nn.Sequential(nn.Unflatten(1, (1, 6)), nn.Conv1d(1, 3, 3, padding=1))


def tagger():
    return nn.Sequential(nn.Linear(6, 18), nn.Unflatten(1, (6, 3)))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "class_dim"), [(segmenter, 1), (tagger, -1)])
@pytest.mark.parametrize(("ignored", "options"), [(-100, {}), (255, {"ignore_index": 255})])
def test_dense_labels_train_as_with_torchs_cross_entropy(model, class_dim, ignored, options):
    def loss(outputs, labels):
        return F.cross_entropy(outputs.movedim(class_dim, 1), labels, ignore_index=ignored)

    y = TAGS.where(X.roll(1, 1) < 0.8, ignored)
    data, net = data_of(y, eval_sets={"again": (X[60:], y[60:])}, **options), net64(model)
    run = measure(net, data, PLAN, keep_modules=True)
    expected = by_hand.outputs(replace(net, loss=loss), data, run).movedim(2 if class_dim == 1 else 3, 3)
    torch.testing.assert_close(run.outputs, expected, rtol=0, atol=1e-8)
    assert run.engine == "stacked"
    assert_same(measure(net, data, PLAN, "loop"), run)
    assert_same(measure(replace(net, loss=loss), data, PLAN), run)

    def error(outputs, labels):
        return float((outputs.argmax(-1) != labels)[..., labels != ignored].double().mean())

    assert float(run.on("again").zero_one().loss) == close(error(run.outputs, y[60:]))
    assert float(run.train_error[1]) == close(error(run.predict(X[run.rows[1]])[1], y[run.rows[1]]))


@pytest.mark.parametrize("output", ["values", "binary_logits"])
def test_an_image_of_values_or_binary_labels(output):
    y = (X.view(80, 2, 3) > 0).to(torch.float64 if output == "values" else torch.int64)
    net = net64(lambda: nn.Sequential(nn.Linear(6, 6), nn.Unflatten(1, (1, 2, 3))), output=output)
    loss = F.mse_loss if output == "values" else F.binary_cross_entropy_with_logits
    run = measure(net, data_of(y), PLAN)
    expected = by_hand.outputs(replace(net, loss=lambda z, y: loss(z[:, 0], y.double())), data_of(y), run)[:, :, 0]
    torch.testing.assert_close(run.outputs[..., 0], expected, rtol=0, atol=1e-8)
    means = expected if output == "values" else expected.sigmoid()
    assert float(run.squared().loss) == close(float((means - y[60:]).square().mean()))


def test_label_noise_leaves_ignored_labels_alone():
    y = TAGS.where(X < 1, -100)
    run = measure(net64(tagger, epochs=1), data_of(y), bvd.Fixed(20, label_noise=0.3))
    counted = y[:60] != -100
    assert (run.labels[:, ~counted] == -100).all()
    assert run.labels[:, counted].min() == 0
    assert float((run.labels != y[:60])[:, counted].double().mean()) == close(0.3, 0.03)


def test_custom_and_aggregated_take_a_head():
    data, module = data_of(SIGNS[:, 0].long()), net64(linear(1)).model()
    run = measure(bvd.Custom(lambda *_: lambda x: module(x), output="binary_logits"), data, PLAN)
    brier = (module(X[60:])[:, 0].sigmoid() - data.y_eval).square().mean().item()
    assert float(run.squared().loss) == close(brier)
    learner = bvd.Aggregated(net64(linear(1), output="binary_logits"), 2, 0.9, combine="average")
    run = measure(learner, data, PLAN, keep_modules=True)
    mean = sum(copy(X[60:]).sigmoid() for copy in run.modules[0]) / 2
    torch.testing.assert_close(run.outputs[0], torch.cat([1 - mean, mean], 1))


@pytest.mark.parametrize(
    ("learner", "y", "message"),
    [
        (lambda: net64(linear(1)), SIGNS[:, 0].long(), "for one logit a label, give output='binary_logits'"),
        (lambda: net64(linear(3)), SIGNS.long(), "for one logit a label, give output='binary_logits'"),
        (lambda: net64(output="binary_logits"), TAGS[:, 0], "needs two classes, but the data has 3"),
        (lambda: net64(output="binary_logits"), X[:, 0].abs(), "needs labels from 0 to 1, but y holds"),
        (lambda: net64(output="log_rate"), TAGS[:, 0], "give Data task='regression'"),
        (lambda: net64(output="log_rate"), X[:, 0], "needs counts of at least 0"),
        (lambda: net64(linear(1), output="gaussian"), X[:, 0], r"'gaussian' has 2 output\(s\) for this y"),
        (lambda: net64(output="odds"), X[:, 0], "output must be one of"),
        (lambda: net64(output="log_rate", loss="squared"), X[:, 0], "does not go with"),
        (lambda: net64(lambda: nn.Sequential(nn.Linear(6, 9), nn.Unflatten(1, (3, 3)))), TAGS[:, :3], "class_dim=1 or"),
        (lambda: net64(tagger), TAGS - 1, "unknown class -1.*ignore_index=-1"),
        (lambda: bvd.KNN(1), TAGS, "only Net and Custom take that"),
    ],
)
def test_refusals(learner, y, message):
    with pytest.raises(ValueError, match=message):
        measure(learner(), data_of(y), PLAN)


@pytest.mark.parametrize("shape", [(1, 3), (3, 1, 1)])
def test_outputs_may_keep_axes_of_length_one(shape):
    assert_same(measure(net64(lambda: nn.Sequential(small_mlp(), nn.Unflatten(1, shape)))), measure(net64()))
