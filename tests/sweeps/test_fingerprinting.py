"""What changes a fingerprint and what does not. Scripts are run from text, as if edited between two runs."""

import collections
import functools
import itertools
import json
import os
import random
import time
import types
import typing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

import bvd_torch as bvd
from bvd_torch.identity.fingerprint import Fingerprint, explain
from bvd_torch.sweeps.fingerprinting import identify
from bvd_torch.sweeps.grid import Experiment
from tests.support import PLAN, blobs, measure, mixed_table, net64, small_mlp
from tests.sweeps import job

SCRIPT = '''
import argparse, functools, logging, torch, bvd_torch as bvd
from torch import nn

args = argparse.Namespace(lr=0.1, out="here")
config = {"momentum": 0.9, "widths": [2]}
history, log, SCALE, KINDS = [], logging.getLogger("mine"), torch.ones(3), {"a", "b", "c"}

def squash(h, by=1.0):
    """Doc."""
    return torch.clamp(h, min=-by) * SCALE

class Model(nn.Module):
    gain = 2

    def __init__(self):
        super().__init__()
        self.layer, self.drop = nn.Linear(2, 3), nn.Dropout(0.25)
        nn.init.constant_(self.layer.bias, 0.5)

    def forward(self, x):  # comment
        return squash(self.drop(self.layer(x))) * self.gain

def loss(outputs, labels):
    history.append(1)
    log.debug("step")
    return nn.functional.cross_entropy(outputs, labels) * len(KINDS)

data = bvd.Data(torch.eye(3, 2), [0, 1, 2], torch.eye(2), [0, 1])
net = bvd.Net(Model, epochs=1, loss=loss, engine="auto", augment=None,
              optimizer=lambda p: torch.optim.SGD(p, args.lr, config["momentum"], weight_decay=1e-4),
              scheduler=functools.partial(torch.optim.lr_scheduler.StepLR, step_size=7))
plan = bvd.Subsample(20, 2, label_noise=0.0)
'''


def take(text, file="/somewhere/train.py"):
    scope = {"__name__": "__main__", "__file__": file}
    exec(compile(text, file, "exec"), scope)
    return stored(scope["net"], scope["data"], scope["plan"])


def stored(learner, data=None, plan=PLAN):
    found = identify(Experiment({}, learner, data or blobs(), plan, 0)).fingerprint
    return json.loads(json.dumps({**found.to_json(), "names": found.names}))


@cache
def original():
    return take(SCRIPT)


def changes(before, after):
    found = Fingerprint.from_json(before).differences(replace(Fingerprint.from_json(after), names=after["names"]))
    return "; ".join(explain([difference], before["python"]) for difference in found)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# comment", "# another\n\n        # comment"),
        ('"""Doc."""', '"""More.\n\n    Words."""'),
        ('"""Doc."""', ""),
        ("min=-by)", "\n min=-by,\n)"),
        ('"here"', '"there"'),
        ('"widths": [2]', '"widths": [2, 4]'),
        ("KINDS = [],", "KINDS = [5, 6],"),
        ("Subsample(20", "Subsample(50"),
        ('engine="auto"', 'engine="loop"'),
    ],
)
def test_what_cannot_act_is_no_change(old, new):
    assert old in SCRIPT
    assert take(SCRIPT.replace(old, new), "/moved/other.py") == original()


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("lr=0.1", "lr=0.2", "args.lr differs"),
        ("lr=0.1", "lr=0.2", "optimizer.lr was 0.1 and is now 0.2"),
        ("0.9", "0.8", "config['momentum'] differs"),
        ("0.9", "0.8", "optimizer.momentum was 0.9 and is now 0.8"),
        ("1e-4", "1e-3", "optimizer.(code) differs"),
        ("weight_decay=", "dampening=", "optimizer.(code) differs"),
        ("optim.SGD", "optim.RMSprop", "optimizer"),
        ("step_size=7", "step_size=8", "scheduler.step_size was 7"),
        ("by=1.0", "by=2.0", "defaults"),
        ("min=-by", "max=-by", "squash"),
        ("torch.ones(3)", "torch.zeros(3)", "SCALE differs"),
        ("gain = 2", "gain = 3", "gain differs"),
        ("0.25", "0.35", "drop.p was 0.25"),
        ("bias, 0.5", "bias, 0.6", "layer.bias differs"),
        ('"b", "c"', '"b"', "KINDS"),
        ("augment=None", "augment=bvd.CropFlip()", "augment"),
        ("[0, 1])", "[1, 1])", "data.y_eval differs"),
        ("label_noise=0.0", "label_noise=0.1", "plan.label_noise was 0.0"),
        ("bvd.Subsample", "bvd.Bootstrap", "plan.type"),
    ],
)
def test_what_can_act_is_named(old, new, named):
    assert old in SCRIPT
    assert named in changes(original(), take(SCRIPT.replace(old, new)))


