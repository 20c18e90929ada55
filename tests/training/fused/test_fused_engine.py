"""The fused engine against the loop, through ``measure``."""

import itertools
import random
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler as schedulers

import bvd_torch as bvd
from bvd_torch._utils import seeds
from bvd_torch.fused.cpu.shuffle import Permutations
from bvd_torch.training.engines.fused import engine, order, runner
from tests.support import assert_same, blobs, curves, measure, net64, small_mlp
from tests.training import by_hand, research_code, test_heads


class Perceptron(nn.Module):
    def __init__(self, dropout=0.0, extra=lambda module, h: h):
        super().__init__()
        self.body = nn.ModuleList([nn.Linear(6, 20), nn.Linear(20, 7, bias=False)])
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(7, 3)
        self.dropout = dropout
        self.extra = extra
        self.calls = 0

    def forward(self, x):
        h = x.view(x.size(0), -1)
        for layer in self.body:
            h = F.dropout(F.gelu(layer(h)), self.dropout, self.training)
        return self.head(self.extra(self, h))


def frozen_body():
    module = Perceptron()
    module.body[0].requires_grad_(False)
    return module


def by_shape(module):
    """The head's bias is left out."""
    matrices = [p for p in module.parameters() if p.ndim == 2]
    return [{"params": matrices, "lr": 0.02}, {"params": [module.body[0].bias], "weight_decay": 0}]


ONE_CYCLE = {"scheduler": partial(schedulers.OneCycleLR, max_lr=0.1, total_steps=9), "scheduler_step": "step"}
SETTINGS = {
    "momentum, decay and a schedule": {},
    "a class, with Adam": {"model": Perceptron, "optimizer": optim.Adam},
    "one cycle of momentum": {"optimizer": partial(optim.SGD, momentum=0.9, nesterov=True), **ONE_CYCLE},
    "one cycle of beta": {"optimizer": optim.AdamW, **ONE_CYCLE},
    "groups and clipping": {"model": Perceptron, "param_groups": by_shape, "clip_norm": 0.1},
    "frozen": {"model": frozen_body, "clip_norm": 0.1},
    "one-hot labels": {"loss": "squared"},
    "full batches": {"batch_size": 100},
    "no short batch": {"drop_last": True},
    "one batch of some rows": {"drop_last": True, "batch_size": 20},
    "a last batch of one": {"batch_size": 13},
    "ends within an epoch": {"epochs": None, "steps": 7, "block_size": 3},
}


@pytest.fixture
def short_calls(monkeypatch):
    monkeypatch.setattr(runner, "_MOST_STEPS_PER_CALL", 2)


def assert_matches(net, data=None, **options):
    fused, loop = (measure(net, data, engine=name, **options) for name in ("fused", "loop"))
    assert_same(fused, loop)
    return fused, loop


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_it_gives_the_loops_result(settings, short_calls):
    assert_matches(net64(**settings))


@pytest.mark.parametrize("outputs", [1, 3])
def test_regression(outputs):
    assert_matches(net64(partial(bvd.models.mlp, 6, [4], outputs, activation=nn.Tanh)), curves(outputs))


@pytest.mark.parametrize("head", test_heads.HEADS.values(), ids=test_heads.HEADS)
@pytest.mark.slow
def test_output_heads_and_the_history_of_their_losses(head):
    output, y, width, *_ = head
    fused, loop = assert_matches(net64(partial(bvd.models.mlp, 6, [4], width), output=output), test_heads.data_of(y))
    torch.testing.assert_close(fused.history, loop.history, rtol=0, atol=1e-8)


def test_images_stored_as_bytes():
    x, y = torch.randint(256, (80, 1, 2, 3), dtype=torch.uint8), torch.arange(80) % 3
    assert_matches(net64(), bvd.Data(x[:60], y[:60], x[60:], y[60:]))


def test_checkpoints_and_kept_modules():
    fused, loop = assert_matches(net64(Perceptron, checkpoints=[1, 2]), keep_modules=True)
    assert_same(fused.at(1), loop.at(1))
    for ours, theirs in zip(fused.modules, loop.modules, strict=True):
        assert not ours.training
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-8)


def test_dropout_follows_the_member_and_not_its_block_or_thread(threads):
    model = partial(Perceptron, 0.5)
    whole = measure(net64(model), engine="fused")
    threads(3)
    assert torch.equal(measure(net64(model, block_size=3), engine="fused").outputs, whole.outputs)
    assert (measure(net64(Perceptron), engine="fused").outputs - whole.outputs).abs().max() > 1e-3


@pytest.mark.slow
def test_it_resumes_bit_for_bit(short_calls, stopping):
    net = net64(partial(Perceptron, 0.3), optimizer=optim.AdamW, checkpoints=[1], block_size=3, **ONE_CYCLE)
    whole, broken = measure(net, engine="fused"), stopping(measure, net, engine="fused")
    assert stopping.count == 8
    assert_same(broken, whole, tolerance=0)
    assert_same(broken.at(1), whole.at(1), tolerance=0)


