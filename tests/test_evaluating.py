"""Models that were trained elsewhere, and an ensemble that is used elsewhere."""

import gc
import json
import sys
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import bvd_torch as bvd
from tests.support import blobs, close, curves, measure, mixed_table, net64, values

X, Y = blobs().x.float(), blobs().y


def models(count=4):
    return [nn.Sequential(nn.Linear(6, 5), nn.Dropout(), nn.BatchNorm1d(5), nn.Linear(5, 3)) for _ in range(count)]


def by_hand(modules, x):
    with torch.no_grad():
        return torch.stack([module.eval()(x) for module in modules])


@pytest.mark.parametrize(
    "data",
    [
        TensorDataset(X, Y),
        DataLoader(TensorDataset(X, Y), 7, shuffle=True, drop_last=True),
        DataLoader(TensorDataset(X, Y), batch_sampler=[range(30, 60), range(29, -1, -1)]),
        [{"input": x, "labels": y} for x, y in zip(X, Y, strict=True)],
        bvd.Data(X[:5], Y[:5], X, Y),
    ],
)
def test_every_model_gets_the_points_in_the_datasets_order(data):
    own = models()
    state = torch.get_rng_state()
    run = bvd.evaluate(own, data, progress=False)
    assert all(module.training for module in own)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(run.target, Y)
    torch.testing.assert_close(run.outputs, by_hand(own, X))


def test_random_transforms_and_samplers_are_drawn_once():
    draws = np.random.default_rng(0)

    def noisy(items):
        x, y = torch.utils.data.default_collate(items)
        return x + torch.from_numpy(draws.normal(size=x.shape)), y

    loader = DataLoader(TensorDataset(X, Y), 4, sampler=SubsetRandomSampler(range(10, 40)), collate_fn=noisy)
    run = bvd.evaluate(models(1) * 2, loader, progress=False)
    assert torch.equal(run.outputs[0], run.outputs[1])
    assert run.row_numbers.tolist() == list(range(10, 40))


def test_one_model_is_held_at_a_time_and_progress_is_shown(capsys):
    earlier = []

    def load():
        gc.collect(1)
        assert not any(model() for model in earlier)
        (model,) = models(1)
        earlier.append(weakref.ref(model))
        return model

    assert bvd.evaluate((load() for _ in range(3)), TensorDataset(X, Y)).members == 3
    assert "model 2" in capsys.readouterr().err


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_kept_modules_give_their_own_run_again(device):
    x, y = mixed_table()
    data = bvd.Data.split(x, y, pool=50, eval_sets={"few": (x[:9], y[:9])})
    run = measure(bvd.Net(lambda: nn.Linear(data.inputs, 3), epochs=1), data, keep_modules=True, device="cpu")
    again = bvd.evaluate(run.modules, data, device=device, progress=False)
    torch.testing.assert_close(again.on("few").outputs, run.on("few").outputs)
    assert again.by("a").bias.tolist() == close(run.by("a").bias.tolist(), 1e-6)
    assert run.modules[0].weight.device.type == "cpu"


def test_it_is_a_whole_run_that_does_not_claim_a_plan(tmp_path):
    outputs = by_hand(models(), X)
    bvd.Run.from_predictions(list(outputs), np.array(list("abc"))[Y]).save(tmp_path / "run.safetensors")
    run = bvd.Run.load(tmp_path / "run.safetensors")
    assert values(run.cross_entropy()) == values(bvd.cross_entropy(outputs, Y))
    assert run.by_class()["class"].tolist() == list("abc")
    assert len(run.worst_points()) == 20
    assert run.ensemble_curve().k.tolist() == [1, 2, 3, 4]
    assert bvd.compare(run.squared(), bvd.Run.from_predictions(outputs.softmax(2), Y).squared()).loss == close(0, 1e-6)
    assert run.scope is None
    assert "not known" in repr(run)
    assert "pool" not in run._repr_html_()
    with pytest.raises(ValueError, match="not known for models trained elsewhere"):
        run.influence()


def test_dense_outputs_and_values_are_read_as_the_functions_read_them():
    logits = torch.randn(3, 8, 4, 5, 6)
    labels = torch.randint(4, (8, 5, 6)).where(torch.rand(8, 5, 6) < 0.8, -100)
    run = bvd.Run.from_predictions(logits, labels)
    expected = bvd.cross_entropy(logits, labels, class_dim=2, ignore_index=-100)
    assert values(run.cross_entropy()) == close(values(expected), 1e-6)
    worst = run.worst_points("cross_entropy", by="loss", count=1, positions=True).iloc[0]
    assert worst.loss == close(float(expected.per_point.loss.nan_to_num().max()), 1e-6)
    assert worst.label == labels[worst.point, *worst.position]
    losses = logits.log_softmax(2)[:, worst.point, worst.label, *worst.position]
    assert worst.loss_stderr == close(float(losses.std()) / 3**0.5, 1e-5)
    h, y = torch.randn(3, 8), torch.randn(8, 1)
    assert values(bvd.Run.from_predictions(h, y).squared()) == close(values(bvd.squared(h, y[:, 0])), 1e-6)