@pytest.mark.slow
def test_it_is_the_same_in_another_process():
    """The fork server is a new interpreter, with its own addresses and its own hashes of strings."""
    with ProcessPoolExecutor(1, job.forkserver()) as other:
        assert other.submit(take, SCRIPT).result() == take(SCRIPT)


def test_the_state_of_the_global_generators_is_no_part_of_it():
    net = net64(augment=lambda x: x + random.random() + np.random.rand())
    before = stored(net)
    net.augment(0)
    assert stored(net) == before


def test_an_attribute_that_raises_is_not_read():
    class Options:
        @property
        def scale(self):
            raise RuntimeError("not set")

    options = Options()
    net = net64(augment=lambda x: x if x.ndim else options.scale)
    before = stored(net)
    options.other = 1
    assert "learner.augment.options" in changes(before, stored(net))


DATA = blobs()


def net(model=small_mlp, **settings):
    return bvd.Net(model, **{"epochs": 100, "batch_size": 10} | settings)


def scaled_gradients(factor):
    def optimizer(parameters):
        for parameter in parameters:
            parameter.register_hook(lambda gradient: gradient * factor())
        return SGD(parameters, 0.1)

    return optimizer


def with_gain(gain):
    model = small_mlp()
    model[1].weight.data *= gain
    return model


# Each is given a function that reads a number from a file.
UNSEEN = {
    "optimizer.lr was 0.5 and is now 0.51": lambda read: net(optimizer=lambda p: SGD(p, read())),
    "optimizer.betas was 0.5, 0.999": lambda read: net(optimizer=lambda p: torch.optim.Adam(p, betas=(read(), 0.999))),
    "optimizer.group 1.weight_decay": lambda read: net(
        param_groups=lambda m: [{"params": m[1].parameters()}, {"params": m[3].parameters(), "weight_decay": read()}]
    ),
    "the schedule of lr": lambda read: net(  # one step later, near the end
        scheduler=lambda o: lr_scheduler.MultiStepLR(o, [240 + round(100 * read())]), scheduler_step="step"
    ),
    "the schedule of lr differs": lambda read: net(
        scheduler=lambda o: lr_scheduler.ReduceLROnPlateau(o, "min", read())
    ),
    "initial 1.weight": lambda read: net(lambda: with_gain(read())),
    "the first loss": lambda read: net(loss=lambda out, y: F.cross_entropy(out, y, label_smoothing=read())),
    "the first loss of": lambda read: net(augment=lambda x: x + read() * torch.randn_like(x)),
    "after 3 steps": lambda read: net(optimizer=scaled_gradients(lambda: 10 * read() - 4)),
    "optimizer.lr": lambda read: bvd.Aggregated(net(optimizer=lambda p: SGD(p, read())), 2, 0.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("named", UNSEEN)
def test_a_number_from_a_file_is_noticed(named, tmp_path):
    learner = UNSEEN[named](lambda: float((tmp_path / "number").read_text()))
    (tmp_path / "number").write_text("0.5")
    before = stored(learner)
    assert changes(before, stored(learner)) == ""
    (tmp_path / "number").write_text("0.51")
    assert named in changes(before, stored(learner))


@pytest.mark.slow
def test_rounding_is_no_change_even_where_adam_magnifies_it(tmp_path):
    def model():  # the gradient of a bias before BatchNorm is rounding error alone
        layers = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3))
        directions = np.random.default_rng(int((tmp_path / "machine").read_text()))
        for parameter in layers.parameters():
            away = torch.from_numpy(directions.choice([-np.inf, np.inf], parameter.shape)).float()
            parameter.data = parameter.data.nextafter(away)
        return layers

    found = []
    for machine in range(4):
        (tmp_path / "machine").write_text(str(machine))
        found.append(stored(net(model, optimizer=functools.partial(torch.optim.Adam, lr=0.01))))
    assert found[0] != found[1]
    assert [changes(found[0], other) for other in found[1:]] == [""] * 3


