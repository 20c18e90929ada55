"""A run's file: what comes back, and what is refused."""

import hashlib
import json
import os

import pytest
import safetensors.torch
import torch

import bvd_torch as bvd
from bvd_torch.results import storage
from tests.support import blobs, measure, net64


@pytest.fixture
def path(tmp_path):
    measure(bvd.KNN(1)).save(tmp_path / "run.safetensors")
    return tmp_path / "run.safetensors"


def test_a_run_comes_back_whole(tmp_path):
    data = blobs()
    named = bvd.Data(data.x, ["=é<"[y] for y in data.y], data.x_eval, ["="] * 20, expected=torch.ones(20, 3) / 3)
    run = measure(net64(checkpoints=[1]), named, bvd.Disjoint(4, 27))
    run.save(tmp_path / "new" / "run")
    back = bvd.Run.load(tmp_path / "new" / "run")
    for name, value in vars(run).items():
        found = getattr(back, name)
        if name == "_pool":
            found, value = vars(found), vars(value)
        assert torch.equal(found, value) if isinstance(value, torch.Tensor) else found == value, name
    assert back.epochs == (1, 3)
    assert torch.equal(back.at(1).outputs, run.at(1).outputs)


def test_the_file_follows_the_umask_and_leaves_nothing_beside_it(path):
    mask = os.umask(0)
    os.umask(mask)
    assert path.stat().st_mode & 0o777 == 0o666 & ~mask
    assert list(path.parent.iterdir()) == [path]


def test_any_flipped_bit_or_lost_end_is_named(path):
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 23)]
    for content in [*flipped, whole[:-1], whole[:100], b""]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"run\.safetensors"):
            bvd.Run.load(path)


def write_version(path, version):
    """A file without tensors, as docs/format.md describes it."""
    record = {"format": version, "tensors": {}}
    record["checksum"] = hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
    path.write_bytes(safetensors.torch.save({}, {"bvd_torch": json.dumps(record)}))


def test_a_newer_format_is_refused(tmp_path):
    write_version(tmp_path / "run", 4)
    with pytest.raises(ValueError, match=r"format version 4.*upgrade"):
        bvd.Run.load(tmp_path / "run")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_version_is_read_and_a_flipped_bit_in_it_is_damage(version, tmp_path):
    write_version(path := tmp_path / "run", version)
    assert storage.load(path)[1]["format"] == version
    path.write_bytes(path.read_bytes().replace(b'format\\": %d' % version, b'format\\": %d' % (version ^ 4)))
    with pytest.raises(storage.Damaged):
        storage.load(path)


def test_a_folder_is_no_run(tmp_path):
    with pytest.raises(IsADirectoryError, match="load_sweep"):
        bvd.Run.load(tmp_path)


def test_a_full_disk_keeps_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"run\.safetensors: No space"):
        measure(bvd.KNN(1), seed=1).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
