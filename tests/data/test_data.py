import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import bvd_torch as bvd
from bvd_torch.training import DeviceDataset

X, Y = torch.arange(12.0).view(6, 2), [0, 1, 0, 1, 1, 0]


@pytest.mark.parametrize("names", [["cat", "dog"], ["0", "1"], [-1, 1], [3, 70], [False, True]])
@pytest.mark.parametrize("wrap", [list, np.array, pd.Series, pd.Categorical, pd.DataFrame])
def test_labels_of_any_coding_become_class_numbers(names, wrap):
    data = bvd.Data(X, wrap([names[y] for y in Y]), X[:1], wrap([names[1]]))
    assert (data.task, data.y.tolist(), data.y_eval.tolist()) == ("classification", Y, [1])
    assert list(data.classes) == names


def test_regression_labels_are_never_truncated():
    assert bvd.Data(X, np.linspace(0, 1, 6), X, np.zeros(6)).y.tolist() == np.linspace(0, 1, 6).tolist()
    data = bvd.Data(X, [2**30 + 1] * 6, X, Y, task="regression")
    assert data.y.is_floating_point()
    assert data.y[0] == 2**30 + 1
    assert data.classes is None


def test_tensors_are_left_as_they_are():
    assert bvd.Data(X, Y, X, Y).x.data_ptr() == X.data_ptr()


def test_frames_are_read_by_position_matched_by_name_and_scaled_on_the_pool():
    x = pd.DataFrame({"a": [1.0, 3.0], "b": [5, 5]}, index=[1, 0])
    data = bvd.Data(x, pd.Series(["p", "q"]), pd.DataFrame({"b": [7], "a": [4.0]}), ["q"])
    assert (data.x.tolist(), data.y.tolist(), data.x_eval.tolist()) == ([[-1, 0], [1, 0]], [0, 1], [[2, 0]])


@pytest.mark.parametrize("wrap", [np.array, torch.tensor, lambda v: {"a": torch.tensor(v)}])
def test_split_keeps_rows_with_their_labels(wrap):
    rows = np.arange(20.0)
    data, other = (bvd.Data.split(wrap(rows), rows * 2, pool=15, seed=seed) for seed in (0, 1))
    x, x_eval = (part["a"] if isinstance(part, dict) else part for part in (data.x, data.x_eval))
    assert len(x) == 15
    assert sorted(torch.cat([x, x_eval])[:, 0].tolist()) == rows.tolist()
    assert torch.equal(x[:, 0] * 2, data.y)
    assert torch.equal(x_eval[:, 0] * 2, data.y_eval)
    assert not torch.equal(data.y, other.y)


def test_split_reads_a_shuffled_frame_by_position():
    index = np.random.default_rng(0).permutation(20)
    data = bvd.Data.split(pd.DataFrame({"a": range(20)}, index=index), pd.Series(np.arange(20.0)), pool=15)
    assert torch.equal(data.x[:, 0].argsort(), data.y.argsort())


def test_from_torch():
    data = bvd.Data.from_torch(TensorDataset(X, torch.tensor(Y)), [(X[0], 1)])
    assert torch.equal(data.x, X)
    assert data.y.tolist() == Y
    assert data.y_eval.tolist() == [1]
    for mode, colour, expected in (("RGB", (1, 2, 3), [1, 2, 3]), ("L", 9, [9])):
        images = [(Image.new(mode, (5, 4), colour), label) for label in "ab"]
        x = bvd.Data.from_torch(images, images).x
        assert x.dtype == torch.uint8
        assert x.shape[2:] == (4, 5)
        assert x[0, :, 0, 0].tolist() == expected
    named = [({"ids": torch.tensor([n, n])}, n) for n in range(2)]
    assert bvd.Data.from_torch(named, named).x["ids"].tolist() == [[0, 0], [1, 1]]


def test_images_stay_uint8_and_are_normalised_by_batch():
    pixels = torch.randint(256, (6, 3, 4, 4), dtype=torch.uint8)

    def batch(normalize):
        data = bvd.Data(pixels, Y, pixels[:1] // 9, [0], normalize=normalize)
        assert data.x.dtype == torch.uint8
        return DeviceDataset(data.x, data._normalization).sample(torch.arange(6), torch.device("cpu"), torch.float64)

    wide = pixels.double()
    fitted = (wide - wide.mean((0, 2, 3), keepdim=True)) / wide.std((0, 2, 3), correction=0, keepdim=True)
    torch.testing.assert_close(batch("pool"), fitted)
    torch.testing.assert_close(batch((0.5, 0.25)), (wide / 255 - 0.5) / 0.25)
    assert torch.equal(batch(None), wide)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bvd.Data(X.where(X != 5, torch.nan), Y, X, Y), "x must be finite.*nan at row 2"),
        (lambda: bvd.Data(X, [0.0] * 6, X, [0, torch.inf, 0, 0, 0, 0]), "y_eval must be finite.*row 1"),
        (lambda: bvd.Data(X, ["a", np.nan, *"abab"], X, list("ababab")), "needs a label.*nan at row 1"),
        (lambda: bvd.Data(X, pd.Series(["a", None, *"abab"], dtype="string"), X, Y), "needs a label.*row 1"),
        (lambda: bvd.Data(X, list("010101"), X, Y), "one sortable type"),
        (lambda: bvd.Data(X, Y, X[:0], []), "x_eval has no rows"),
        (lambda: bvd.Data(X, Y[:5], X, Y), "y has 5 rows but x has 6"),
        (lambda: bvd.Data(X, Y, X[:, :1], Y), r"\(2,\).*\(1,\)"),
        (lambda: bvd.Data(X, X, Y, Y), "the order of the arguments is x, y, x_eval, y_eval"),
        (lambda: bvd.Data(X, Y, X.long(), Y), "one kind"),
        (lambda: bvd.Data({"a": X}, Y, {"b": X}, Y), "same inputs"),
        (lambda: bvd.Data({"a": X, "b": X[:2]}, Y, {"a": X}, Y), "equally many rows"),
        (lambda: bvd.Data(X, [1] * 6, X, [1] * 6), "at least 2 classes"),
        (lambda: bvd.Data(X, np.eye(6, dtype=int), X, Y), r"a row of y has shape \(6,\) but one of y_eval \(\)"),
        (lambda: bvd.Data(X, Y, X, Y, task="ranking"), "'ranking'"),
        (lambda: bvd.Data(X, X, X, X, noise=1.0), "noise needs expected"),
        (lambda: bvd.Data(X, Y, X, Y, expected=torch.ones(6, 2)), "must be probabilities"),
        (lambda: bvd.Data(X, Y, X, Y, normalize="pool"), "uint8 images"),
        (lambda: bvd.Data(X.byte(), Y, X.byte(), Y, normalize=(0, 0)), "std above 0"),
        (lambda: bvd.Data.split(X, Y, pool=6), "below the 6 rows"),
        (lambda: bvd.Data.split(pd.DataFrame({"a": [1, 2, 1e999]}), [0, 1, 0], pool=2), "'a' holds inf at row 2"),
        (lambda: bvd.Data.split(pd.DataFrame({"a": list("12z")}), [0, 1, 0], pool=2), "also 'z' at row 2"),
        (lambda: bvd.Data.from_torch(TensorDataset(X), []), r"\(input, label\) pairs"),
        (lambda: bvd.Data.from_torch(DataLoader(TensorDataset(X, X)), []), "not a DataLoader"),
    ],
)
def test_bad_data_names_the_rule_and_the_value(call, message):
    with pytest.raises(ValueError, match=message):
        call()
