"""Real processes that are killed, stopped or set to work on one folder; and folders that are damaged."""

import errno
import itertools
import os
import shutil
import signal
import sys
import time
import warnings

import pytest
import torch

import bvd_torch as bvd
from bvd_torch.results import storage
from bvd_torch.sweeps import locks
from tests.sweeps import job
from tests.sweeps.job import assert_whole, until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.fixture
def start():
    context, started = job.forkserver(), []

    def run(out, target=job.sweep, **options):
        started.append(context.Process(target=target, args=(out,), kwargs=options))
        started[-1].start()
        return started[-1]

    yield run
    for process in started:
        process.kill()


def finish(process):
    process.join(120)
    return process.exitcode


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    job.sweep(out := tmp_path_factory.mktemp("finished"))
    return out


def assert_as_if_unbroken(out, finished):
    assert_whole(bvd.load_sweep(out))
    assert (out / "results.csv").read_bytes() == (finished / "results.csv").read_bytes()
    assert not [*out.glob("partial/*.safetensors"), *out.glob("locks/*.lock")]


@pytest.mark.slow
def test_sigkill_within_the_writing_of_each_kind_of_file(start, finished, tmp_path):
    counts = itertools.chain([1, 2], itertools.cycle([7, 8]))  # a run's first two are for its grid
    for killed, count in enumerate(counts):
        if (status := finish(start(tmp_path, job.sweep_until_sync, count=count))) == 0:
            break
        assert status == -signal.SIGKILL
        assert killed < 40  # or the runs get no further
    assert killed >= 10
    assert_as_if_unbroken(tmp_path, finished)


@pytest.mark.slow
def test_sigkill_at_any_moment(start, finished, tmp_path):
    timed = start(tmp_path / "timed", save_every=0)  # which waits for the fork server
    began = time.monotonic()
    assert finish(timed) == 0
    whole, killed = time.monotonic() - began, 0
    for number in range(8):
        out = tmp_path / str(number)
        for share in ((number + 0.5) / 8, 0.1, 0.23):  # the run that goes on is killed too
            process = start(out, save_every=0)
            time.sleep(share * whole)
            process.kill()
            killed += finish(process) == -signal.SIGKILL
        job.sweep(out)
        assert_as_if_unbroken(out, finished)
    assert killed >= 8


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 1)])
def test_a_signal_saves_the_training_and_no_step_is_taken_twice(number, status, start, tmp_path):
    log = tmp_path / "steps"
    assert finish(start(tmp_path / "out", log=log, at_step=(job.MID_EPOCH, int(number)))) == status
    assert len(log.read_text()) == job.MID_EPOCH
    assert len(list(tmp_path.glob("out/partial/*"))) == 1
    assert_whole(job.sweep(tmp_path / "out", log=log))
    assert len(log.read_text()) == job.STEPS


@pytest.mark.slow
def test_two_processes_share_the_work(start, tmp_path):
    processes = [start(tmp_path / "out", log=tmp_path / "steps") for _ in range(2)]
    assert [finish(process) for process in processes] == [0, 0]
    assert_whole(bvd.load_sweep(tmp_path / "out"))
    assert len((tmp_path / "steps").read_text()) == job.STEPS


@pytest.mark.slow
def test_a_frozen_process_is_passed_over_and_other_settings_are_refused(start, tmp_path, monkeypatch):
    log, out = tmp_path / "steps", tmp_path / "out"
    frozen = start(out, log=log, at_step=(1, int(signal.SIGSTOP)))
    until(lambda: log.exists() and log.read_text())
    with pytest.raises(ValueError, match="seed was 0 and is now 1"):
        job.sweep(out, seed=1)
    monkeypatch.setattr(locks, "STALE_SECONDS", 0.2)
    assert_whole(job.sweep(out))
    os.kill(frozen.pid, signal.SIGCONT)
    assert finish(frozen) == 0
    assert_whole(bvd.load_sweep(out))


def flipped(at):
    return lambda content: content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]


@pytest.mark.slow
@pytest.mark.parametrize("harm", [lambda c: c[:-10], lambda c: b"", flipped(-5), flipped(0), flipped(400)])
def test_a_damaged_shard_is_named_and_it_alone_is_trained_again(harm, finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    path = next(tmp_path.glob("runs/width=3.*.2-4.*"))
    path.write_bytes(harm(path.read_bytes()))
    with warnings.catch_warnings(action="error"), pytest.raises((ValueError, UserWarning), match=path.name):
        bvd.load_sweep(tmp_path).table("squared")
    with pytest.warns(UserWarning, match=f"{path.name} is damaged"):
        assert_whole(job.sweep(tmp_path, log=tmp_path / "steps"))
    assert len((tmp_path / "steps").read_text()) == job.STEPS // 4


@pytest.mark.slow
def test_a_damaged_state_is_named_and_its_block_starts_again(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        job.sweep(tmp_path, log=tmp_path / "steps", at_step=(job.MID_EPOCH, signal.SIGINT))
    (path,) = tmp_path.glob("partial/*")
    path.write_bytes(flipped(-5)(path.read_bytes()))
    with pytest.warns(UserWarning, match=f"{path.name} is damaged"):
        assert_whole(job.sweep(tmp_path))


@pytest.mark.slow
def test_a_full_disk_is_named_and_what_was_stored_is_kept(tmp_path, monkeypatch):
    def sync(descriptor):
        if list(tmp_path.glob("runs/width=2.*.2-4.*")) and list(tmp_path.glob("runs/.*.tmp")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"cannot write .*runs/width=3.*No space left"):
        patch.setattr(os, "fsync", sync)
        job.sweep(tmp_path)
    assert len(list(tmp_path.glob("runs/*"))) == 2
    assert_whole(job.sweep(tmp_path, log=tmp_path / "steps"))
    assert len((tmp_path / "steps").read_text()) == job.STEPS // 2


def test_a_newer_format_is_refused_and_left_alone(finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    path = next(tmp_path.glob("runs/*"))
    tensors, metadata = storage.load(path)
    storage.save(path, tensors, metadata | {"format": 4})
    for call in (job.sweep, bvd.load_sweep):
        with pytest.raises(ValueError, match="format version 4, but this release reads up to 3; upgrade"):
            call(tmp_path)
    assert len(list(tmp_path.glob("runs/*.safetensors"))) == 4


def test_predictions_that_cannot_fit_are_refused_before_training(tmp_path, monkeypatch):
    data = bvd.Data(torch.zeros(4, 1), [0, 1, 0, 1], torch.zeros(10_000, 1), [0] * 10_000)
    with pytest.raises(ValueError, match=r"1,000,000,000 members .* would need 160.1 TB of memory"):
        bvd.sweep(lambda n: (bvd.KNN(1), data, bvd.Fixed(n)), {"n": [2, 10**9]}, out=tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 100}))
    with pytest.raises(ValueError, match=r"predictions would need .* whose disk has"):
        job.sweep(tmp_path)
    assert not list(tmp_path.iterdir())
