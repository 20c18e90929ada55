"""Scripts are run from text, as if edited between two runs."""

import json
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from bvd_torch.identity.fingerprint import Fingerprint, explain
from bvd_torch.identity.functions import code_digest
from bvd_torch.sweeps.fingerprinting import identify
from bvd_torch.sweeps.grid import Experiment
from tests.support import PLAN, blobs, net64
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
    assert old in SCRIPT and take(SCRIPT.replace(old, new), "/moved/other.py") == original()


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
    assert old in SCRIPT and named in changes(original(), take(SCRIPT.replace(old, new)))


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


@pytest.mark.parametrize("edit", ["# A comment.\n    class", "class"])
def test_a_comment_or_docstring_of_a_class_in_a_function_is_no_change(edit):
    """From Python 3.13, the body of a class holds its line number."""

    def digest(text):
        return code_digest(compile(text, "train.py", "exec").co_consts[0])

    plain = "def model():\n    class Model:\n        gain = 2\n    return Model"
    assert digest(plain.replace("class", edit).replace("gain", '"Doc."\n        gain')) == digest(plain)
    assert digest(plain.replace("2", "3")) != digest(plain)
