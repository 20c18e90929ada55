import copy
import pickle
import random
from dataclasses import replace
from functools import wraps
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn

import bvd_torch as bvd
from tests.support import PLAN, assert_same, blobs, close, curves, measure, net64, small_mlp, values

ENGINES = pytest.mark.parametrize("engine", ["loop", "stacked"])


@ENGINES
def test_a_linear_net_converges_to_least_squares_on_its_own_rows(engine):
    data = curves(outputs=2)
    net = net64(
        lambda: nn.Linear(6, 2, bias=False),
        epochs=400,
        batch_size=27,
        optimizer=lambda p: torch.optim.SGD(p, 0.1, 0.8),
        scheduler=None,
    )
    run = measure(net, data, engine=engine)
    fits = torch.linalg.pinv(data.x[run.rows]) @ data.y[run.rows]
    torch.testing.assert_close(run.outputs, data.x_eval @ fits)
    torch.testing.assert_close(run.train_error, (data.x[run.rows] @ fits - data.y[run.rows]).square().sum(2).mean(1))
    assert float(run.squared().loss) == close(float((run.outputs - data.y_eval).square().sum(2).mean()))
    assert (run.parameters, run.engine, run.logits) == (12, engine, False)


def test_each_epoch_visits_each_row_once_and_steps_cut_it_short():
    seen = []

    def loss(outputs, labels):
        seen.append(labels.flatten().tolist())
        return outputs.sum() * 0

    data = bvd.Data(torch.zeros(60, 1), torch.arange(60.0), torch.zeros(1, 1), torch.zeros(1))
    run = measure(
        bvd.Net(lambda: nn.Linear(1, 1), steps=7, batch_size=10, loss=loss), data, bvd.Subsample(1, 27), "loop"
    )
    assert [len(batch) for batch in seen] == [10, 10, 7, 10, 10, 7, 10]
    first, second = ([row for batch in epoch for row in batch] for epoch in (seen[:3], seen[3:6]))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(run.rows[0].tolist())


@ENGINES
def test_members_repeat_and_depend_on_neither_their_number_nor_the_block(engine):
    net = net64(engine=engine)
    run = measure(net)
    assert torch.equal(measure(net).outputs, run.outputs)
    assert not torch.allclose(measure(net, seed=1).outputs, run.outputs)
    more = measure(replace(net, block_size=3), plan=bvd.Subsample(7, 27))
    torch.testing.assert_close(more.outputs[:4], run.outputs, rtol=0, atol=1e-12)


@pytest.mark.parametrize("engine", ["loop", "auto"])
def test_the_callers_generators_and_modes_are_left_alone(engine):
    def model():
        return nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 3))

    def states():
        return pickle.dumps((torch.get_rng_state().tolist(), np.random.get_state(), random.getstate()))

    before, net = states(), bvd.Net(model, epochs=1, engine=engine)
    run = measure(net)
    assert states() == before
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        torch.rand(3)
        with mode:
            assert torch.equal(measure(net).outputs, run.outputs)


@ENGINES
def test_kept_modules_give_the_outputs_and_the_training_error(engine):
    data, plan = blobs(), bvd.Subsample(3, 27, label_noise=0.4)
    run = measure(net64(), data, plan, engine, keep_modules=True)
    labels = plan._draw(data, 0, range(3)).labels
    for member, module in enumerate(run.modules):
        torch.testing.assert_close(module(data.x_eval), run.outputs[member])
        wrong = module(data.x[run.rows[member]]).argmax(1) != labels[member]
        assert float(run.train_error[member]) == close(float(wrong.double().mean()))
        assert not module.training
        assert module[1].weight.untyped_storage().nbytes() == module[1].weight.nbytes


