import pickle
import random
import shutil
from urllib.error import URLError

import numpy as np
import pytest
import torch
import torchvision

import bvd_torch as bvd


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    def refuse(*args, **kwargs):
        raise URLError("no network")

    monkeypatch.setattr("urllib.request.urlopen", refuse)


def test_digits_are_scaled_on_the_pool():
    data = bvd.datasets.digits()
    assert (data.x.shape, data.x_eval.shape, data.classes) == ((1000, 64), (797, 64), tuple(range(10)))
    assert abs(data.x.mean()) < 1e-6
    assert abs(data.x.std(correction=0) - 1) < 1e-6
    assert data.x.min() == data.x_eval.min()
    assert len(data.x.unique()) == 17


@pytest.mark.slow
def test_mnist1d_is_its_authors_and_leaves_the_generators_alone():
    from mnist1d.data import get_dataset_args, make_dataset

    settings = get_dataset_args()
    settings.num_samples, settings.train_split = 80, 0.625
    theirs = make_dataset(settings)
    np.random.seed(5), random.seed(5)
    data = bvd.datasets.mnist1d(pool=50, points=30)
    assert (np.random.rand(), random.random()) == (np.random.RandomState(5).rand(), random.Random(5).random())
    assert data.y.tolist() == theirs["y"].tolist()
    assert data.y_eval.tolist() == theirs["y_test"].tolist()
    np.testing.assert_allclose(data.x_eval, (theirs["x_test"] - theirs["x"].mean()) / theirs["x"].std(), atol=1e-5)


@pytest.mark.slow
def test_mnist_from_its_archives(shared_data, tmp_path):
    (tmp_path / "MNIST/raw").mkdir(parents=True)
    for archive in (shared_data / "MNIST/raw").iterdir():
        shutil.copyfile(archive, tmp_path / "MNIST/raw" / archive.name)
    data = bvd.datasets.mnist(tmp_path)
    assert (data.x.shape, data.x.dtype, data.y[:5].tolist()) == ((60000, 1, 28, 28), torch.uint8, [5, 0, 4, 1, 9])
    assert data._normalization.mean + data._normalization.std == pytest.approx((0.1307, 0.3081), abs=1e-4)


def test_fashion_mnist_reads_idx_files(tmp_path):
    folder = tmp_path / "FashionMNIST/raw"
    folder.mkdir(parents=True)
    images = np.random.default_rng(0).integers(256, size=(2, 28, 28), dtype=np.uint8)
    for part in ("train", "t10k"):
        (folder / f"{part}-images-idx3-ubyte").write_bytes(
            np.array([2051, 2, 28, 28], ">i4").tobytes() + images.tobytes()
        )
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(np.array([2049, 2], ">i4").tobytes() + bytes([1, 0]))
    data = bvd.datasets.fashion_mnist(tmp_path)
    assert np.array_equal(data.x[:, 0], images)
    assert data.y_eval.tolist() == [1, 0]


@pytest.mark.parametrize(("name", "key"), [("cifar10", "labels"), ("cifar100", "fine_labels")])
def test_cifar_has_its_channels_first(name, key, tmp_path, monkeypatch):
    source = getattr(torchvision.datasets, name.upper())
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *args: True)
    images = np.random.default_rng(0).integers(256, size=(2, 3, 32, 32), dtype=np.uint8)
    (tmp_path / source.base_folder).mkdir()
    for file in [file for file, _ in source.train_list + source.test_list] + [source.meta["filename"]]:
        content = {"data": images.reshape(2, -1), key: [0, 1], source.meta["key"]: ["a", "b"]}
        (tmp_path / source.base_folder / file).write_bytes(pickle.dumps(content))
    data = getattr(bvd.datasets, name)(tmp_path)
    assert np.array_equal(data.x_eval, images)
    assert data.y_eval.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "file", "folder"),
    [
        ("mnist", "train-images-idx3-ubyte.gz", "MNIST/raw"),
        ("fashion_mnist", "t10k-labels-idx1-ubyte.gz", "FashionMNIST/raw"),
        ("cifar10", "cifar-10-python.tar.gz", ""),
        ("cifar100", "cifar-100-python.tar.gz", ""),
    ],
)
def test_a_failed_download_says_where_to_put_the_files(name, file, folder, tmp_path):
    with pytest.raises(OSError, match=file) as caught:
        getattr(bvd.datasets, name)(tmp_path)
    assert str(caught.value).endswith(str(tmp_path / folder))


def test_npz(tmp_path):
    x, y, path = np.arange(12.0).reshape(6, 2), np.array(list("ababab")), tmp_path / "data.npz"
    np.savez_compressed(path, X=x, y=y, X_eval=x[:2], Y_EVAL=y[:2], notes=np.array([{}]))
    data = bvd.datasets.npz(path)
    assert np.array_equal(data.x, x)
    assert data.classes == ("a", "b")
    assert len(data.x_eval) == 2
    with pytest.raises(ValueError, match="pool=3 cannot apply"):
        bvd.datasets.npz(path, pool=3)
    np.savez(path, x=x, y=y)
    assert torch.equal(bvd.datasets.npz(path, pool=4).x, bvd.Data.split(x, y, pool=4).x)


@pytest.mark.slow
def test_npz_of_images(shared_data):
    data = bvd.datasets.npz(shared_data / "cifar10-subset.npz")
    assert data.x.dtype == torch.uint8
    assert data._normalization.mean == pytest.approx((0.49, 0.48, 0.45), abs=0.01)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: np.savez(path, x=[1.0, 2.0], y=[0, 1]), "pass pool="),
        (lambda path: np.savez(path, images=[1], y=[0]), "it holds.*'images'"),
        (lambda path: np.savez(path, x=[1], X=[2], y=[0]), "once each"),
        (lambda path: np.savez(path, x=np.array([{}]), y=[0]), "numeric or text arrays"),
        (lambda path: path.write_text("x,y\n1,2\n"), "as a .npz file"),
        (lambda path: path.touch(), "as a .npz file"),
    ],
)
def test_a_bad_npz_is_named(write, message, tmp_path):
    write(tmp_path / "bad.npz")
    with pytest.raises(ValueError, match=f"bad.npz.*{message}"):
        bvd.datasets.npz(tmp_path / "bad.npz")
