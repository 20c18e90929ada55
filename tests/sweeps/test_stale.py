"""A folder never hands back another experiment's results, and members stay independent however a sweep is cut."""

import argparse
import contextlib
import io
import itertools
import json
import os
import random
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR, MultiStepLR, SequentialLR
from torch.utils.data import Dataset, TensorDataset

import bvd_torch as bvd
from tests.support import PLAN, assert_same, blobs, measure, net64, small_mlp

DATA = blobs()
TWO = bvd.Subsample(2, 27)


def stored(out, learner, data=DATA, plan=TWO, **options):
    return bvd.sweep(lambda n: (learner, data, plan), {"n": [1]}, out=out, progress=False, **options).run(n=1)


def assert_noticed(out, experiment, before, after, named):
    """The same experiment resumes, and the changed one is refused."""
    first = stored(out, *experiment(before))
    assert torch.equal(stored(out, *experiment(before)).outputs, first.outputs)
    with pytest.raises(ValueError, match=f"other settings.*{named}"):
        stored(out, *experiment(after))


def estimator(step, **options):
    return bvd.Estimator(make_pipeline(step, LogisticRegression()), jobs=1, **options)


def train(rows, rate=0.1, steps=5, smoothing=0.0, model=None):
    model = (model or small_mlp()).double()
    optimizer = torch.optim.SGD(model.parameters(), rate)
    x, y = rows[:]
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y, label_smoothing=smoothing).backward()
        optimizer.step()
    return model


def test_an_object_that_cannot_be_looked_into_needs_the_users_word(tmp_path):
    connection = sqlite3.connect(":memory:")
    learner = bvd.Custom(lambda rows, seed, device: connection and train(rows))
    stored(tmp_path, learner)
    with pytest.raises(ValueError, match=r"learner\.fit\.connection cannot be compared.*same_experiment=True"):
        stored(tmp_path, learner)
    with pytest.warns(UserWarning, match="same experiment"):
        stored(tmp_path, learner, same_experiment=True)
    assert stored(tmp_path, learner).members == 2
    connection.close()


@pytest.mark.slow
def test_an_estimator_is_compared_by_what_it_does(tmp_path):
    def experiment(power):
        (tmp_path / "power").write_text(power)
        return [estimator(FunctionTransformer(lambda x: x ** int((tmp_path / "power").read_text())))]

    assert_noticed(tmp_path / "out", experiment, "1", "2", "the output of a probe member")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "values", "named"),
    [
        ("--rate", ("0.1", "0.5"), "optimizer.lr was 0.1 and is now 0.5"),
        ("--smoothing", ("0.1", "0.2"), "the gradient of step 1"),
        ("--steps", ("5", "50"), "variable options.steps"),
    ],
)
def test_what_a_fit_parses_is_noticed(flag, values, named, tmp_path, monkeypatch):
    def fit(rows, seed, device):
        parser = argparse.ArgumentParser()
        for name, default in (("--rate", 0.1), ("--smoothing", 0.0), ("--steps", 5)):
            parser.add_argument(name, type=type(default), default=default)
        options = parser.parse_args()
        return train(rows, options.rate, options.steps, options.smoothing)

    def experiment(value):
        monkeypatch.setattr(sys, "argv", ["train.py", flag, value])
        return [bvd.Custom(fit)]

    assert_noticed(tmp_path, experiment, *values, named)


def decay(options):
    return 0.5 if options["optimizer"].schedule == "cos" else 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    "values", [("cos", "step"), (None, "cos"), ("1000", "2000"), (["cos"], ["step"]), ({30: 0.1}, {60: 0.1})]
)
def test_an_option_that_a_fit_first_uses_after_the_probe_is_noticed(values, tmp_path):
    def fit(rows, seed, device):
        options = {"optimizer": argparse.Namespace(**json.loads((tmp_path / "options").read_text()))}
        model = train(rows)
        return train(rows, decay(options), model=model)

    def experiment(value):
        (tmp_path / "options").write_text(json.dumps({"schedule": value}))
        return [bvd.Custom(fit)]

    assert_noticed(tmp_path / "out", experiment, *values, "variable options.optimizer.schedule")


