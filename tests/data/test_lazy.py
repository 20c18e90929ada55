"""Datasets that are read on demand."""

import multiprocessing
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import Dataset, IterableDataset

import bvd_torch as bvd
from bvd_torch.training import dataset_of
from tests.support import assert_same, blobs, measure, net64

DATA = blobs()


class Rows(Dataset):
    def __init__(self, x, y, transform=lambda x: x):
        self.x, self.y, self.transform, self.reads = x, y, transform, 0

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        self.reads += 1
        return self.transform(self.x[row]), self.y[row]


class Huge(Dataset):
    """Rows of 400 kB."""

    def __init__(self, rows):
        self.rows, self.reads = rows, 0

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        self.reads += 1
        return torch.full((100, 1000), row / 1e6), row % 2


class Stream(IterableDataset):
    """Rows of no declared number, which would take 40 MB each once they were stacked."""

    def __iter__(self):
        for _ in range(10**6):
            yield torch.zeros(1).expand(10**7), 0


class Flipped(Rows):
    def __getitem__(self, row):
        image = self.x[row].flip(0) if random.random() < 0.1 else self.x[row]
        return image, (image > 0).long()


def jitter(x):
    return x + torch.randn_like(x) + random.random()


def lazy(transform=lambda x: x, num_workers=0, **options):
    pool, points = Rows(DATA.x, DATA.y, transform), Rows(DATA.x_eval, DATA.y_eval)
    return bvd.Data.from_torch(pool, points, lazy=True, num_workers=num_workers, **options)


def test_a_set_that_cannot_fit_is_refused_after_one_row():
    small, huge = Rows(DATA.x, DATA.y), Huge(10**9)
    with pytest.raises(ValueError, match=r"eval_dataset would need 800\.0 TB.*lazy=True"):
        bvd.Data.from_torch(small, huge)
    assert small.reads == huge.reads == 1


def test_a_stream_is_refused_before_it_fills_the_memory():
    with pytest.raises(ValueError, match="lazy=True"):
        bvd.Data.from_torch(Stream(), [])


def test_with_given_labels_only_the_rows_in_use_are_read():
    huge, points = Huge(10**6), [(torch.zeros(100, 1000), 0)]
    data = bvd.Data.from_torch(huge, points, lazy=True, num_workers=0, y=torch.arange(10**6) % 2)
    assert huge.reads < 200
    assert len(data.y) == 10**6
    assert data.inputs == 10**5
    assert "read on demand" in data.describe()
    assert "read on demand" in repr(data)
    net = bvd.Net(lambda: bvd.models.mlp(10**5, [], 2), epochs=1)
    measure(net, data, bvd.Indices([[0, 999_999], [5, 6]]))
    assert huge.reads < 250


@pytest.mark.slow
def test_transforms_follow_their_seed_in_any_number_of_workers():
    batches, before = [torch.tensor([[3, 1]])] * 3, (torch.get_rng_state(), random.getstate())
    found = [
        torch.cat([source.take(rows) for source, rows in dataset_of(data.x, None).read_ahead(batches, [7, 8, 7])])
        for data in (lazy(jitter), lazy(jitter, num_workers=1), pickle.loads(pickle.dumps(lazy(lambda x: jitter(x)))))
    ]
    assert torch.equal(found[0], found[1])
    assert torch.equal(found[0], found[2])
    assert torch.equal(found[0][0], found[0][2])
    assert not torch.equal(found[0][0], found[0][1])
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


def dropping():
    return torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Dropout(0.3), torch.nn.Linear(5, 3))


@pytest.mark.parametrize(
    "learner", [net64(dropping, checkpoints=[1]), bvd.Aggregated(net64(epochs=1), 2, 0.8, combine="average")]
)
def test_lazy_rows_train_as_rows_in_memory_do_under_the_loop(learner):
    plan, fog = bvd.Subsample(3, 27, label_noise=0.2), (DATA.x_eval + 1, DATA.y_eval)
    run = measure(learner, lazy(eval_sets={"fog": Rows(*fog)}).with_eval_sets({"same": fog}), plan)
    reference = measure(learner, DATA.with_eval_sets({"fog": fog}), plan, "loop" if run.epochs else None)
    assert run.engine == "loop"
    assert "lazy" in run.passed_over["stacked"]
    assert_same(run.on("main"), reference.on("main"))
    assert_same(run.on("fog"), reference.on("fog"))
    assert_same(run.on("same"), reference.on("fog"))