def test_a_run_passes_on_its_logits_and_groups():
    run = measure(net64(), plan=bvd.Disjoint(6, 20))
    probabilities, groups = run.outputs.softmax(-1), [0, 0, 0, 1, 1, 1]
    assert values(run.squared()) == close(values(bvd.squared(probabilities, run.target, groups=groups)))
    assert values(run.zero_one()) == close(values(bvd.zero_one(run.outputs, run.target, groups=groups)))
    soft = bvd.zero_one(probabilities, run.target, soft=True, groups=groups)
    assert values(run.zero_one(soft=True)) == close(values(soft))
    raw = measure(net64(loss="squared"))
    assert values(raw.squared()) == close(values(bvd.squared(raw.outputs, raw.target, from_logits=False)))


def test_a_known_truth_sets_noise_apart():
    data = blobs()
    truth = torch.tensor([0.5, 0.25, 0.25], dtype=torch.float64).expand(20, 3)
    run = measure(net64(), bvd.Data(data.x, data.y, data.x_eval, data.y_eval, expected=truth))
    assert (float(run.zero_one().noise), float(run.squared().noise)) == close((0.3125, 0.625))
    data, net = curves(), net64(lambda: nn.Sequential(nn.Linear(6, 1), nn.Flatten(0)))
    for noise, expected in ((0.3, 0.3), (None, 4.0)):
        run = measure(net, bvd.Data(data.x, data.y, data.x_eval, data.y_eval + 2, expected=data.y_eval, noise=noise))
        assert values(run.squared()) == close(values(bvd.squared(run.outputs, data.y_eval, noise=expected)))
    with pytest.raises(ValueError, match="needs classes"):
        run.zero_one()


def test_a_class_that_the_pool_lacks_is_counted_as_an_error():
    data = blobs(classes=2)
    run = measure(net64(), bvd.Data(data.x, [["a", "c"][y] for y in data.y], data.x_eval, ["b"] * 20))
    assert run.classes == ("a", "b", "c")
    assert float(run.zero_one().loss) == 1


@ENGINES
def test_a_member_that_diverges_is_named_and_harms_no_other(engine):
    data = blobs()
    rows = measure(net64(), data).rows
    poisoned = next(row for row in rows[2].tolist() if (rows == row).sum() == 1)
    x = data.x.clone()
    x[poisoned] = 1e300
    net = net64(loss="squared", engine=engine)
    with pytest.raises(bvd.DivergenceError, match="member 2 of 4 diverged") as caught:
        measure(net, bvd.Data(x, data.y, data.x_eval, data.y_eval))
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.members == (2,)
    assert torch.equal(error.run.outputs[[0, 1, 3]], measure(net, data).outputs[[0, 1, 3]])
    with pytest.raises(ValueError, match="member 2"):
        error.run.zero_one()


@pytest.mark.parametrize("engine", ["loop", "auto"])
def test_shared_weights_are_refused_before_they_are_touched(engine):
    layer = nn.Linear(6, 3)
    before = copy.deepcopy(layer.state_dict())

    def same_memory():
        fresh = nn.Linear(6, 3)
        fresh.weight = nn.Parameter(layer.weight.data)
        return fresh

    for model, message in (
        (lambda: layer, "same one twice"),
        (lambda: nn.Sequential(layer, nn.Linear(3, 3)), "share '0.weight'"),
        (same_memory, "share 'weight'"),
    ):
        with pytest.raises(ValueError, match=message):
            measure(bvd.Net(model, epochs=1, engine=engine))
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@ENGINES
def test_a_shared_frozen_layer_is_each_members_own(engine):
    body = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5)).double().requires_grad_(False).eval()

    def net(take):
        return net64(lambda: nn.Sequential(take(body), nn.Linear(5, 3)))

    assert_same(measure(net(lambda layer: layer), engine=engine), measure(net(copy.deepcopy), engine="loop"))
    assert not body.training
    assert body[1].num_batches_tracked == 0


def test_a_factory_that_seeds_itself_is_allowed_and_the_run_says_so():
    def model():
        torch.manual_seed(3)
        return small_mlp()

    run = measure(net64(model))
    assert run.identical_start
    assert "same weights" in repr(run)
    assert not measure(net64()).identical_start


def test_a_factory_may_draw_from_numpy():
    def model():
        layer = nn.Linear(6, 3)
        layer.weight.data = torch.from_numpy(np.random.randn(3, 6))
        return layer

    assert_same(measure(net64(model)), measure(net64(model), engine="loop"))