def test_a_diverged_member_is_named():
    x = blobs().x.clone()
    x[0] = 1e300
    rows = torch.arange(1, 28).repeat(4, 1)
    rows[2, 0] = 0
    data = bvd.Data(x, blobs().y, blobs().x_eval, blobs().y_eval)
    with pytest.raises(bvd.DivergenceError, match=r"member.? 2\b"):
        measure(net64(loss="squared"), data, bvd.Indices(rows), engine="fused")


def counting(module, h):
    module.calls += 1
    return 2 * h if module.calls > 50 else h


def with_hook():
    module = small_mlp()
    module[1].register_forward_hook(lambda *_: None)
    return module


def hooking(parameters):
    parameters[0].register_hook(torch.sign)
    return optim.SGD(parameters, 0.1)


def rare_difference():
    """Only one member in a few has another activation."""
    return bvd.models.mlp(6, [5], 3, activation=nn.Tanh if torch.rand(()) < 0.3 else nn.ReLU)


class Stepping(optim.SGD):
    def step(self):
        super().step()
        super().step()


REFUSED = {
    "changes 'calls'": {"model": partial(Perceptron, extra=counting)},
    "draws from Python's": {"model": partial(Perceptron, extra=lambda _, h: h if random.random() > 1e-9 else -h)},
    "the operation sin": {"model": partial(Perceptron, extra=lambda _, h: h.sin())},
    "has a hook": {"model": with_hook},
    "gradient hook": {"optimizer": hooking},
    "members differ": {"model": rare_difference},
    "not SGD, Adam or AdamW": {"optimizer": Stepping},
    "amsgrad": {"optimizer": partial(optim.Adam, amsgrad=True)},
    "different settings": {"optimizer": lambda parameters: optim.SGD(parameters, random.random() / 10)},
    "ReduceLROnPlateau": {"scheduler": schedulers.ReduceLROnPlateau},
    "scheduler draws": {"scheduler": lambda o: schedulers.LambdaLR(o, lambda e: e and float(torch.rand(())))},
    "the operation multi_margin_loss": {"loss": F.multi_margin_loss},
    "the augmentation neg": {"augment": torch.neg},
}


@pytest.mark.parametrize(("reason", "settings"), REFUSED.items(), ids=REFUSED)
def test_what_it_cannot_do_exactly_is_refused(reason, settings):
    with pytest.raises(ValueError, match=f"engine 'fused' cannot .*{reason}"):
        measure(net64(**settings), engine="fused")


@pytest.mark.parametrize("setting", research_code.SETTINGS)
@pytest.mark.slow
def test_research_code_is_refused_or_trained_as_by_hand(setting):
    for value in research_code.SETTINGS[setting].values():
        net = net64(**{"scheduler": None, setting: value}, drop_last=True, scheduler_step="epoch")
        try:
            run = measure(net, engine="fused")
        except ValueError as refusal:
            assert "engine 'fused' cannot train this net" in str(refusal)
        else:
            torch.testing.assert_close(run.outputs, by_hand.outputs(net, blobs(), run), rtol=0, atol=1e-8)


LONG = {"epochs": None, "steps": engine.WORTH_STEPS}


@pytest.mark.slow
def test_auto_takes_it_where_the_job_repays_it():
    assert measure(net64(epochs=None, steps=engine.WORTH_STEPS - 1)).engine == "stacked"
    run = measure(net64(Perceptron, **LONG))
    assert (run.engine, run.passed_over) == ("fused", {})


@pytest.mark.slow
def test_large_members_get_a_thread_each_unless_they_are_too_few(monkeypatch, threads):
    monkeypatch.setattr(engine, "_OPERATIONS_FOR_A_THREAD", 1)
    threads(13)
    assert [measure(net64(**LONG), plan=bvd.Subsample(members, 27)).engine for members in (9, 10)] == [
        "stacked",
        "fused",
    ]
    wide = net64(partial(bvd.models.mlp, 6, [600, 600], 3), **LONG)
    assert wide._workload(blobs(), 27, cuda=False).together % 13 == 0


@pytest.mark.slow
def test_where_it_cannot_run_auto_says_why_and_stacks(monkeypatch):
    run = measure(net64(optimizer=optim.RMSprop, **LONG))
    assert (run.engine, run.passed_over) == ("stacked", {"fused": "the optimizer is RMSprop, not SGD, Adam or AdamW"})
    monkeypatch.setitem(sys.modules, "numba", None)
    run = measure(net64(**LONG))
    assert run.engine == "stacked"
    assert "Numba cannot be loaded" in run.passed_over["fused"]


@pytest.mark.parametrize(("size", "used"), [(2, 2), (17, 17), (64, 60), (1025, 1025)])
def test_the_batch_order_is_numpys_from_any_step_on(size, used):
    assert order._quickest_permutations() is Permutations
    stream = seeds.stream(7, "order")
    expected = np.concatenate([stream.permutation(size)[:used] for _ in range(12)])
    for first in (0, 1, 3 * used, 4 * used + 1):
        own = order.Draws.of_order(7, size, used, shuffled=True)
        for start, stop in itertools.pairwise([first, first + 1, 5 * used, 7 * used + 1, 12 * used]):
            assert own.between(start, stop).tolist() == expected[start:stop].tolist()
