"""Outputs are taken for what they are, and the user's loss and frozen layers act as in the user's own loop."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bvd_torch as bvd
from tests.support import blobs, close, curves, measure, net64, small_mlp, tokens
from tests.training import by_hand

DATA = blobs()
BINARY = blobs(classes=2)
PLAN = bvd.Subsample(2, 27)


def softmax():
    return nn.Sequential(small_mlp(), nn.Softmax(1))


def sigmoid():
    return nn.Sequential(nn.Linear(6, 1), nn.Sigmoid())


def brier(scores, labels):
    return (scores - F.one_hot(labels, 3)).square().sum(-1).mean()


def trained(net):
    """Return a ``fit`` that gives the net's model as it is built."""
    return lambda *_: net.model()


def assert_as_by_hand(net, data, loss, **options):
    run = measure(net, data, PLAN, **options)
    expected = by_hand.outputs(replace(net, loss=loss), data, run)
    torch.testing.assert_close(run.outputs, expected.view(run.outputs.shape), rtol=0, atol=1e-8)
    return run


@pytest.mark.parametrize("engine", ["loop", "stacked"])
def test_probabilities_of_classes(engine):
    net = net64(softmax, output="probabilities")
    run = assert_as_by_hand(net, DATA, lambda p, y: F.nll_loss(p.log(), y), engine=engine)
    assert run.output == "probabilities"
    assert float(run.squared().loss) == close(float(brier(run.outputs, run.target)))
    assert float(run.cross_entropy().loss) == close(float(-run.outputs[:, range(20), run.target].log().mean()))


def test_one_column_is_the_probability_of_class_one():
    net = net64(sigmoid, output="probabilities")
    run = assert_as_by_hand(net, BINARY, lambda p, y: F.binary_cross_entropy(p[:, 0], y.double()), keep_modules=True)
    assert float(run.zero_one().loss) == close(float(((run.outputs[..., 0] > 0.5) != run.target).double().mean()))
    wrong = (run.predict(BINARY.x[run.rows[0]])[0, :, 0] > 0.5) != BINARY.y[run.rows[0]]
    assert float(run.train_error[0]) == close(float(wrong.double().mean()))
    bagged = measure(bvd.Aggregated(net, 2, 0.9, combine="average"), BINARY, PLAN, keep_modules=True)
    torch.testing.assert_close(bagged.outputs[0, :, 1:], sum(copy(BINARY.x_eval) for copy in bagged.modules[0]) / 2)


@pytest.mark.parametrize(
    ("net", "data", "message"),
    [
        (net64(softmax, output="logits"), DATA, "returns probabilities.*output='probabilities'"),
        (net64(sigmoid, output="binary_logits", loss=nn.BCELoss()), BINARY, "output='probabilities'"),
        (net64(output="probabilities"), DATA, "sum to 1.*output='logits'"),
        (net64(lambda: nn.Linear(6, 1), output="probabilities"), BINARY, "output='binary_logits'"),
    ],
)
def test_values_that_contradict_the_output_are_refused(net, data, message):
    with pytest.raises(ValueError, match=message):
        measure(replace(net, optimizer=lambda _: pytest.fail("it began to train"), scheduler=None), data, PLAN)
    with pytest.raises(ValueError, match=message):
        measure(bvd.Custom(trained(net), output=net.output), data, PLAN)


def test_the_built_in_loss_never_takes_a_second_softmax():
    with pytest.raises(ValueError, match="output='probabilities'"):
        measure(net64(softmax), DATA, PLAN)


@pytest.mark.parametrize(
    "learner",
    [
        net64(softmax, loss=brier),
        net64(loss=brier),
        net64(lambda: nn.Sequential(small_mlp(), nn.Softplus()), loss=lambda z, y: z.mean() + F.nll_loss(z.log(), y)),
        bvd.Custom(trained(net64(softmax))),
        bvd.Custom(trained(net64(lambda: nn.Sequential(small_mlp(), nn.Sigmoid())))),
    ],
    ids=["probabilities", "scores for one-hot labels", "rates", "a training function", "a sigmoid for each class"],
)
def test_outputs_that_may_not_be_logits_give_only_votes(learner):
    run = measure(learner, DATA, PLAN)
    assert float(run.zero_one().loss) == close(float((run.outputs.argmax(-1) != run.target).double().mean()))
    for call in (run.squared, run.cross_entropy):
        with pytest.raises(ValueError, match="output="):
            call()


def test_logits_are_not_mistaken_for_anything_else():
    def weak():
        layer = nn.Linear(6, 1)
        layer.weight.data *= 0.01
        layer.bias.data.fill_(0.5)
        return layer

    for learner in (net64(weak, output="binary_logits"), bvd.Custom(trained(net64(weak)), output="binary_logits")):
        assert measure(learner, BINARY, PLAN).output == "binary_logits"
    log_softmax = net64(lambda: nn.Sequential(small_mlp(), nn.LogSoftmax(1)), loss=nn.NLLLoss())
    for net in (log_softmax, net64(loss=nn.MultiMarginLoss()), net64(loss=brier, output="logits")):
        assert measure(net, DATA, PLAN, "stacked").output == "logits"


