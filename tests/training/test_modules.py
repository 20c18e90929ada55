"""Whatever the module, ``auto`` gives the loop's result, and a forced engine gives it too or says why not."""

import re

import pytest
import torch
from torch import nn

import bvd_torch as bvd
from bvd_torch.training.engines.vmap import quick_dropout
from tests.support import assert_same, blobs, measure, net64, tokens
from tests.training import modules


def assert_stacks(net, data=None):
    run, reference = (measure(net, data, engine=engine, keep_modules=True) for engine in ("auto", "loop"))
    assert run.engine == "stacked", run.passed_over
    assert_same(run, reference)
    for ours, theirs in zip(run.modules, reference.modules, strict=True):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-8)


def assert_refused(net, reason, data=None):
    run = measure(net, data)
    assert run.engine == "loop"
    assert reason in run.passed_over["stacked"]
    assert reason in repr(run)
    assert_same(run, measure(net, data, engine="loop"), tolerance=0)
    with pytest.raises(ValueError, match=f"'stacked' cannot train this net: .*{re.escape(reason)}"):
        measure(net, data, engine="stacked")


@pytest.mark.slow
@pytest.mark.parametrize("name", modules.STACKABLE)
def test_stackable(name):
    assert_stacks(net64(modules.STACKABLE[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", modules.UNSTACKABLE)
def test_unstackable(name):
    model, reason = modules.UNSTACKABLE[name]
    assert_refused(net64(model), reason)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [modules.Bag, lambda: modules.Bag(padding_idx=0), modules.Transformer, modules.Causal, modules.Padded]
)
def test_token_models(model):
    assert_stacks(net64(model), tokens())


@pytest.mark.slow
@pytest.mark.parametrize("option", [{"sparse": True}, {"max_norm": 1.0}, {"scale_grad_by_freq": True}])
def test_special_embeddings(option):
    net = net64(lambda: modules.Bag(**option), optimizer=lambda p: torch.optim.SGD(p, 0.1))
    assert_refused(net, "an embedding uses", tokens())


@pytest.mark.slow
@pytest.mark.parametrize("bad", [7, -1])
def test_a_rare_token_id_out_of_range_fails_as_in_the_loop(bad):
    """The id is in one row of member 1 alone, where vmap would read a neighbour's table."""
    data, net = tokens(), net64(modules.Bag)
    rows = measure(net, data).rows
    x = data.x.clone()
    x[next(row for row in rows[1].tolist() if row > 3 and (rows == row).sum() == 1), 0] = bad
    data = bvd.Data(x, data.y, data.x_eval, data.y_eval)
    for engine, error in (("loop", IndexError), ("auto", IndexError), ("stacked", ValueError)):
        with pytest.raises(error, match="index out of range"):
            measure(net, data, engine=engine)


@pytest.mark.slow
@pytest.mark.parametrize("model", [modules.Named, modules.Whole])
def test_dict_inputs_and_logits_fields(model):
    data = tokens()
    x, x_eval = ({"ids": ids.int(), "mask": ids > 1} for ids in (data.x, data.x_eval))
    assert_stacks(net64(model), bvd.Data(x, data.y, x_eval, data.y_eval))


@pytest.mark.slow
@pytest.mark.parametrize("make", [bvd.models.cnn, bvd.models.resnet18])
def test_image_models(make):
    assert_stacks(net64(lambda: make(2, 1, 3), epochs=2, block_size=4), blobs((1, 12, 12)))


@pytest.mark.slow
def test_torchvisions_resnet_is_a_factory():
    from torchvision.models import resnet

    def model():
        net = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1])
        net.layer4, net.fc = nn.Identity(), nn.Linear(256, 3)
        return net

    net = bvd.Net(model, steps=1, batch_size=8, optimizer=lambda p: torch.optim.SGD(p, 1e-4))
    data, plan = blobs((3, 17, 17), points=4), bvd.Subsample(3, 8, stratify=True)
    run = measure(net, data, plan)
    assert run.engine == "loop"
    assert "faster alone" in run.passed_over["stacked"]
    assert_same(measure(net, data, plan, "stacked"), run, tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "data"),
    [
        (lambda: nn.Sequential(nn.Linear(6, 9), nn.Dropout(), nn.Linear(9, 3)), blobs()),
        (modules.around(lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Dropout())), blobs()),
        (lambda: modules.Transformer(dropout=0.2), tokens()),
    ],
)
def test_dropout_is_stacked_repeats_and_differs_between_members(model, data):
    def same_start():
        torch.manual_seed(0)
        return model()

    net, plan = net64(same_start, batch_size=60), bvd.Fixed(3)
    run = measure(net, data, plan)
    assert run.engine == "stacked", run.passed_over
    assert_same(measure(net, data, plan), run, tolerance=0)


@pytest.mark.slow
def test_dropout_keeps_its_expectation():
    """A linear loss makes the mean update that of the net without dropout."""

    def mean_output(p):
        def model():
            torch.manual_seed(0)
            return nn.Sequential(nn.Dropout(p), nn.Linear(6, 3))

        net = net64(model, epochs=2, batch_size=60, loss=lambda outputs, _: outputs[:, 0].sum(), scheduler=None)
        return measure(net, plan=bvd.Fixed(400), engine="stacked").outputs[..., 0]

    dropped = mean_output(0.5)
    assert ((dropped.mean(0) - mean_output(0.0)[0]).abs() < 4 * dropped.std(0) / 20).all()


@pytest.mark.parametrize("p", [0.0, 0.1, 0.5, 0.999, 1.0])
def test_quick_dropout_has_torchs_rate_and_scale(p):
    dropped = quick_dropout(torch.ones(100_001, 4, dtype=torch.float64), p)
    assert (dropped == 0).double().mean(0).tolist() == pytest.approx([p] * 4, abs=0.006)
    assert dropped[dropped != 0].unique().tolist() == pytest.approx([1 / (1 - p)] if p < 1 else [], rel=1e-4)