@pytest.mark.slow
def test_the_milestones_of_a_fits_scheduler_are_noticed(tmp_path):
    def fit(rows, seed, device):
        optimizer = torch.optim.SGD(small_mlp().parameters(), 0.1)
        schedule = SequentialLR(optimizer, [MultiStepLR(optimizer, json.loads((tmp_path / "at").read_text()))], [])
        return schedule and train(rows)

    def experiment(milestones):
        (tmp_path / "at").write_text(milestones)
        return [bvd.Custom(fit)]

    assert_noticed(tmp_path / "out", experiment, "[5]", "[9]", "milestones")


@pytest.mark.slow
def test_text_that_names_the_time_place_or_job_is_no_setting(tmp_path, monkeypatch):
    def fit(rows, seed, device):
        a, b, c, d, e, f, g, h, i, j = json.loads((tmp_path / "names").read_text())  # noqa: RUF059
        return train(rows, steps=3)

    def run(number):
        moment = time.localtime(1.7e9 + number * 1e6)
        monkeypatch.setattr(time, "time", lambda: time.mktime(moment))
        monkeypatch.setenv("SLURM_JOB_ID", f"77{number}")
        names = [time.strftime(form, moment) for form in ("run-%Y%m%d-%H%M%S", "%Y-%m-%d", "%b%d_%H-%M", "%H:%M:%S")]
        names += [f"run{time.time():.0f}", f"job_77{number}", f"runs/{number}", f"{number}.log", f"cuda:{number}"]
        (tmp_path / "names").write_text(json.dumps([*names, f"took {number}.0 s"]))
        return stored(tmp_path / "out", bvd.Custom(fit), plan=bvd.Fixed(2)).outputs

    assert torch.equal(run(0), run(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "read"),
    [
        ("text", lambda stream: stream.getvalue()),
        ("written", lambda stream: stream.getvalue()),
        ("bytes", lambda stream: (stream.seek(0), stream.read())[1]),
        ("file", lambda stream: (stream.seek(0), stream.read())[1]),
    ],
)
def test_a_stream_that_a_fit_reads_counts_by_its_content(kind, read, tmp_path):
    def experiment(rate):
        (tmp_path / "rate").write_text(rate)
        stream = io.BytesIO(rate.encode()) if kind == "bytes" else io.StringIO(rate)
        if kind == "written":
            stream.write(rate)
        elif kind == "file":
            stream = files.enter_context((tmp_path / "rate").open())
        return [bvd.Custom(lambda rows, seed, device: train(rows, model=train(rows), rate=float(read(stream))))]

    with contextlib.ExitStack() as files:
        assert_noticed(tmp_path / "out", experiment, "0.1", "0.5", r"fit\.stream")


@pytest.mark.slow
@pytest.mark.parametrize("beside_a_read", [False, True])
def test_a_log_that_is_only_written_to_is_no_obstacle(beside_a_read, tmp_path):
    log = io.StringIO()
    rate = io.StringIO("0.1")

    def printing(rows, seed, device):
        model = train(rows)
        print(time.time(), file=log)
        return model

    def reading(rows, seed, device):
        print(time.time(), file=early)
        model = train(rows, float(rate.getvalue()))
        log.write("done")
        return model

    early = io.StringIO()
    learner = bvd.Custom(reading if beside_a_read else printing)
    assert torch.equal(stored(tmp_path, learner).outputs, stored(tmp_path, learner).outputs)


@pytest.mark.slow
def test_a_fit_without_an_optimizer_is_compared_by_its_outputs(tmp_path):
    def fit(rows, seed, device):
        return lambda x: x[:, :3] * json.loads((tmp_path / "scale").read_text())

    def experiment(scale):
        (tmp_path / "scale").write_text(scale)
        return [bvd.Custom(fit)]

    assert_noticed(tmp_path / "out", experiment, "1", "2", "the output of a probe member")