def test_labels_that_do_not_suit_the_outputs_are_refused():
    one_hot = bvd.Data.split(DATA.x, F.one_hot(DATA.y).double(), pool=40)
    with pytest.raises(ValueError, match=r"y.argmax\(1\)"):
        measure(net64(loss=nn.CrossEntropyLoss()), one_hot, PLAN)
    floats = bvd.Data.split(BINARY.x, BINARY.y.double(), pool=40)
    with pytest.raises(ValueError, match="output='binary_logits'"):
        measure(bvd.Custom(lambda *_: lambda x: 5 * x[:, :1]), floats, PLAN)
    prices = bvd.Data.split(DATA.x, 100 * DATA.x[:, 0].exp(), pool=40)
    for loss in (
        lambda z, y: F.mse_loss(z, y.log1p()),
        lambda z, y: F.mse_loss(z, (y - prices.y.mean()) / prices.y.std()),
    ):
        with pytest.raises(ValueError, match="the loss is least where"):
            measure(net64(lambda: nn.Linear(6, 1), loss=loss), prices, PLAN)
    with pytest.raises(ValueError, match="as a dict"):
        bvd.Data.split((DATA.x, DATA.x[:, :2]), DATA.y, pool=40)


ONE_OUTPUT = {
    "columns": lambda z, y: (z - y).square().mean(),
    "flat labels": lambda z, y: (z.squeeze(-1) - y).square().mean(),
    "labels made a column": lambda z, y: F.mse_loss(z, y.unsqueeze(1)),
    "flat outputs": lambda z, y: (z - y.flatten()).square().mean(),
    "half of it broadcast": lambda z, y: (
        ((z.flatten() - y.flatten()).square().mean() + (z[:, 0] - y).square().mean()) / 2
    ),
    "torch's": nn.MSELoss(),
}


@pytest.mark.parametrize("loss", ONE_OUTPUT.values(), ids=ONE_OUTPUT)
def test_a_loss_never_broadcasts_outputs_against_labels(loss):
    assert_as_by_hand(net64(lambda: nn.Linear(6, 1), loss=loss), curves(), lambda z, y: F.mse_loss(z[:, 0], y))


def test_a_model_may_return_its_logits_and_no_loss():
    class Pair(nn.Linear):
        def forward(self, x):
            return super().forward(x), None

    expected = measure(net64(lambda: nn.Linear(6, 3)), DATA, PLAN, "loop").outputs
    for loss in (None, lambda pair, labels: F.cross_entropy(pair[0], labels)):
        torch.testing.assert_close(measure(net64(lambda: Pair(6, 3), loss=loss), DATA, PLAN).outputs, expected)


def test_a_dense_loss_may_expect_the_models_own_channel():
    def loss(outputs, labels):
        return (outputs - labels[:, None]).square().mean()

    data = bvd.Data.split(DATA.x, DATA.x.view(-1, 2, 3).sin(), pool=40)
    assert_as_by_hand(net64(lambda: nn.Sequential(nn.Linear(6, 6), nn.Unflatten(1, (1, 2, 3))), loss=loss), data, loss)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"ignore_index": 0}])
def test_torchs_loss_takes_tokens(options):
    x = tokens().x
    data = bvd.Data.split(x, x.roll(1, 1), pool=40)
    net = net64(lambda: nn.Embedding(7, 7), loss=nn.CrossEntropyLoss(**options))
    assert_as_by_hand(net, data, lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten(), **options))


class Heads(nn.Linear):
    def __init__(self, join):
        super().__init__(6, 6)
        self.join = join

    def forward(self, x):
        first, second = super().forward(x).chunk(2, 1)
        return self.join([first, second]) if self.training else first + second


@pytest.mark.slow
@pytest.mark.parametrize(("join", "split"), [(tuple, list), (lambda z: torch.stack(z, 1), lambda z: z.unbind(1))])
def test_the_loss_gets_whatever_the_model_returns_in_training(join, split):
    def loss(outputs, labels):
        return sum(F.cross_entropy(head, labels) for head in split(outputs))

    net = net64(lambda: Heads(join), loss=loss)
    assert_as_by_hand(net, DATA, loss)
    assert measure(replace(net, stop=bvd.EarlyStopping(0.2)), DATA, PLAN).outputs.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["loop", "auto"])
def test_a_frozen_part_in_evaluation_mode_stays_so(engine):
    def backbone():
        return nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.5))

    frozen = net64(lambda: nn.Sequential(backbone().eval().requires_grad_(False), nn.Linear(6, 3)), checkpoints=[1])
    plain = net64(lambda: nn.Linear(6, 3))
    run = measure(frozen, DATA, PLAN, engine)
    torch.testing.assert_close(run.outputs, measure(plain, DATA, PLAN).outputs, rtol=0, atol=1e-4)  # BatchNorm's eps

    training = net64(lambda: nn.Sequential(*backbone(), nn.Linear(6, 3)))
    arriving = replace(training, model=lambda: nn.Sequential(*training.model().eval()))
    assert torch.equal(*(measure(net, DATA, PLAN, engine).outputs for net in (training, arriving)))


@pytest.mark.parametrize(
    ("net", "data", "message"),
    [
        (net64(lambda: nn.Linear(6, 1), loss=nn.CrossEntropyLoss()), curves(), "logits over classes.*task="),
        (net64(), bvd.Data.split(DATA.x, DATA.y.double(), pool=40), "float labels mean regression"),
        (net64(loss=nn.MSELoss()), DATA, r"outputs of shape \(10, 3\) and class numbers.*loss='squared'"),
        (net64(loss=F.binary_cross_entropy_with_logits, output="values"), DATA, "the loss cannot take"),
    ],
)
def test_a_loss_or_model_for_the_other_task_is_refused_with_the_remedy(net, data, message):
    with pytest.raises(ValueError, match=message):
        measure(net, data, PLAN)


def test_a_loss_for_each_row_is_refused_with_its_own_remedy():
    with pytest.raises(ValueError, match=r"^loss must return a 0-dim tensor .* take its mean$"):
        measure(net64(loss=nn.CrossEntropyLoss(reduction="none")))