def test_a_decorator_may_supply_a_factorys_arguments():
    configured = wraps(bvd.models.mlp)(lambda: bvd.models.mlp(6, [5], 3))
    assert measure(bvd.Net(configured, epochs=1, engine="loop")).parameters == 53


def test_members_of_different_sizes_go_to_the_loop():
    widths = count(2)
    run = measure(net64(lambda: bvd.models.mlp(6, [next(widths)], 3)))
    assert run.engine == "loop"
    assert "members differ" in run.passed_over["stacked"]


def test_progress_goes_to_stderr(capsys):
    bvd.measure(net64(), blobs(), PLAN)
    out, err = capsys.readouterr()
    assert out == ""
    assert "100%" in err
    assert err.count("%") < 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: measure(net64(lambda: nn.Linear(6, 4))), r"3 classes.*\(3, 3\).*\(3, 4\)"),
        (lambda: measure(net64(lambda: nn.Linear(6, 1))), r"3 classes.*\(3, 1\)"),
        (lambda: measure(net64(lambda: nn.Linear(6, 1)), curves(2)), r"2 output\(s\).*\(3, 1\)"),
        (lambda: measure(net64(lambda: nn.Linear(7, 3))), r"cannot take a batch.*\(3, 6\)"),
        (lambda: measure(net64(lambda: nn.LSTM(6, 3))), "must return a tensor.*tuple"),
        (lambda: measure(net64(nn.ReLU)), "trainable parameters"),
        (lambda: measure(net64(lambda: None)), "must return a torch.nn.Module"),
        (lambda: measure(net64(loss="cross_entropy"), curves(3)), "needs classes"),
        (lambda: measure(net64(loss=nn.CrossEntropyLoss(reduction="none"))), r"0-dim.*\(10,\)"),
        (lambda: measure(net64(optimizer=lambda p: torch.optim.SGD(small_mlp().parameters()))), "not the member's"),
        (lambda: measure(net64(optimizer=lambda p: None)), "must return a torch.optim.Optimizer"),
        (lambda: measure(net64(), device="cuda"), "no CUDA device"),
        (lambda: measure(net64(), device="gpu"), "not 'gpu'"),
        (lambda: measure(net64(), seed=-1), "seed.*-1"),
        (lambda: measure(net64(), engine="streams"), "needs CUDA"),
        (lambda: measure(net64(), plan=bvd.Subsample(1, 30)).zero_one(), "at least 2 members"),
        (lambda: measure(net64(checkpoints=[4])), "within the 3 epochs.*4"),
        (lambda: measure(net64(precision="bfloat16")), "needs a float32 model"),
        (lambda: measure(net64(augment=bvd.CropFlip())), "needs images"),
        (lambda: measure(net64(augment=lambda x: x[:2])), "augment must return a batch"),
        (lambda: bvd.measure(small_mlp(), blobs(), PLAN), "learner must be.*bvd.Estimator.*Sequential"),
        (lambda: measure(bvd.ID3), "learner must be.*the class ID3 itself"),
        (lambda: net64(output="log_rate", loss="squared"), "does not go with output='log_rate'"),
        (lambda: bvd.Net(small_mlp(), epochs=1), "function that returns a new module"),
        (lambda: bvd.Net(lambda width: None, epochs=1), "needs no arguments.*'width'"),
        (lambda: bvd.Net(small_mlp), "one of epochs and steps"),
        (lambda: bvd.Net(small_mlp, epochs=1, steps=1), "one of epochs and steps"),
        (lambda: net64(batch_size=0), "batch_size.*0"),
        (lambda: net64(loss="hinge"), "'hinge'"),
        (lambda: net64(engine="fast"), "'fast'"),
        (lambda: net64(optimizer="adam"), "function of the parameters, such as .*lr=0.01"),
        (lambda: net64(clip_norm=0), "above 0"),
    ],
)
def test_bad_input_names_the_rule_and_the_value(call, message):
    with pytest.raises(ValueError, match=message):
        call()