def test_the_probe_stops_a_fit_at_its_third_step(tmp_path):
    def fit(rows, seed, device):
        model = small_mlp()
        model.register_forward_hook(lambda *_: print(end=".", file=log))
        return train(rows, steps=20, model=model)

    with (tmp_path / "steps").open("w") as log:
        stored(tmp_path / "out", bvd.Custom(fit))
        before = log.tell()
        stored(tmp_path / "out", bvd.Custom(fit))
        assert log.tell() - before == 2 * 3


@pytest.mark.slow
def test_a_fit_that_draws_without_a_seed_still_resumes(tmp_path):
    learner = bvd.Custom(lambda rows, seed, device: torch.seed() and train(rows))
    assert torch.equal(stored(tmp_path, learner).outputs, stored(tmp_path, learner).outputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "note"),
    [
        (lambda after: {"after": after}, lambda held, step: held.update(last=step)),
        (lambda after: {"after": after}, lambda held, step: held.update({step: 0})),
        (lambda after: {"after": after} | dict.fromkeys(range(50)), lambda held, step: held.update({0: step})),
        (lambda after: [after], lambda held, step: held.append(step)),
    ],
)
def test_settings_that_training_writes_to_still_count(make, note, tmp_path):
    class Late(nn.Linear):
        def __init__(self, settings):
            super().__init__(6, 3)
            self.settings = settings
            self.steps = 0

        def forward(self, x):
            self.steps += self.training
            note(self.settings, self.steps)
            after = self.settings["after" if isinstance(self.settings, dict) else 0]
            return super().forward(x) * (1 + (self.steps > after))

    settings = {after: make(after) for after in (5, 1000)}

    def experiment(after):
        own = settings[after]
        return [bvd.Net(lambda: Late(own), steps=8)]

    assert_noticed(tmp_path, experiment, 5, 1000, "differs")


def table(names="abc", levels="pq", **options):
    frame = pd.DataFrame(DATA.x[:, :3].numpy(), columns=list(names)).assign(kind=list(levels) * 30)
    return bvd.Data.split(frame, DATA.y, pool=40, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "named"), [({"names": "cba"}, "columns.names"), ({"levels": "xy"}, "columns"), ({"keep": "a"}, "keep")]
)
def test_all_that_can_be_seen_of_a_table_counts(change, named, tmp_path):
    learner = estimator(make_column_transformer(("passthrough", ["a"])), raw=True)
    assert_noticed(tmp_path, lambda options: (learner, table(**options)), {}, change, named)


class Files(Dataset):
    def __init__(self, root):
        self.root = root
        self.names = [f"{row}.txt" for row in range(130)]

    def __len__(self):
        return len(self.names)

    def __getitem__(self, row):
        return torch.tensor([float((self.root / self.names[row]).read_text())]), row % 2


@pytest.mark.slow
@pytest.mark.parametrize("source", ["files", "tensors"])
def test_a_lazy_row_that_is_not_sampled_counts(source, tmp_path):
    labels = torch.arange(130) % 2
    for row in range(130):
        (tmp_path / f"{row}.txt").write_text("1.0")

    def experiment(value):
        x = torch.ones(130, 1).index_fill(0, torch.tensor(1), value)
        (tmp_path / "1.txt").write_text(str(value))
        os.utime(tmp_path / "1.txt", (value, value))
        pool = Files(tmp_path) if source == "files" else TensorDataset(x, labels)
        data = bvd.Data.from_torch(pool, TensorDataset(-x[2:6], labels[:4]), lazy=True, num_workers=0, y=labels)
        return bvd.Net(lambda: nn.Linear(1, 2), steps=1), data, bvd.Subsample(2, 20)

    assert_noticed(tmp_path / "out", experiment, 1.0, 2.0, "data.x differs")


