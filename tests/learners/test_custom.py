"""The user's own training function."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bvd_torch as bvd
from tests.support import assert_same, blobs, curves, measure, net64, sgd

DATA = blobs()
NOISY = bvd.Subsample(4, 27, label_noise=0.3)


def whole(dataset):
    return next(iter(DataLoader(dataset, len(dataset))))


def linear():
    return nn.Linear(6, 3, dtype=torch.float64)


def descend(dataset, seed, device, model=linear):
    module = model().to(device)
    optimizer = sgd(module.parameters())
    x, y = whole(dataset)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x), y).backward()
        optimizer.step()
    return module


def test_a_hand_written_loop_gives_what_a_net_gives():
    data = DATA.with_eval_sets({"fog": (DATA.x + 1, DATA.y)})
    with torch.no_grad():
        run = measure(bvd.Custom(descend, batch_size=7), data, NOISY, keep_modules=True)
    reference = measure(net64(linear, batch_size=27, scheduler=None), data, NOISY)
    assert_same(run, reference)
    assert_same(run.on("fog"), reference.on("fog"))
    assert (run.parameters, run.losses) == (21, reference.losses)
    torch.testing.assert_close(run.predict(DATA.x + 1), run.on("fog").outputs)


@pytest.mark.parametrize("lazy", [False, True])
def test_fit_gets_its_members_rows_normalised_and_its_noisy_labels(lazy):
    pixels, y = torch.randint(256, (40, 2, 3, 3), dtype=torch.uint8), torch.arange(40) % 3
    sets = TensorDataset(pixels.clone(), y), TensorDataset(pixels[:5], y[:5])
    data, given = bvd.Data.from_torch(*sets, normalize=(0.5, 0.25), lazy=lazy), []

    def fit(dataset, seed, device):
        dataset[0][0].zero_(), dataset[0][1].zero_()  # copies
        given.append(whole(dataset))
        assert all(map(torch.equal, dataset[:], given[-1]))
        assert torch.equal(list(dataset)[26][0], given[-1][0][26])
        return lambda x: x.flatten(1)[:, :3]

    run = measure(bvd.Custom(fit), data, NOISY)
    x, labels = map(torch.stack, zip(*given, strict=True))
    torch.testing.assert_close(x, (pixels[run.rows] / 255 - 0.5) / 0.25)
    torch.testing.assert_close(run.outputs[2], ((pixels[:5] / 255 - 0.5) / 0.25).flatten(1)[:, :3])
    assert torch.equal(labels, run.labels)
    assert not torch.equal(labels, y[run.rows])


def test_each_member_has_its_own_generators_and_the_callers_are_kept():
    def fit(dataset, seed, device):
        np.random.RandomState(seed)  # it takes no seed of 32 bits or more
        draws = [seed, random.random(), np.random.rand(), torch.rand(()).item()]
        return lambda x: np.tile(draws, (len(x), 1))

    before = random.getstate(), torch.get_rng_state()
    few, many = (measure(bvd.Custom(fit), curves(4), bvd.Fixed(n)).outputs[:, 0] for n in (2, 4))
    assert torch.equal(few, many[:2])
    assert len(many.unique()) == 16
    assert random.getstate() == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])


@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: lambda x: m(x), lambda m: m.forward, lambda m: partial(lambda m, x: m(x), m)]
)
def test_what_comes_back_predicts_in_evaluation_mode_and_is_counted(wrap):
    def fit(dataset, seed, device):
        return wrap(nn.Sequential(linear(), nn.Dropout(0.9)).requires_grad_(False))

    run = measure(bvd.Custom(fit))
    assert (run.outputs != 0).all()
    assert run.parameters == 21


def test_named_inputs_come_as_one_dict_with_a_label_key():
    class Model(nn.Module):
        def forward(self, input_ids, labels=None):
            return {"logits": input_ids[:, :3].float()}

    def fit(dataset, seed, device):
        assert {key: value.shape for key, value in whole(dataset).items()} == {"input_ids": (27, 5), "labels": (27,)}
        return Model()

    ids = torch.randint(9, (60, 5))
    run = measure(
        bvd.Custom(fit, label_key="labels"), bvd.Data({"input_ids": ids}, DATA.y, {"input_ids": ids[:4]}, [0] * 4)
    )
    assert torch.equal(run.outputs[1], ids[:4, :3].float())


def test_an_error_inside_fit_names_the_member():
    calls = iter([1, 1, 1, 1, 1, 0])
    learner = bvd.Custom(lambda *given: 1 / next(calls) and descend(*given))
    with pytest.raises(bvd.MemberError, match="member 2: fit raised ZeroDivisionError") as caught:
        measure(bvd.Aggregated(learner, 2, 1.0))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.slow
def test_a_sweep_keeps_its_other_results_after_an_error_inside_fit(tmp_path):
    def setup(scale):
        return bvd.Custom(lambda *given: 1 / scale and descend(*given)), DATA, NOISY

    with pytest.warns(UserWarning, match="scale=0 failed: member 0: fit raised ZeroDivisionError"):
        bvd.sweep(setup, {"scale": [0, 1]}, out=tmp_path, progress=False)
    stored = bvd.load_sweep(tmp_path)
    assert [point for point, _ in stored.failed] == [{"scale": 0}]
    assert_same(stored.run(scale=1), measure(*setup(1)))


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda *_: None, "must return the trained module.*returns nothing"),
        (lambda *_: (linear(), 0.3), "returns a tuple"),
        (lambda *_: nn.Linear(6, 4), r"3 classes.*\(27, 3\).*\(27, 4\)"),
        (lambda *_: lambda x: x.argmax(1), "floating-point"),
        (partial(descend, model=lambda shared=linear(): shared), "went on training those of an earlier member"),  # noqa: B008
        (lambda dataset: None, r"three arguments \(dataset, seed, device\)"),
        (linear(), "not a Linear"),
    ],
)
def test_a_bad_fit_is_refused(fit, message):
    with pytest.raises(ValueError, match=message):
        measure(bvd.Custom(fit))
