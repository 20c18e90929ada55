"""No value that the user did not name as a setting can be read in a sweep's folder, at any time."""

import os
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.svm import SVC
from torch import nn
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook

import bvd_torch as bvd
from bvd_torch.cli import main
from bvd_torch.data.origin import unpack_columns
from bvd_torch.results import storage
from bvd_torch.training import readable
from tests.support import PLAN, blobs, measure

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
    for path in folder.rglob("*.safetensors"):  # columns are compressed
        for packed in storage.load(path, lambda name: name.endswith("columns"))[0].values():
            assert TOKEN not in unpack_columns(packed).to_csv()
    return {path.parent.name for path in files if path.stat().st_size}


@pytest.mark.slow
def test_shards_locks_saved_states_and_acceptances_hold_none(tmp_path, monkeypatch):
    monkeypatch.setenv("RATE", "0.1")
    monkeypatch.setenv("API_TOKEN", TOKEN)
    searched = set()

    def sweep(token, **options):
        net = bvd.Net(partial(Model, PIN, token=TOKEN), steps=2, optimizer=optimizer, loss=Loss(token), engine="loop")
        bvd.sweep(lambda n: (net, blobs(), PLAN), {"n": [1]}, out=tmp_path, progress=False, save_every=0, **options)

    with register_optimizer_step_post_hook(lambda *_: searched.update(assert_no_secret(tmp_path))):
        sweep(TOKEN)
    with pytest.raises(ValueError, match=r"loss\.token differs") as refusal:
        sweep(f"{TOKEN}-2")
    assert TOKEN not in str(refusal.value)
    with pytest.warns(UserWarning, match="same experiment"):
        sweep(f"{TOKEN}-2", same_experiment=True)
    assert searched | assert_no_secret(tmp_path) >= {"runs", "locks", "partial", "accepted"}


def people():
    row = np.arange(60)
    frame = pd.DataFrame({"age": row % 7 + 0.5, f"{TOKEN} header": [f"{TOKEN} level {n % 2}" for n in row]})
    frame["name"] = [f"{TOKEN} {n}" for n in row]
    frame["ward"] = [f"ward {n % 3}" for n in row]
    frame["family"] = [f"{TOKEN} family {n // 2}" for n in row]
    return frame.assign(ill=np.where(row % 7 > 3, "yes", "no"))


@pytest.mark.slow
@pytest.mark.parametrize("keep", [[], ["--keep", "ward"]])
def test_a_table_leaves_only_the_columns_that_are_kept(keep, tmp_path):
    (folder := tmp_path / TOKEN).mkdir()
    (folder / f"{TOKEN}.csv").write_text(people().to_csv(index=False))
    flags = "--target ill --drop name --clusters family --width 2 --members 6 --epochs 1 --device cpu --quiet"
    arguments = ["--data", str(folder / f"{TOKEN}.csv"), "--out", str(folder / "out"), "--predict-pool", *keep]
    assert main(["sweep", *arguments, *flags.split()]) == 0
    assert assert_no_secret(folder / "out") >= {"runs", "report"}
    run = bvd.load_sweep(folder / "out").run(width=2)
    if keep:
        assert run.columns.to_dict("list") == {"ward": people().ward[run.row_numbers.tolist()].tolist()}
    else:
        with pytest.raises(ValueError, match="keep="):
            run.by("ward")


@pytest.mark.slow
def test_no_text_that_enters_through_python_is_stored(tmp_path, monkeypatch):
    frame = people().set_index("name")
    x = frame.drop(columns=["ill", "family"])
    data = bvd.Data.split(x, frame.ill, pool=40, clusters=frame.family, eval_sets={"more": (x[:6], frame.ill[:6])})
    monkeypatch.setenv(f"{TOKEN}-variable", TOKEN)
    seen = {f"/home/{TOKEN}/fold.csv": 0}
    options = SimpleNamespace(**{TOKEN: 1.0})

    def loss(outputs, labels):
        seen["/home/not-a-real-token/fold.csv"] += 1
        return F.cross_entropy(outputs, labels) * len(vars(options)) * len(seen) * len(os.getenv(f"{TOKEN}-variable"))

    def model():
        return nn.Sequential(OrderedDict({TOKEN: nn.Linear(data.inputs, 2)}))

    columns = make_column_transformer((OneHotEncoder(), [f"{TOKEN} header"]))
    pipeline = Pipeline([(TOKEN, columns), ("fit", LogisticRegression())], memory=str(tmp_path / TOKEN))
    learners = {"net": bvd.Net(model, steps=50, loss=loss), "estimator": bvd.Estimator(pipeline, jobs=1, raw=True)}
    out = tmp_path / "out"
    bvd.sweep(lambda kind: (learners[kind], data, bvd.Disjoint(6)), {"kind": [*learners]}, out=out, progress=False)
    run = measure(learners["net"], data, bvd.Disjoint(6), predict_pool=True)
    assert TOKEN in run.columns.name[0]
    run.save(out / "run.safetensors")
    assert main(["report", str(out)]) == 0
    assert assert_no_secret(out) >= {"runs", "report", "out"}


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
