"""``auto`` gives what a hand-written loop gives, whatever the user's code does."""

import random
import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

import bvd_torch as bvd
from tests.support import assert_same, blobs, measure, net64, small_mlp, tokens
from tests.training import by_hand, modules, research_code
from tests.training.research_code import SETTINGS

DATA, PLAN = blobs(), bvd.Subsample(3, 27)
CASES = [(setting, name) for setting, values in SETTINGS.items() for name in values]


def assert_as_by_hand(net):
    run = measure(net, DATA, PLAN)
    with warnings.catch_warnings(action="ignore"):
        expected = by_hand.outputs(net, DATA, run)
    torch.testing.assert_close(run.outputs, expected, rtol=0, atol=1e-8)
    return run


@pytest.mark.parametrize(("setting", "name"), CASES)
def test_one_thing_at_a_time(setting, name):
    assert_as_by_hand(net64(**{"scheduler": None, "scheduler_step": "epoch", setting: SETTINGS[setting][name]}))


@pytest.mark.parametrize("name", ["keeps a gradient", "its own zero_grad", "state in a hook", "a wrapped step"])
def test_an_optimizer_of_the_users_is_still_stacked(name):
    assert measure(net64(optimizer=research_code.OPTIMIZERS[name]), DATA, PLAN).engine == "stacked"


LAYERS = [
    *(nn.ReLU, nn.GELU, nn.PReLU, nn.Identity, lambda: nn.Linear(6, 6, bias=False), lambda: nn.LayerNorm(6)),
    lambda: nn.Sequential(nn.Tanh(), nn.BatchNorm1d(6)),
    lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
]
HOOKS = [
    *[lambda layer: None] * 4,
    lambda layer: layer.register_forward_hook(lambda _, inputs, output: output * 0.5),
    lambda layer: layer.register_forward_pre_hook(lambda _, inputs: inputs[0] + 0.1),
    lambda layer: layer.register_full_backward_pre_hook(lambda _, gradients: (gradients[0] * 2,)),
    lambda layer: layer.register_forward_hook(lambda _, inputs, output: research_code.hooked(output)),
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_combinations(seed):
    draws = random.Random(seed)
    layers, hook = draws.choices(LAYERS, k=draws.randint(1, 3)), draws.choice(HOOKS)

    def model():
        net = nn.Sequential(nn.Linear(6, 6), *(make() for make in layers), nn.Linear(6, 3))
        hook(net[-1])
        return net

    def pick(setting):
        """Mostly one of the first and plainest, so that a fast engine often takes the rest."""
        values = list(SETTINGS[setting].values())
        return draws.choice(values if draws.random() < 0.45 else values[: 1 + len(values) // 4])

    settings = {setting: pick(setting) for setting in SETTINGS if setting != "model"}
    settings["scheduler_step"] = draws.choice(["epoch", "step"])
    assert_as_by_hand(net64(model, **settings, clip_norm=draws.choice([None, 0.3]), drop_last=draws.random() < 0.3))


def test_a_patched_class_of_torch_is_not_taken_for_torchs_own(monkeypatch):
    step = optim.SGD.step

    def clipped(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.05)
        step(self)

    clipped.hooked = True
    monkeypatch.setattr(optim.SGD, "step", clipped)
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, h: h - h.mean(1, keepdim=True))
    assert_as_by_hand(net64())


def test_trials_and_abandoned_attempts_change_none_of_the_users_objects():
    def logged(engine):
        log, counts = [], {"calls": 0}

        def loss(outputs, labels):
            value = F.cross_entropy(outputs, labels)
            if len(labels) == 7:  # on the short batch, so that the trial passes and stacking starts
                log.append(len(log))
                counts["calls"] += 1
            return value

        run = measure(net64(loss=loss), DATA, PLAN, engine)
        return run.engine, log, counts

    assert logged("auto") == logged("loop") == ("loop", list(range(9)), {"calls": 9})


def test_a_loss_or_augmentation_that_is_an_object_starts_afresh_for_each_member():
    class Growing:
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return x * (1 + 0.1 * self.calls)

    net = net64(augment=Growing(), loss=research_code.WarmUpLoss().__call__, batch_size=60)
    run = measure(replace(net, model=lambda: torch.manual_seed(0) and net.model()), DATA, bvd.Fixed(2))
    assert torch.equal(*run.outputs)
    assert net.augment.calls == net.loss.__self__.calls == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "model"),
    [(torch, "baddbmm", small_mlp), (torch.func, "vmap", modules.STACKABLE["LayerNorm"])],
    ids=["in training", "in the trial"],
)
def test_an_error_in_an_engine_warns_and_is_raised_if_that_engine_is_named(owner, name, model, monkeypatch):
    def broken(*_, **__):
        return undefined  # noqa: F821

    monkeypatch.setattr(owner, name, broken)
    net = net64(model)
    with pytest.warns(RuntimeWarning, match="'stacked' failed unexpectedly.*NameError"):
        assert_same(measure(net), measure(net, engine="loop"), tolerance=0)
    with pytest.raises(NameError):
        measure(net, engine="stacked")


@pytest.mark.parametrize("engine", ["auto", "stacked", "loop"])
@pytest.mark.parametrize("rows", [10, 7], ids=["at once", "after the trial"])
def test_the_users_own_error_reaches_them_as_it_is(engine, rows):
    def loss(outputs, labels):
        return {}["missing"] if len(labels) == rows else outputs.sum()

    with pytest.raises(KeyError, match="missing"):
        measure(net64(loss=loss), engine=engine)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "compile",
    [torch.jit.script, lambda m: torch.jit.trace(m, DATA.x[:2]), lambda m: torch.compile(m, backend="eager")],
    ids=["script", "trace", "compile"],
)
def test_compiled_modules_train(compile):
    plain = net64()
    run = measure(replace(plain, model=lambda: compile(plain.model())))
    assert run.engine == "loop"
    assert "is compiled" in run.passed_over["stacked"]
    assert_same(run, measure(plain))


@pytest.mark.slow
def test_a_compiled_module_takes_a_dict_as_keywords():
    data, plain = tokens(), net64(modules.Named)
    x, x_eval = ({"ids": ids, "mask": ids > 1} for ids in (data.x, data.x_eval))
    data = bvd.Data(x, data.y, x_eval, data.y_eval)
    compiled = replace(plain, model=lambda: torch.compile(plain.model(), backend="eager"))
    with torch.compiler.set_stance("force_eager"):
        assert_same(measure(compiled, data), measure(plain, data))


@pytest.mark.slow
def test_batch_norm_and_a_last_batch_of_one_row():
    net = net64(modules.around(lambda: nn.Sequential(nn.Tanh(), nn.BatchNorm1d(6))), batch_size=13)
    with pytest.raises(ValueError, match=r"27 rows in batches of 13 leave a batch of one row.*drop_last=True"):
        measure(replace(net, optimizer=lambda _: pytest.fail("it began to train")))
    assert assert_as_by_hand(replace(net, drop_last=True)).engine == "stacked"
    assert_as_by_hand(replace(net, drop_last=True, batch_size=20))
    assert measure(replace(net, epochs=None, steps=2)).members == 4