GENERATORS = {
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda own: torch.randn(1, generator=own).item()),
    "numpy": (np.random.default_rng, lambda own: own.normal()),
    "legacy numpy": (np.random.RandomState, lambda own: own.normal()),
    "python": (random.Random, lambda own: own.gauss(0, 1)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "place"),
    [
        *((kind, "augment") for kind in GENERATORS),
        *zip(GENERATORS, ("model", "estimator", "fit", "model"), strict=True),
        ("torch", "fit"),
    ],
)
def test_a_scripts_own_generator_gives_each_member_its_own_draws(kind, place, tmp_path):
    make, draw = GENERATORS[kind]

    def script(seed):
        own = make(seed)

        def model(bias):
            layer = nn.Linear(6, 3)
            nn.init.zeros_(layer.weight)
            layer.bias.data = torch.tensor([bias, 0.0, 0.0])
            return layer

        return {
            "model": bvd.Net(lambda: model(draw(own)), steps=1),
            "augment": bvd.Net(lambda: model(0.0), steps=2, augment=lambda x: x + draw(own)),
            "fit": bvd.Custom(lambda rows, seed, device: model(draw(own))),
            "estimator": estimator(FunctionTransformer(lambda x: x + draw(own))),
        }[place]

    whole = measure(script(0), plan=bvd.Fixed(4)).outputs
    assert len(whole.unique(dim=0)) == 4
    stored(tmp_path, script(0), plan=bvd.Fixed(2))
    torch.testing.assert_close(stored(tmp_path, script(0), plan=bvd.Fixed(4)).outputs, whole)
    with pytest.raises(ValueError, match="other settings"):
        stored(tmp_path, script(1), plan=bvd.Fixed(4))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["torch", "numpy"])
def test_no_engine_freezes_or_shares_the_draws_of_a_scripts_generator(kind):
    make, draw = GENERATORS[kind]
    own = make(0)

    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x * (1 + draw(own) * self.training))

    for settings in (
        {"model": lambda: Noisy(6, 3)},
        {"loss": lambda outputs, labels: F.cross_entropy(outputs * (2 + draw(own)), labels)},
        {"scheduler": lambda optimizer: LambdaLR(optimizer, lambda _: abs(draw(own))), "scheduler_step": "step"},
    ):
        net = net64(epochs=12, **settings)
        assert_same(measure(net), measure(net, engine="loop"))
        with contextlib.suppress(ValueError):  # it may refuse
            assert_same(measure(net, engine="fused"), measure(net, engine="loop"))


def test_a_counter_of_seeds_is_never_restarted_between_members(tmp_path):
    def script():
        counter = itertools.count()
        return bvd.Custom(lambda rows, seed, device: torch.manual_seed(next(counter)) and nn.Linear(6, 3))

    with ThreadPoolExecutor(1) as executor, pytest.warns(UserWarning, match="'fit.counter'.* in one piece"):
        run = stored(tmp_path, script(), plan=bvd.Fixed(3), executor=executor)
    assert len(run.outputs.unique(dim=0)) == 3
    assert torch.equal(stored(tmp_path, script(), plan=bvd.Fixed(3)).outputs, run.outputs)
    with pytest.raises(ValueError, match="could repeat the stored ones"):
        stored(tmp_path, script(), plan=bvd.Fixed(4))


def test_state_that_changes_only_when_a_fit_ends_is_refused_before_it_is_stored(tmp_path):
    done = []

    def fit(rows, seed, device):
        torch.manual_seed(len(done))
        done.append(model := train(rows))
        return model

    with pytest.raises(ValueError, match=r"changes 'fit\.done.*could repeat each other"):
        stored(tmp_path, bvd.Custom(fit))
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.slow
def test_a_count_that_is_only_printed_is_no_obstacle(tmp_path):
    done = []

    def fit(rows, seed, device):
        number = len(done)
        done.append(model := train(rows))
        print(number)
        return model

    assert stored(tmp_path, bvd.Custom(fit), plan=PLAN).members == len(done) == 4
