"""History, checkpoints and stopping rules, against a hand-written loop, under every engine."""

import copy
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bvd_torch as bvd
from bvd_torch._utils.seeds import derive
from bvd_torch.cli import main
from bvd_torch.training import Saver
from bvd_torch.training.config import hold_out
from tests.support import assert_same, blobs, measure, net64
from tests.training import by_hand, modules
from tests.training.conftest import with_saver

DATA, PLAN = blobs(), bvd.Subsample(4, 27, label_noise=0.2)
NET = net64(epochs=14, scheduler=None, optimizer=partial(torch.optim.Adam, lr=0.1))
ENGINES = [
    ("loop", "cpu"),
    ("stacked", "cpu"),
    pytest.param("fused", "cpu", marks=pytest.mark.slow),
    pytest.param("streams", "cuda", marks=[pytest.mark.cuda, pytest.mark.slow]),
]
same = partial(torch.testing.assert_close, rtol=0, atol=1e-8, equal_nan=True)


@pytest.mark.parametrize(("engine", "device"), ENGINES)
def test_history_is_each_epochs_mean_loss_and_epoch_0_the_untrained_net(engine, device):
    run = measure(replace(NET, epochs=3, checkpoints=[0, 2]), DATA, PLAN, engine, device=device)
    for member in range(4):
        losses, seed = [], derive(0, "member", member)
        x, y = DATA.x[run.rows[member]], run.labels[member]
        by_hand.train(replace(NET, epochs=3), x, y, seed, lambda _, loss, losses=losses: losses.append(loss))
        same(run.history[member].tolist(), losses)
        by_hand.seed_all(derive(seed, "weights"))
        same(run.at(0).outputs[member], NET.model()(DATA.x_eval))
    assert run.epochs == (0, 2, 3)
    assert run.stopped_at.tolist() == [3] * 4
    assert run.at(2).history.shape == (4, 2)


def test_history_of_a_part_of_an_epoch_and_of_many_steps():
    run = measure(replace(NET, epochs=None, steps=301), DATA, bvd.Subsample(3, 27), "stacked")
    assert run.history.shape == (3, 101)
    assert run.history.isfinite().all()
    assert run.stopped_at[0] == 301 / 3
    same(run.history[:, :2], measure(replace(NET, epochs=2), DATA, bvd.Subsample(3, 27)).history)


def stopped_early(net, x, y, x_held, y_held, seed):
    losses, weights = [], []

    def after_epoch(model, _):
        with torch.no_grad():
            losses.append(float((net.loss or F.cross_entropy)(model.eval()(x_held), y_held)))
        weights.append(copy.deepcopy(model.train().state_dict()))
        return len(losses) - 1 - losses.index(min(losses)) == net.stop.patience

    model = by_hand.train(net, x, y, seed, after_epoch)
    model.load_state_dict(weights[losses.index(min(losses))])
    return model(DATA.x_eval), len(losses)


def normalised():
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.BatchNorm1d(5), nn.Linear(5, 3))


@pytest.mark.parametrize(
    ("engine", "device", "settings"),
    [
        ("loop", "cpu", {}),
        ("stacked", "cpu", {}),
        pytest.param("fused", "cpu", {}, marks=pytest.mark.slow),
        ("stacked", "cpu", {"model": net64(normalised).model, "loss": nn.CrossEntropyLoss(label_smoothing=0.1)}),
        pytest.param("streams", "cuda", {}, marks=pytest.mark.cuda),
    ],
)
def test_early_stopping_restores_each_members_best_weights(engine, device, settings):
    net = replace(NET, stop=bvd.EarlyStopping(0.3, 2), checkpoints=[2, 13], block_size=3, **settings)
    run = measure(net, DATA, PLAN, engine, device=device, keep_modules=True)
    training, held = hold_out(PLAN._draw(DATA, 0, range(4)), bvd.EarlyStopping(0.3), None)
    for member, seed in enumerate(training.seeds):
        rows = training.rows[member], held.rows[member]
        assert len(rows[1]) == 8
        assert sorted(torch.cat(rows).tolist()) == sorted(run.rows[member].tolist())
        outputs, epochs = stopped_early(
            net, DATA.x[rows[0]], training.labels[member], DATA.x[rows[1]], held.labels[member], seed
        )
        same(run.outputs[member], outputs)
        same(run.modules[member](DATA.x_eval), outputs)
        assert run.stopped_at[member] == epochs == run.history[member].isfinite().sum()
        if epochs <= 13:
            same(run.at(13).outputs[member], outputs)
    assert len(run.stopped_at.unique()) > 1


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "device"), ENGINES)
def test_interpolation_ends_a_member_at_the_first_epoch_that_fits(engine, device):
    plan = bvd.Subsample(4, 27)
    run = measure(replace(NET, stop=bvd.Interpolation()), DATA, plan, engine, device=device)
    every_epoch = measure(replace(NET, checkpoints=range(1, 14)), DATA, plan, "loop")
    for member, end in enumerate(run.stopped_at.tolist()):
        fitting = [epoch for epoch in every_epoch.epochs if every_epoch.at(epoch).train_error[member] == 0]
        assert end == min(fitting, default=14)
        same(run.outputs[member], every_epoch.at(end).outputs[member])
    assert len(run.stopped_at.unique()) > 1


