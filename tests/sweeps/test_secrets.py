"""No value that the user did not name as a setting can be read in a sweep's folder, at any time."""

import os
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from bvd_torch.learners.readable import readable
from sklearn.base import BaseEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC
from torch import nn
from torch.nn import functional as F

import bvd_torch as bvd
from bvd_torch.sweeps.store import locks, states
from tests.support import PLAN, blobs

TOKEN = "not-a-real-token"
PIN = 987654321


@dataclass
class Loss:
    token: str

    def __call__(self, outputs, labels):
        return F.cross_entropy(outputs, labels)


class Model(nn.Linear):
    key = TOKEN

    def __init__(self, pin, token):
        super().__init__(6, 3)
        self.account = {token: pin}
        self.token = token


def optimizer(parameters, note=TOKEN):
    groups = [{"params": parameters, "name": note}]
    return torch.optim.SGD(groups, float(os.environ.get("RATE")) if len(dict(os.environ)) else PIN)


def failing_fit(dataset, seed, device):
    raise ConnectionError(f"cannot log in with {TOKEN}")


def assert_no_secret(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert [path for path in files if TOKEN.encode() in path.read_bytes() or b"%d" % PIN in path.read_bytes()] == []
    return {path.parent.name for path in files if path.stat().st_size}


def test_shards_locks_saved_states_and_acceptances_hold_none(tmp_path, monkeypatch):
    monkeypatch.setenv("RATE", "0.1")
    monkeypatch.setenv("API_TOKEN", TOKEN)
    searched = set()
    for kind, method in ((states.SavedStates, "remove"), (locks.TaskLocks, "release")):
        real = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda *a, real=real: searched.update(assert_no_secret(tmp_path)) or real(*a))

    def sweep(token, **options):
        net = bvd.Net(partial(Model, PIN, token=TOKEN), steps=2, optimizer=optimizer, loss=Loss(token))
        bvd.sweep(lambda n: (net, blobs(), PLAN), {"n": [1]}, out=tmp_path, progress=False, save_every=0, **options)

    sweep(TOKEN)
    with pytest.raises(ValueError, match=r"loss\.token differs") as refusal:
        sweep(f"{TOKEN}-2")
    assert TOKEN not in str(refusal.value)
    with pytest.warns(UserWarning, match="same experiment"):
        sweep(f"{TOKEN}-2", same_experiment=True)
    assert searched | assert_no_secret(tmp_path) >= {"runs", "locks", "partial", "accepted"}


def test_the_text_of_an_error_in_fit_is_shown_but_not_stored(tmp_path):
    with pytest.warns(UserWarning, match=TOKEN):
        bvd.sweep(lambda n: (bvd.Custom(failing_fit), blobs(), PLAN), {"n": [1]}, out=tmp_path, progress=False)
    assert "failed" in assert_no_secret(tmp_path)
    assert bvd.load_sweep(tmp_path).failed == [({"n": 1}, "member 0: fit raised ConnectionError")]


class Remote(BaseEstimator):
    def __init__(self, api_key=None, depth=1):
        self.api_key = api_key
        self.depth = depth

    def fit(self, x, y):
        return self


@pytest.mark.parametrize(
    ("setting", "text"),
    [
        (partial(bvd.models.mlp, 6, [5], 3, activation=nn.Tanh), "mlp(6, [5], 3, activation=Tanh)"),
        (partial(Model, PIN, token=TOKEN), "Model(..., token=...)"),
        (Loss(TOKEN), "Loss"),
        (bvd.CropFlip(2), "CropFlip(padding=2, flip=True)"),
        (SVC(C=2, kernel="poly"), "SVC(C=2, kernel='poly')"),
        (Remote(TOKEN, 3), "Remote(api_key=..., depth=3)"),
        (
            make_pipeline(FunctionTransformer(kw_args={"key": TOKEN})),
            "Pipeline(steps=[[..., FunctionTransformer(kw_args=dict)]])",
        ),
    ],
)
def test_a_runs_settings_show_names_and_named_numbers(setting, text):
    assert readable(setting) == text