def test_the_probe_leaves_the_users_objects_alone_and_their_state_is_no_change():
    calls, by_step, generator = {"n": 0}, {}, torch.Generator().manual_seed(1)
    running = torch.zeros(())

    def loss(outputs, labels):
        calls["n"] += 1
        value = F.cross_entropy(outputs, labels)
        by_step[calls["n"]] = running.lerp_(value.detach(), 0.1).item()
        return value

    state = generator.get_state()
    stored(net(loss=loss, augment=lambda x: x + torch.randn(x.shape, generator=generator)))
    assert (calls, by_step, float(running)) == ({"n": 0}, {}, 0)
    assert torch.equal(generator.get_state(), state)
    before = stored(net(loss=loss))
    loss(torch.ones(1, 3), torch.tensor([0]))
    assert changes(before, stored(net(loss=loss))) == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        lambda: torch.compile(small_mlp(), backend=lambda *_: pytest.fail("the probe compiled")),
        lambda: torch.jit.script(small_mlp()),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_compiled_model_is_the_same_each_time(model):
    first = stored(net(model))
    assert first == stored(net(model))
    assert "the first loss of a probe member" in first["names"].values()


@pytest.mark.slow
def test_data_that_a_function_captures_is_the_same_after_it_is_used():
    data = bvd.Data.split(*mixed_table(), pool=60)
    learner = net(lambda: (lambda whole: nn.Linear(whole.inputs, 3))(data), epochs=1)
    before = stored(learner, data)
    measure(learner, data)
    assert stored(learner, data) == before


def by_code(function):
    return stored(bvd.Custom(lambda dataset, seed, device: function()))


class Options(typing.NamedTuple):
    rate: float

    def doubled(self):
        return 2 * self.rate


def test_what_code_reads_is_noticed_without_a_probe(tmp_path, monkeypatch):
    (tmp_path / "my_rates.py").write_text("RATE = 0.1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MY_RATE", "0.1")
    table, config, options = pd.DataFrame({"lr": [0.1]}), types.ModuleType("config"), [Options(0.1)]
    config.RATE, scope = 0.1, {}
    exec("def f(lr, wd): return lr - wd", scope)

    def imports():
        from my_rates import RATE

        return RATE

    def variable(name):
        return os.getenv(name)

    cases = [
        (imports, lambda: setattr(__import__("my_rates"), "RATE", 0.2)),
        (lambda: table.loc[0, "lr"], lambda: table.update({"lr": [0.2]})),
        (lambda: table.iloc[0], lambda: setattr(table, "columns", ["wd"])),
        (lambda: vars(config), lambda: setattr(config, "RATE", 0.2)),
        (lambda: options[0].doubled(), lambda: monkeypatch.setattr(Options, "doubled", lambda self: 0)),
        (lambda: scope["f"](1, 2), lambda: exec("def f(wd, lr): return lr - wd", scope)),
        (lambda: os.environ["MY_RATE"], lambda: monkeypatch.setenv("MY_RATE", "0.2")),
        (lambda: variable("MY_RATE"), lambda: monkeypatch.delenv("MY_RATE")),
    ]
    for function, change in cases:
        before = by_code(function)
        assert by_code(function) == before
        change()
        assert "learner.fit" in changes(before, by_code(function))