LOGITS = torch.randn(3, 60, 3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("outputs", "target", "output", "message"),
    [
        (LOGITS.softmax(2), Y, "logits", "are probabilities"),
        (torch.cat([LOGITS, LOGITS[:1].softmax(2)]), Y, None, "member 3 are probabilities"),
        (LOGITS, Y, "probabilities", "must be probabilities"),
        (LOGITS.sigmoid(), Y, None, "may not be logits"),
        (LOGITS[..., 0], Y % 2, None, "one output for each label"),
        (LOGITS[..., 0], (Y % 2).float(), None, "labels are 0 and 1"),
        (LOGITS[..., 0].sigmoid(), Y % 2, "binary_logits", "no logits"),
        (LOGITS, LOGITS[0].softmax(1), None, "argmax"),
        (LOGITS, Y + 1, None, "unknown class 3"),
        (LOGITS, Y[:50], None, "60 points"),
        (LOGITS, X[:, 0], None, "no class numbers"),
        (LOGITS.log(), Y, None, "member"),
        (LOGITS.argmax(2), Y, None, "votes"),
    ],
)
def test_outputs_are_never_taken_for_what_they_are_not(outputs, target, output, message):
    with pytest.raises(ValueError, match=message):
        bvd.Run.from_predictions(outputs, target, output=output)


def test_a_probability_of_0_is_kept():
    run = bvd.Run.from_predictions(torch.eye(3)[LOGITS.argmax(2)], Y)
    assert run.cross_entropy().loss == torch.inf
    assert values(run.squared()) == close(values(bvd.squared(run.outputs, Y)), 1e-6)
    assert values(run.zero_one()) == values(bvd.zero_one(run.outputs, Y))
    assert "infinite" in run._repr_html_()
    assert run.ensemble_curve(combine="probabilities").loss[1] == close(float(run.zero_one().loss), 1e-6)
    with pytest.raises(ValueError, match="probability of 0"):
        run.calibrated()


@pytest.mark.parametrize(
    ("given", "data", "message"),
    [
        (lambda: models(1)[0], TensorDataset(X, Y), "list or a generator"),
        (lambda: [models(1)[0].state_dict()], TensorDataset(X, Y), "load_state_dict"),
        (list, TensorDataset(X, Y), "empty"),
        (lambda: [*models(1), nn.Linear(6, 4)], TensorDataset(X, Y), "model 1 returns"),
        (models, TensorDataset(X), "pairs"),
        (models, bvd.Data.out_of_bag(X, Y), "training rows"),
    ],
)
def test_bad_models_and_data_are_named(given, data, message):
    with pytest.raises(ValueError, match=message):
        bvd.evaluate(given(), data, progress=False)


@pytest.mark.slow
def test_an_exported_ensemble_normalises_its_images_and_needs_no_package(tmp_path, monkeypatch):
    x = torch.randint(256, (80, 3, 4, 4), dtype=torch.uint8)
    data = bvd.Data(x[:60], Y, x[60:], Y[:20], normalize="pool")

    def model():
        return nn.Sequential(nn.Conv2d(3, 3, 4), nn.BatchNorm2d(3), nn.Flatten())

    run = measure(bvd.Net(model, epochs=1, engine="loop"), data, keep_modules=True)
    expected = run.outputs.softmax(2)
    torch.testing.assert_close(run.ensemble([1, 3])(x[60:]), expected[[1, 3]].mean(0))
    with pytest.raises(ValueError, match="uint8"):
        run.ensemble()(x / 255)
    program = torch.export.export(run.ensemble(), (x[:5],), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.export.save(program, tmp_path / "ensemble.pt2")
    for name in [name for name in sys.modules if name.startswith("bvd_torch")]:
        monkeypatch.setitem(sys.modules, name, None)
    torch.testing.assert_close(torch.export.load(tmp_path / "ensemble.pt2").module()(x[60:]), expected.mean(0))


def test_a_tables_encoding_travels_as_json():
    x, y = mixed_table()
    x = x.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(80) % 9, "D"))
    data = bvd.Data(x[:50], y[:50], x[50:], y[50:])
    run = measure(bvd.Net(lambda: nn.Linear(data.inputs, 3), epochs=1), data, keep_modules=True)
    ensemble = run.ensemble()
    torch.testing.assert_close(ensemble(x[50:]), run.outputs.softmax(2).mean(0))
    parts = []
    for column in json.loads(json.dumps(ensemble.encoding)):
        own = x[column["name"]][50:]
        if "since" in column:
            own = (own - pd.Timestamp(column["since"])).dt.total_seconds()
        if "levels" in column:
            parts += [own == level for level in column["levels"]]
        else:
            parts.append(((own - column["mean"]) / column["std"]).fillna(0))
        parts += [own.isna()] * column["marks_missing"]
    torch.testing.assert_close(torch.tensor(np.stack(parts, 1, dtype=np.float32)), data.x_eval)


def test_an_ensemble_averages_values_and_dense_probabilities():
    run = measure(net64(lambda: nn.Sequential(nn.Linear(6, 1), nn.Flatten(0))), curves(), keep_modules=True)
    torch.testing.assert_close(run.ensemble(2)(curves().x_eval), run.outputs[:2].mean(0))
    x, y = torch.randn(40, 2, 5, 3), torch.randint(3, (40, 5, 3))
    for width, output in ((3, "logits"), (1, "binary_logits")):
        data = bvd.Data(x[:30], y[:30] % max(width, 2), x[30:], y[30:] % max(width, 2))
        net = bvd.Net(lambda width=width: nn.Conv2d(2, width, 1), epochs=1, class_dim=1, output=output, engine="loop")
        run = measure(net, data, keep_modules=True)
        means = run.outputs.softmax(-1) if width > 1 else run.outputs.sigmoid()
        torch.testing.assert_close(run.ensemble()(x[30:]), means.mean(0))
    with pytest.raises(ValueError, match="some of the run's 4"):
        run.ensemble([4])
    with pytest.raises(ValueError, match="keep_modules=True"):
        measure(bvd.KNN(1)).ensemble()
