"""Datasets that are read on demand."""

import pickle
import random

import pytest
import torch
from torch.utils.data import Dataset, IterableDataset

import bvd_torch as bvd
from bvd_torch.training.lazy_dataset import dataset_of
from tests.support import blobs

DATA = blobs()
CPU = torch.device("cpu")


class Rows(Dataset):
    def __init__(self, x, y, transform=lambda x: x):
        self.x, self.y, self.transform, self.reads = x, y, transform, 0

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        self.reads += 1
        return self.transform(self.x[row]), self.y[row]


class Huge(Dataset):
    """400 GB of pixels."""

    reads = 0

    def __len__(self):
        return 10**6

    def __getitem__(self, row):
        self.reads += 1
        return torch.full((100, 1000), row / 1e6), row % 2


class Stream(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.zeros(1000), 0


def jitter(x):
    return x + torch.randn_like(x) + random.random()


def lazy(transform=lambda x: x, num_workers=0, **options):
    pool, points = Rows(DATA.x, DATA.y, transform), Rows(DATA.x_eval, DATA.y_eval)
    return bvd.Data.from_torch(pool, points, lazy=True, num_workers=num_workers, **options)


def test_a_set_that_cannot_fit_is_refused_after_one_row(monkeypatch):
    monkeypatch.setattr("bvd_torch._utils.limits.memory", lambda: 64e9)
    small, huge = Rows(DATA.x, DATA.y), Huge()
    with pytest.raises(ValueError, match=r"eval_dataset would need 800\.0 GB.*lazy=True"):
        bvd.Data.from_torch(small, huge)
    assert small.reads == huge.reads == 1


def test_a_stream_is_refused_before_it_fills_the_memory(monkeypatch):
    monkeypatch.setattr("bvd_torch._utils.limits.memory", lambda: 1e6)
    with pytest.raises(ValueError, match="lazy=True"):
        bvd.Data.from_torch(Stream(), [])


def test_given_labels_save_the_pass_over_the_rows():
    huge, points = Huge(), [(torch.zeros(100, 1000), 0)]
    data = bvd.Data.from_torch(huge, points, lazy=True, num_workers=0, y=torch.arange(10**6) % 2)
    assert huge.reads < 100 and len(data.y) == 10**6 and data.inputs == 10**5
    assert "read on demand" in data.describe() and "read on demand" in repr(data)


def test_transforms_follow_their_seed_in_any_number_of_workers():
    batches, before = [torch.tensor([[3, 1]])] * 3, (torch.get_rng_state(), random.getstate())
    found = [
        torch.cat(list(dataset_of(data.x, None).on(CPU, torch.float64).take_each(batches, [7, 8, 7])))
        for data in (lazy(jitter), lazy(jitter, num_workers=1), pickle.loads(pickle.dumps(lazy(lambda x: jitter(x)))))
    ]
    assert torch.equal(found[0], found[1]) and torch.equal(found[0], found[2])
    assert torch.equal(found[0][0], found[0][2]) and not torch.equal(found[0][0], found[0][1])
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bvd.Data.from_torch(Stream(), [], lazy=True), "needs __getitem__ and __len__"),
        (lambda: lazy(lambda x: x[: int(x[0] > 0) + 1]), "train_dataset must all have one shape"),
        (lambda: lazy(lambda x: x[:3]), r"\(3,\) but one of x_eval \(6,\)"),
        (lambda: lazy(lambda x: "a sentence"), "Tokenise"),
        (lambda: lazy(y=DATA.y.flip(0)), "of train_dataset has the label"),
        (lambda: lazy(y=DATA.y[:5]), "60 rows, but 5 labels"),
        (lambda: lazy(normalize="pool"), r"must be \(mean, std\)"),
        (lambda: lazy(eval_sets={"fog": Rows(DATA.x, DATA.y + 1)}), "'fog'.*unknown class 3"),
        (lambda: bvd.Data.from_torch([], [], num_workers=2), "only with lazy=True"),
        (lambda: bvd.measure(bvd.KNN(1), lazy(), bvd.Fixed(2), progress=False), "KNN needs its rows in memory"),
        (lambda: bvd.measure(bvd.LeastSquares(), lazy(), bvd.Fixed(2), progress=False), "only Net and Custom"),
    ],
)
def test_bad_lazy_data_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