def test_logging_and_other_variables_are_no_change_without_a_probe(tmp_path, monkeypatch):
    count, started, seen = 0, time.time(), types.SimpleNamespace(last=None)
    calls, history = {"n": 0}, collections.defaultdict(list)
    config = {"lr": 0.1, "out": "here"}

    def fit():
        nonlocal count
        count += 1
        calls["n"] += 1
        seen.last = time.time() - started
        history["loss"].append((os.environ.get("SLURM_JOB_ID"), config.get("lr")))

    before = by_code(fit)
    fit()
    started, config["out"] = time.time(), "there"
    monkeypatch.setenv("SLURM_JOB_ID", "2")
    monkeypatch.setenv("UNRELATED", "2")
    assert by_code(fit) == before


@pytest.mark.slow
def test_every_fingerprint_is_taken_before_training_changes_captured_state(tmp_path):
    def script():
        calls = {"fit": 0}
        state = {"step": 0}

        def warming_up(outputs, labels):
            state["step"] += 1
            return F.cross_entropy(outputs, labels) * min(1, state["step"] / 20)

        def fit(dataset, seed, device):
            calls["fit"] += 1
            return small_mlp()

        learners = {"net": net(loss=warming_up, epochs=1), "custom": bvd.Custom(fit)}
        grid = {"kind": list(learners), "n": [1, 2]}
        bvd.sweep(lambda kind, n: (learners[kind], DATA, PLAN), grid, out=tmp_path, progress=False)
        return state["step"], calls["fit"]

    with pytest.warns(UserWarning, match=r"changes \"loss.state\['step'\]\", which acts on the next member"):
        assert min(script()) > 0
    assert script() == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("varies", ["data", "rate"])
def test_a_setup_that_changes_during_the_sweep_is_stored_as_what_was_trained(varies, tmp_path):
    def sweep(values):
        def setup(n):
            value = next(values)
            rate, shift = (value, 0) if varies == "rate" else (0.1, value)
            data = bvd.Data(DATA.x + shift, DATA.y, DATA.x_eval, DATA.y_eval)
            return net(epochs=1, optimizer=lambda p: SGD(p, rate)), data, PLAN

        return bvd.sweep(setup, {"n": [1, 2]}, out=tmp_path, progress=False)

    sweep(iter([0.1, 0.1, 0.2, 0.2]))
    with pytest.raises(ValueError, match="other settings"):
        sweep(itertools.repeat(0.1))
    assert not sweep(itertools.repeat(0.2)).failed


def test_a_loss_that_needs_whole_batches_is_probed_with_one():
    def loss(outputs, labels):
        return F.cross_entropy(outputs.view(40, 3), labels)

    found = stored(net(loss=loss, epochs=1, batch_size=40), plan=bvd.Subsample(2, 40))
    assert "the first loss of a probe member" in found["names"].values()


def test_a_probe_that_cannot_train_is_reported(tmp_path):
    def fit(dataset, seed, device):
        assert seed  # which only the probe lacks
        return small_mlp()

    with pytest.warns(UserWarning, match="compared by their settings and code alone"):
        setup = bvd.Custom(fit), DATA, PLAN
        assert not bvd.sweep(lambda n: setup, {"n": [1]}, out=tmp_path, progress=False).failed


@pytest.mark.slow
def test_a_saved_state_is_not_resumed_under_another_rate(tmp_path):
    def sweep(out, **options):
        learner = net(epochs=2, engine="loop", optimizer=lambda p: SGD(p, float(Path(tmp_path / "rate").read_text())))
        return bvd.sweep(lambda n: (learner, DATA, PLAN), {"n": [1]}, out=out, progress=False, **options).run(n=1)

    def crash(*_):
        if any(tmp_path.glob("out/partial/*")):
            raise ZeroDivisionError

    (tmp_path / "rate").write_text("0.1")
    with register_optimizer_step_post_hook(crash), pytest.raises(ZeroDivisionError):
        sweep(tmp_path / "out", save_every=0)
    (tmp_path / "rate").write_text("0.2")
    with pytest.warns(UserWarning, match=r"starts again.*optimizer\.lr was 0\.1 and is now 0\.2"):
        assert torch.equal(sweep(tmp_path / "out").outputs, sweep(None).outputs)
