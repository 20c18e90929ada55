"""Stored weights, and all the ways in which a stored sweep grows without training anything twice."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import bvd_torch as bvd
from tests.support import PLAN, assert_same, blobs, measure, net64
from tests.sweeps import job
from tests.sweeps.support import contents

DATA = blobs()
PAIR = bvd.Subsample(2, 20)
FOG = {"fog": (DATA.x_eval + 1, DATA.y_eval)}


class Model(nn.Module):
    """It has tied weights, statistics, a buffer that ``state_dict`` leaves out and a random plain attribute."""

    def __init__(self, width=4):
        super().__init__()
        self.inner = nn.Linear(width, width)
        self.layers = nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), self.inner, nn.Linear(width, 3))
        self.register_buffer("steps", torch.zeros(()), persistent=False)
        self.shift = torch.randn(6)

    def forward(self, x):
        self.steps += self.training
        return self.layers(x.float() + self.shift) + 0.01 * self.steps


def sweep(out, data=DATA, plan=PLAN, model=Model, checkpoints=(), **options):
    settings = {"checkpoints": checkpoints, "engine": "loop"}  # no other engine takes ``Model``

    def setup(width):
        return bvd.Net(lambda: model(width), epochs=2, batch_size=10, block_size=2, **settings), data, plan

    return bvd.sweep(setup, {"width": [4]}, out=out, progress=False, **options).run(width=4)


def assert_repeats_outputs(run, x=DATA.x_eval):
    with torch.no_grad():
        torch.testing.assert_close(torch.stack([module(x.float()) for module in run.modules]), run.outputs)


@pytest.mark.slow
def test_a_saved_run_has_its_weights_and_runs_no_code(tmp_path):
    measure(bvd.Net(Model, epochs=2), keep_modules=True).save(tmp_path / "run")
    assert_repeats_outputs(bvd.Run.load(tmp_path / "run", model=Model))
    bvd.Run.load(tmp_path / "run").save(tmp_path / "run")
    assert_repeats_outputs(bvd.Run.load(tmp_path / "run", model=Model))
    for model, message in ((None, "model="), (lambda: Model(5), "size mismatch"), (nn.Identity, "lacks 'inner.bias'")):
        with pytest.raises(ValueError, match=message):
            bvd.Run.load(tmp_path / "run", model=model).modules[0]


@pytest.mark.slow
def test_loading_leaves_a_shared_layer_alone(tmp_path):
    backbone = nn.BatchNorm1d(6).requires_grad_(False)

    def model():
        return nn.Sequential(backbone, nn.Linear(6, 3))

    measure(bvd.Net(model, epochs=2), keep_modules=True).save(tmp_path / "run")
    assert_repeats_outputs(bvd.Run.load(tmp_path / "run", model=model))
    assert not backbone.running_mean.any()


@pytest.mark.slow
def test_weights_are_read_when_needed_and_checked_then(tmp_path):
    sweep(tmp_path, keep_modules=True)
    path = next(tmp_path.glob("runs/*.2-4.*"))
    weights = bvd.load_sweep(tmp_path, model=Model).run(width=4).modules[3].inner.weight
    path.write_bytes(path.read_bytes().replace(weights.detach().numpy().tobytes(), bytes(weights.nbytes)))
    run = bvd.load_sweep(tmp_path, model=lambda width: Model(width)).run(width=4)
    assert isinstance(run.modules[2], Model)
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        run.modules[3]
    with pytest.warns(UserWarning, match="is damaged"):
        assert_repeats_outputs(sweep(tmp_path, keep_modules=True))


@pytest.mark.slow
@pytest.mark.parametrize("is_stored", [False, True])
def test_workers_return_weights(is_stored, tmp_path):
    with ThreadPoolExecutor(1) as executor:
        run = sweep(tmp_path if is_stored else None, keep_modules=True, executor=executor, save_every=0, plan=PAIR)
    assert_repeats_outputs(run)
    torch.testing.assert_close(run.predict(DATA.x_eval), run.outputs)


@pytest.mark.slow
def test_the_weights_of_finished_blocks_survive_a_stop(tmp_path):
    def interrupt(module, inputs, output):
        if module.steps == 5 and next(tmp_path.glob("grids/*"), None) and next(stops, False):
            signal.raise_signal(signal.SIGINT)

    stops = iter([False, True])  # in the second member, which shares its shard with the first
    handle = nn.modules.module.register_module_forward_hook(
        lambda module, *rest: interrupt(module, *rest) if isinstance(module, Model) else None
    )
    with handle, pytest.raises(KeyboardInterrupt):
        sweep(tmp_path, keep_modules=True)
    assert list(tmp_path.glob("partial/*"))
    assert_repeats_outputs(sweep(tmp_path, keep_modules=True))


@pytest.mark.slow
@pytest.mark.parametrize("checkpoints", [(), (1,)])
def test_a_new_evaluation_set_is_only_predicted(checkpoints, tmp_path, trained):
    options = {"checkpoints": checkpoints, "keep_modules": True}
    more = DATA.with_eval_sets(FOG)
    expected = sweep(None, more, bvd.Subsample(6, 27), **options).on("fog").outputs
    sweep(tmp_path, **options)
    trained.clear()
    before = contents(tmp_path / "runs")
    torch.testing.assert_close(sweep(tmp_path, more, **options).on("fog").outputs, expected[:4])
    assert not trained
    assert contents(tmp_path / "runs") == before
    assert "fog" in (tmp_path / "results.csv").read_text()

    sweep(tmp_path, more, bvd.Subsample(6, 27), **options)
    torch.testing.assert_close(bvd.load_sweep(tmp_path).run(width=4, eval_set="fog").outputs, expected)
    assert sweep(tmp_path, **options).eval_sets == ()


@pytest.mark.slow
def test_an_added_set_is_never_stale_and_is_predicted_again_if_damaged(tmp_path):
    sweep(tmp_path, keep_modules=True)
    first = sweep(tmp_path, DATA.with_eval_sets(FOG)).on("fog")
    with pytest.raises(ValueError, match=r"eval_sets\['fog'\] differs"):
        sweep(tmp_path, DATA.with_eval_sets({"fog": (DATA.x_eval + 2, DATA.y_eval)}))
    path = next(tmp_path.glob("eval_sets/*/*"))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="is damaged"):
        bvd.load_sweep(tmp_path).run(width=4)
    assert torch.equal(sweep(tmp_path, DATA.with_eval_sets(FOG)).on("fog").outputs, first.outputs)


@pytest.mark.slow
def test_a_module_whose_weights_are_not_all_of_it_does_not_predict_anew(tmp_path):
    class Annealed(nn.Linear):
        scale = 1.0

        def forward(self, x):
            self.scale += self.training
            return super().forward(x) * self.scale

    sweep(tmp_path, model=lambda _: Annealed(6, 3), keep_modules=True)
    with pytest.raises(ValueError, match="register it as a buffer"):
        sweep(tmp_path, DATA.with_eval_sets(FOG), model=lambda _: Annealed(6, 3))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    sweep(out := tmp_path_factory.mktemp("plain"))
    return out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": DATA.with_eval_sets(FOG)}, "Next time, sweep a Net with keep_modules=True"),
        ({"keep_modules": True}, "without weights"),
        ({"predict_pool": True}, "without predictions at the pool"),
    ],
)
def test_what_only_training_could_add_is_refused(change, message, plain):
    before = contents(plain)
    with pytest.raises(ValueError, match=message):
        sweep(plain, **change)
    assert contents(plain) == before


@pytest.mark.slow
def test_the_scores_of_the_pool_are_stored_and_joined(tmp_path):
    plan = bvd.Disjoint(8)
    sweep(tmp_path, plan=plan, predict_pool=True)
    expected = measure(bvd.Net(Model, epochs=2, batch_size=10), DATA, plan, predict_pool=True).by_row()
    assert bvd.load_sweep(tmp_path).run(width=4).by_row().equals(expected)


@pytest.mark.slow
def test_more_samples_and_seeds_extend_a_crossed_sweep(tmp_path, trained):
    net = net64(lambda: job.model(4), engine="loop")

    def crossed(samples, seeds):
        plan = bvd.Crossed(27, samples=samples, seeds=seeds)
        run = bvd.sweep(lambda n: (net, DATA, plan), {"n": [1]}, out=tmp_path, progress=False).run(n=1)
        assert_same(run, measure(net, DATA, plan), tolerance=0)
        return run

    for samples, seeds in ((2, 2), (3, 2), (2, 3), (3, 3), (2, 2)):
        crossed(samples, seeds)
    assert sum(map(len, trained)) == 9
    loaded = bvd.load_sweep(tmp_path).run(n=1)
    assert loaded.variance_sources().equals(crossed(3, 3).variance_sources())
    assert loaded.settings["plan"]["samples"] == 3


@pytest.mark.slow
def test_more_rows_extend_a_sweep_of_indices(tmp_path, trained):
    rows = torch.arange(60).view(4, 15)
    sweep(tmp_path, plan=bvd.Indices(rows[:2]))
    assert torch.equal(sweep(tmp_path, plan=bvd.Indices(rows)).rows, rows)
    assert trained == [range(2), range(2, 4)]
    with pytest.raises(ValueError, match=r"plan\.rows\.0 differs.*cannot be joined"):
        sweep(tmp_path, plan=bvd.Indices(rows.flip(0)), same_experiment=True)


def ablation(k=1, size=27):
    return bvd.KNN(k), DATA, bvd.Subsample(4, size)


def test_a_list_of_settings_keeps_its_order_and_takes_the_defaults_of_setup(tmp_path):
    result = bvd.sweep(ablation, [{"k": 5}, {}, {"size": 20}], out=tmp_path, progress=False)
    assert result.points == [{"k": 5, "size": 27}, {"k": 1, "size": 27}, {"k": 1, "size": 20}]
    assert bvd.load_sweep(tmp_path).points == result.points
    assert torch.equal(result.run(size=20).outputs, measure(*ablation(size=20)).outputs)
    shutil.rmtree(tmp_path / "grids")
    assert len(bvd.load_sweep(tmp_path).table("zero_one")) == 3


@pytest.mark.parametrize(
    ("grid", "message"),
    [([], "list settings"), ([1, 2], "list settings"), ([{"k": 1}, {}], "comes twice"), ([{"j": 1}, {}], "lacks 'j'")],
)
def test_a_bad_list_is_refused(grid, message):
    with pytest.raises(ValueError, match=message):
        bvd.sweep(ablation, grid)
