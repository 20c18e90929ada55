"""Declaring the same experiment, folders that move, locks on other systems, and work that grows with the grid."""

import errno
import os
import shutil
import sys
from collections import Counter
from pathlib import Path

import filelock
import pytest
import torch
from torch import nn

import bvd_torch as bvd
from bvd_torch.sweeps.locks import TaskLocks
from tests.support import PLAN, blobs, net64
from tests.sweeps.support import DATA, contents, sweep


def quick(out, values, learner=lambda a: bvd.LeastSquares(), plan=PLAN, data=DATA, **options):
    return bvd.sweep(lambda a: (learner(a), data, plan), {"a": values}, out=out, progress=False, **options)


def test_the_same_experiment_keeps_its_results_and_is_remembered(tmp_path):
    first = quick(tmp_path, [1, 2], version=1).run(a=2)
    with pytest.raises(ValueError, match=r"version was 1 and is now 2.*same_experiment=True \(--same-experiment\)"):
        quick(tmp_path, [1, 2], version=2)
    before = contents(tmp_path / "runs")
    with pytest.warns(UserWarning, match="same experiment, though at a=1, version was 1 and is now 2"):
        quick(tmp_path, [1, 2], version=2, same_experiment=True)
    assert contents(tmp_path / "runs") == before
    quick(tmp_path, [1, 2, 3], plan=bvd.Subsample(6, 27), version=2)
    extended = bvd.load_sweep(tmp_path).run(a=2)
    assert extended.members == 6
    assert torch.equal(extended.outputs[:4], first.outputs)
    with pytest.raises(ValueError, match="is now 3"):
        quick(tmp_path, [1, 2], version=3)


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"plan": bvd.Subsample(4, 28)}, {"data": blobs(points=21)}, {"learner": lambda a: bvd.KNN(1)}],
)
def test_members_that_cannot_be_joined_are_never_the_same_experiment(change, tmp_path):
    quick(tmp_path, [1])
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="cannot be joined"):
        quick(tmp_path, [1], same_experiment=True, **change)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_shard_copied_in_from_another_experiment_is_not_joined(tmp_path):
    for name, lr in (("ours", 0.05), ("theirs", 0.06)):
        sweep({"width": [2]}, tmp_path / name, lr=lr, members=2)
    sweep({"width": [2]}, tmp_path / "theirs", lr=0.06, members=3)
    shutil.copy(next(tmp_path.glob("theirs/runs/*.2-3.*")), tmp_path / "ours/runs")
    with pytest.raises(ValueError, match="have other settings"):
        bvd.load_sweep(tmp_path / "ours").run(width=2)


@pytest.mark.parametrize("stored", [False, True])
def test_an_error_in_a_custom_fit_names_the_member_and_costs_only_its_grid_point(stored, tmp_path):
    def learner(a):
        return bvd.Custom(lambda dataset, seed, device: nn.Linear(6, 3 // a))

    with pytest.warns(UserWarning, match=r"a=0 failed: member 0: fit raised ZeroDivisionError.*test_folder\.py, line"):
        result = quick(tmp_path if stored else None, [0, 1], learner)
    assert [point for point, _ in result.failed] == [{"a": 0}]
    assert result.run(a=1).members == 4


def test_a_folder_that_is_moved_during_a_sweep_is_named_and_can_be_resumed(tmp_path):
    def moving(a):
        if a == 2 and any(tmp_path.glob("old/runs/*")):
            (tmp_path / "old").rename(tmp_path / "new")
        return bvd.LeastSquares()

    with pytest.raises(FileNotFoundError, match="old was moved or deleted"):
        quick(tmp_path / "old", [1, 2, 3], moving)
    assert len(quick(tmp_path / "new", [1, 2, 3]).table("squared")) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names of any bytes")
def test_names_that_are_not_utf_8(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    quick(tmp_path / name, [1])
    assert len(bvd.load_sweep(tmp_path / name).table("squared")) == 1


def test_the_order_of_the_longest_grid_is_kept_and_the_shards_alone_can_be_read(tmp_path):
    quick(tmp_path, ["b"])
    quick(tmp_path, ["c", "b", "a"])
    assert [point["a"] for point in bvd.load_sweep(tmp_path).points] == ["c", "b", "a"]
    shutil.rmtree(tmp_path / "grids")
    assert sorted(bvd.load_sweep(tmp_path).table("squared").a) == ["a", "b", "c"]


@pytest.mark.slow
def test_listings_and_the_size_of_a_shard_do_not_grow_with_the_grid(tmp_path, monkeypatch):
    listings, glob = Counter(), Path.glob
    monkeypatch.setattr("bvd_torch.sweeps.folder._LISTING_SHARE", 1e-12)
    monkeypatch.setattr(Path, "glob", lambda path, pattern: listings.update([path]) or glob(path, pattern))
    for count in (2, 12):
        quick(tmp_path / str(count), list(range(count)))
    assert listings[tmp_path / "2/runs"] == listings[tmp_path / "12/runs"] > 0
    assert len({path.stat().st_size for path in tmp_path.glob("*/runs/a=1.*")}) == 1


def test_a_lock_has_one_holder_whose_note_others_read(tmp_path):
    ours, theirs = TaskLocks(tmp_path), TaskLocks(tmp_path)
    assert ours.acquire("shard", {"by": "us"}) == (True, [])
    assert theirs.acquire("shard", {}) == (False, [{"by": "us"}])
    ours.close()
    assert theirs.acquire("shard", {}) == (True, [])
    theirs.close()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_no_open_file_is_removed_or_replaced_as_windows_forbids_it(tmp_path, monkeypatch):
    violations = []

    def refusing(real):
        def call(*paths, **options):
            open_files = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
            violations.extend(path for path in paths if os.path.realpath(path) in open_files)
            return real(*paths, **options)

        return call

    (tmp_path / "locks").mkdir()
    (tmp_path / "locks/of-a-dead-process.lock").touch()
    for name in ("unlink", "replace"):
        monkeypatch.setattr(Path, name, refusing(getattr(Path, name)))
    quick(tmp_path, [1, 2])
    assert violations == []
    assert not list(tmp_path.glob("locks/*.*"))


@pytest.mark.parametrize("error", [NotImplementedError(), OSError(errno.ENOLCK, "No locks available")])
def test_a_file_system_without_locks(error, tmp_path, monkeypatch):
    def acquire(*_, **__):
        raise error

    monkeypatch.setattr(filelock.FileLock, "acquire", acquire)
    assert len(quick(tmp_path, [1, 2]).table("squared")) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_no_marker_file_blocks_a_sweep_where_flock_is_missing(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    assert TaskLocks(tmp_path).acquire("shard", {})[0]  # and is killed
    assert TaskLocks(tmp_path).acquire("shard", {})[0]


def test_sizing_work_for_a_gpu_does_not_use_the_current_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: pytest.fail("the current GPU was used"))
    assert net64()._workload(DATA, 27, cuda=True).together > 1