@pytest.mark.parametrize("engine", ["loop", "stacked", pytest.param("fused", marks=pytest.mark.slow)])
def test_no_step_is_taken_once_all_have_stopped(engine):
    calls = []
    counting = Saver(None, math.inf, lambda: calls.append(1), print)  # it is asked after each call of the runner
    net = replace(NET, epochs=10_000, stop=bvd.EarlyStopping(0.3, 1))
    run = measure(with_saver(net, counting), DATA, PLAN, engine)
    assert 0 < len(calls) <= 2 * run.stopped_at.sum() < 100


def test_validation_does_not_disturb_dropout():
    drawing = net64(lambda: nn.Sequential(nn.Linear(6, 3), nn.Dropout(0.3)), engine="loop")
    noisy = replace(
        drawing, model=lambda: drawing.model().apply(lambda layer: setattr(layer, "train", lambda mode=True: layer))
    )
    assert_same(measure(replace(noisy, stop=bvd.Interpolation())), measure(noisy), tolerance=0)


@pytest.mark.parametrize("clusters", [None, torch.arange(60) // 3])
def test_no_counted_validation_row_has_a_copy_or_its_cluster_in_training(clusters):
    training, held = hold_out(bvd.Bootstrap(30)._draw(DATA, 0, range(30)), bvd.EarlyStopping(0.25), clusters)
    units = torch.arange(60) if clusters is None else clusters
    for trained, rows, counted in zip(training.rows, held.rows, held.counted, strict=True):
        assert torch.equal(counted, ~torch.isin(units[rows], units[trained]))
        assert counted.any()
    assert not held.counted.all()


@pytest.mark.slow
def test_a_stored_sweep_keeps_history_and_refuses_another_rule(tmp_path):
    def sweep(members, patience=2):
        net = replace(NET, stop=bvd.EarlyStopping(0.3, patience))
        setup = lambda _: (net, DATA, replace(PLAN, members=members))  # noqa: E731
        return bvd.sweep(setup, {"_": [1]}, out=tmp_path, progress=False).run(_=1)

    sweep(2)
    stored, whole = sweep(4), measure(replace(NET, stop=bvd.EarlyStopping(0.3, 2)), DATA, PLAN)
    same((stored.history, stored.stopped_at), (whole.history, whole.stopped_at))
    with pytest.raises(ValueError, match="patience"):
        sweep(4, patience=3)


@pytest.mark.slow
def test_flags_for_a_head_and_a_stopping_rule(tmp_path):
    rows = [f"{row % 7},{1000.5 + 300 * (row % 7) + 40 * (row % 4)}" for row in range(60)]
    (tmp_path / "t.csv").write_text("\n".join(["rooms,price", *rows]))
    flags = "--target price --width 4 --members 3 --epochs 60 --lr 0.1"
    flags += " --checkpoints 0 --output gaussian --stop early --patience 3"
    assert main(["sweep", "--data", str(tmp_path / "t.csv"), "--out", str(tmp_path / "out"), *flags.split()]) == 0
    run = bvd.load_sweep(tmp_path / "out").run(width=4)
    assert run.output == "gaussian"
    assert run.stopped_at.min() < 60
    assert run.gaussian_nll().loss < run.at(0).gaussian_nll().loss < 10


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bvd.EarlyStopping(validation=10), "validation must be a fraction"),
        (lambda: bvd.EarlyStopping(patience=0), "patience must be"),
        (lambda: bvd.Interpolation(-1), "error must be"),
        (lambda: replace(NET, stop=bvd.EarlyStopping), "stop must be bvd.EarlyStopping"),
        (lambda: measure(replace(NET, stop=bvd.EarlyStopping(0.99))), "holds out all"),
        (
            lambda: hold_out(PLAN._draw(DATA, 0, range(4)), bvd.EarlyStopping(0.1), torch.arange(60) // 30),
            "less than one cluster",
        ),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["loop", "stacked"])
def test_a_checkpoint_is_the_run_that_stops_there(engine):
    always_dropping = modules.two(
        modules.setting("norm", lambda s: nn.BatchNorm1d(6)), lambda s, h: F.dropout(s.norm(h))
    )
    net = net64(always_dropping, engine=engine)
    run = measure(replace(net, checkpoints=[2, 1]))
    assert run.epochs == (1, 2, 3)
    for epoch in run.epochs:
        assert_same(run.at(epoch), measure(replace(net, epochs=epoch)), tolerance=0)
    with pytest.raises(ValueError, match=r"checkpoints \[1, 2, 3\], not 5"):
        run.at(5)
