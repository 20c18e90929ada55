"""Several evaluation sets from one training, and where the points came from."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import bvd_torch as bvd
from tests.support import assert_same, blobs, curves, measure, mixed_table, net64

DATA = blobs()
FOG = DATA.x_eval[:13] + 1, DATA.y_eval[:13]
BOTH = DATA.with_eval_sets({"fog": (*FOG, np.arange(13) // 2), "one": (FOG[0][:1], [2])})
FRAME, CLASSES = mixed_table()
FRAME["day"] = pd.Timestamp("2020-03-01") + pd.to_timedelta(np.arange(80) * 37 % 80, "D")
TABLE = bvd.Data.split(FRAME, CLASSES, pool=50)


@pytest.mark.parametrize(
    "learner", [net64(checkpoints=[1]), bvd.LeastSquares(), bvd.Aggregated(net64(epochs=1), 2, 0.7, combine="average")]
)
def test_each_set_gets_what_a_run_on_it_alone_gets(learner):
    run, alone = measure(learner, BOTH), measure(learner, bvd.Data(DATA.x, DATA.y, *FOG))
    assert run.eval_sets == ("main", "fog", "one")
    assert run.on("fog").eval_sets == alone.eval_sets == ()
    assert_same(run.on("main"), measure(learner, DATA))
    assert_same(run.on("fog"), alone)
    assert torch.equal(run.on("fog").target, alone.target)
    assert run.on("fog").clusters.max() == 6
    for epoch in run.epochs:
        assert_same(run.at(epoch).on("fog"), alone.at(epoch))
        assert_same(run.on("fog").at(epoch), alone.at(epoch))


@pytest.mark.parametrize("learner", [bvd.LeastSquares(1.0), bvd.KNN(3), bvd.ID3()])
def test_a_table_is_encoded_as_its_pool_was(learner):
    shifted = FRAME[50:].assign(u=FRAME.u + 5, a=FRAME.a.replace("q", "new"), day=FRAME.day - pd.Timedelta("99D"))
    reordered = shifted[shifted.columns[::-1]].assign(unused=0)
    data = bvd.Data(FRAME[:50], CLASSES[:50], FRAME[60:], CLASSES[60:], eval_sets={"shift": (reordered, CLASSES[50:])})
    alone = bvd.Data(FRAME[:50], CLASSES[:50], shifted, CLASSES[50:])
    assert_same(measure(learner, data).on("shift"), measure(learner, alone), 1e-5)


@pytest.mark.slow
def test_no_batch_mixes_two_sets():
    def model():
        return torch.nn.Sequential(torch.nn.BatchNorm1d(6, track_running_stats=False), torch.nn.Linear(6, 3))

    run = measure(net64(model), DATA.with_eval_sets({"fog": FOG}))
    assert_same(run.on("main"), measure(net64(model), DATA))
    assert_same(run.on("fog"), measure(net64(model), bvd.Data(DATA.x, DATA.y, *FOG)))


def test_predict_normalises_pixels():
    pixels, y = torch.randint(256, (40, 2, 3, 3), dtype=torch.uint8), torch.arange(40) % 3
    data = bvd.Data(pixels[:30], y[:30], pixels[30:], y[30:], normalize="pool")
    net = net64(lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(18, 3)))
    run = measure(net, data, keep_modules=True)
    torch.testing.assert_close(pickle.loads(pickle.dumps(run)).predict(pixels[30:].numpy()), run.outputs)
    with pytest.raises(ValueError, match=r"one kind.*uint8 and torch\.float32"):
        run.predict(pixels / 255)


def test_predict_encodes_a_frame_row_by_row():
    run = measure(net64(lambda: torch.nn.Linear(TABLE.inputs, 3)), TABLE, keep_modules=True)
    torch.testing.assert_close(run.predict(FRAME)[:, run.row_numbers], run.outputs)
    torch.testing.assert_close(run.predict(run.columns[3:4]), run.outputs[:, 3:4])


def test_aggregated_members_keep_their_copies_and_predict():
    run = measure(bvd.Aggregated(net64(epochs=1), 22, 0.7), keep_modules=True)  # in two blocks
    torch.testing.assert_close(run.predict(DATA.x_eval), run.outputs, rtol=0, atol=1e-12)
    votes = torch.stack([copy(DATA.x_eval).argmax(1) for copy in run.modules[3]])
    torch.testing.assert_close(torch.eye(3).double()[votes].mean(0), run.outputs[3], rtol=0, atol=1e-5)


def test_a_tables_points_can_be_joined_back(tmp_path):
    frame = FRAME.set_axis(np.arange(80)[::-1] * 3).assign(mixed=["x", 1] * 40).astype({"mixed": "category"})
    frame = frame.assign(band=pd.cut(np.arange(80), 3), flag=pd.arrays.SparseArray(np.arange(80) % 2))
    measure(bvd.KNN(3), bvd.Data.split(frame, CLASSES, pool=50, keep=["index", *frame])).save(tmp_path / "run")
    run = bvd.Run.load(tmp_path / "run")
    expected = frame.iloc[run.row_numbers.numpy()].reset_index().astype({"mixed": "string", "flag": "int64"})
    expected["band"] = pd.array([str(band) for band in expected.band], "string")
    pd.testing.assert_frame_equal(run.columns, expected)
    assert run.target.tolist() == CLASSES[run.row_numbers].tolist()


@pytest.mark.slow
def test_a_stored_sweep_extends_every_set_and_knows_them(tmp_path):
    def sweep(members, data=BOTH):
        setup = lambda k: (net64(checkpoints=[1]), data, bvd.Subsample(members, 27, stratify=True))  # noqa: E731
        return bvd.sweep(setup, {"k": [1]}, out=tmp_path, progress=False)

    sweep(2)
    sweep(4)
    stored = bvd.load_sweep(tmp_path).run(k=1)
    run = measure(net64(checkpoints=[1]), BOTH, bvd.Subsample(4, 27, stratify=True))
    assert stored.eval_sets == run.eval_sets
    assert torch.equal(stored.labels, DATA.y[run.rows])
    for epoch in (1, 3):
        assert_same(stored.at(epoch).on("fog"), run.at(epoch).on("fog"))
    with pytest.raises(ValueError, match=r"other settings.*fog"):
        sweep(4, BOTH.with_eval_sets({"fog": (FOG[0] * 2, FOG[1])}))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DATA.with_eval_sets({"fog": (FOG[0][:, :5], FOG[1])}), r"\(6,\).*'fog'.*\(5,\)"),
        (lambda: DATA.with_eval_sets({"fog": (FOG[0][:2], [0, 3])}), "'fog'.*unknown class 3 at row 1"),
        (lambda: DATA.with_eval_sets({"fog": (FOG[0], [0])}), "13 rows of x but 1 of y"),
        (lambda: DATA.with_eval_sets({"fog": FOG[0]}), r"must be \(x, y\)"),
        (lambda: DATA.with_eval_sets({"main": FOG}), "other than 'main'"),
        (lambda: DATA.with_eval_sets([FOG]), "must map names"),
        (lambda: curves(2).with_eval_sets({"fog": (FOG[0], FOG[0])}), "outputs differ"),
        (lambda: TABLE.with_eval_sets({"fog": (FRAME.drop(columns="u"), CLASSES)}), "0 named 'u'"),
        (lambda: TABLE.with_eval_sets({"fog": (FRAME.assign(u="big"), CLASSES)}), "'u' is numeric.*'big'"),
        (lambda: TABLE.with_eval_sets({"fog": (FRAME.assign(a="P"), CLASSES)}), "'P', which the pool spells 'p'"),
        (lambda: TABLE.with_eval_sets({"fog": (TABLE.x, TABLE.y)}), "must be a data frame"),
        (lambda: measure(bvd.KNN(1), BOTH).on("snow"), "'main', 'fog', 'one', not 'snow'"),
        (lambda: measure(net64()).predict(DATA.x), "keep_modules=True"),
        (lambda: measure(net64(checkpoints=[1]), keep_modules=True).at(1).predict(DATA.x), "earlier checkpoints"),
        (lambda: bvd.Data.split(scipy.sparse.eye(4).tocsr(), [0, 1] * 2, pool=2), r"sparse matrix.*\.toarray\(\)"),
        (lambda: bvd.Data.split(torch.eye(4).to_sparse(), [0, 1] * 2, pool=2), r"\.to_dense\(\)"),
        (lambda: bvd.Data.split(["good film", "bad"], [0, 1], pool=1), "'good film'. Tokenise"),
        (lambda: bvd.Data.split(pd.Series(["good film", "bad"]), [0, 1], pool=1), "Tokenise"),
    ],
)
def test_bad_points_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