def test_lazy_pixels_are_normalised_and_cropped_as_in_memory():
    pixels, y = torch.randint(256, (30, 2, 5, 5), dtype=torch.uint8), torch.arange(30) % 3
    sets = Rows(pixels, y), Rows(pixels[:9], y[:9])
    model = lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(50, 3))  # noqa: E731
    run, reference = (
        measure(
            net64(model, augment=bvd.CropFlip(1)), bvd.Data.from_torch(*sets, normalize=(0.4, 0.2), **how), bvd.Fixed(3)
        )
        for how in ({"lazy": True, "num_workers": 0}, {})
    )
    assert_same(run, reference)


def test_transforms_are_drawn_anew_for_each_member_and_epoch():
    seen = []
    measure(net64(), lazy(lambda x: seen.append(jitter(x)) or seen[-1]), bvd.Fixed(3))
    assert len(torch.stack(seen).unique(dim=0)) >= 3 * 3 * 60


@pytest.mark.slow
def test_workers_change_no_result_and_end_with_the_run():
    def run(num_workers):
        own = random.Random(0)  # a transform's own generator is seeded for each batch, as the global ones are
        return measure(net64(epochs=2), lazy(lambda x: jitter(x) + own.random(), num_workers), bvd.Fixed(2))

    before = multiprocessing.active_children()
    with_worker, alone = run(1), run(0)
    assert torch.equal(with_worker.outputs, alone.outputs)
    assert torch.equal(with_worker.train_error, alone.train_error)
    assert not torch.equal(alone.outputs[0], alone.outputs[1])
    assert multiprocessing.active_children() == before


@pytest.mark.slow
def test_a_stored_sweep_resumes_lazy_rows_and_knows_them(tmp_path):
    def sweep(data, **options):
        setup = net64(epochs=2), data, bvd.Subsample(3, 20)
        return bvd.sweep(lambda n: setup, {"n": [20]}, out=tmp_path, progress=False, **options)

    with ThreadPoolExecutor(1) as executor:  # it hands the state back after every step, and resumes from it
        sweep(lazy(jitter), executor=executor, save_every=0)
    assert_same(sweep(lazy(jitter)).run(n=20), measure(net64(epochs=2), lazy(jitter), bvd.Subsample(3, 20)), 0)
    with pytest.raises(ValueError, match=r"other settings.*data"):
        sweep(lazy(lambda x: jitter(x) * 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bvd.Data.from_torch(Stream(), [], lazy=True), "needs __getitem__ and __len__"),
        (lambda: lazy(lambda x: x[: int(x[0] > 0) + 1]), "train_dataset must all have one shape"),
        (lambda: lazy(lambda x: x[:3]), r"\(3,\) but one of x_eval \(6,\)"),
        (lambda: lazy(lambda x: "a sentence"), "Tokenise"),
        (lambda: bvd.Data.from_torch(Flipped(DATA.x, DATA.y), [], lazy=True, num_workers=0), "reads labels once"),
        (lambda: lazy(y=DATA.y.flip(0)), "of train_dataset has the label"),
        (lambda: lazy(y=DATA.y[:5]), "60 rows, but 5 labels"),
        (lambda: lazy(normalize="pool"), r"must be \(mean, std\)"),
        (lambda: lazy(eval_sets={"fog": Rows(DATA.x, DATA.y + 1)}), "'fog'.*unknown class 3"),
        (lambda: measure(net64(), lazy(), engine="stacked"), "'stacked' cannot train.*lazy"),
        (lambda: bvd.Data.from_torch([], [], num_workers=2), "only with lazy=True"),
        (lambda: bvd.measure(bvd.KNN(1), lazy(), bvd.Fixed(2), progress=False), "KNN needs its rows in memory"),
        (lambda: bvd.measure(bvd.LeastSquares(), lazy(), bvd.Fixed(2), progress=False), "only Net and Custom"),
    ],
)
def test_bad_lazy_data_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_workers_that_cannot_be_forked_start_once_and_read_the_same_rows(monkeypatch):
    expected = measure(net64(epochs=1), lazy(jitter), bvd.Fixed(3))
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: "spawn")
    before = set(multiprocessing.active_children())
    assert_same(measure(net64(epochs=1), lazy(jitter, num_workers=1), bvd.Fixed(3)), expected, tolerance=0)
    (worker,) = set(multiprocessing.active_children()) - before
    assert worker.name.startswith("Loky")
