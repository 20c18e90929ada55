"""What the package assumes of control groups, file systems and torch's default device."""

import ast
import errno
import os
import stat
from pathlib import Path

import pytest
import torch

import bvd_torch as bvd
from bvd_torch._utils.atomic import write_atomically
from bvd_torch._utils.limits import cgroup_limits
from tests.support import blobs, mixed_table, small_mlp


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/slurm/job/step", {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": "8", "memory.max": "64"}),
        ("3:cpu,cpuacct:/other\n2:memory:/slurm/job", {"memory/slurm/job/memory.limit_in_bytes": "8"}),
        ("2:memory:/docker/not-mounted-here", {"memory/memory.limit_in_bytes": "8"}),
    ],
)
def test_the_least_limit_along_the_control_group_counts(groups, files, tmp_path):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert min(cgroup_limits(tmp_path)) == 8


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EBADF])
def test_a_folder_that_cannot_be_synced_is_still_written_to(code, tmp_path, monkeypatch):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", sync)
    write_atomically(tmp_path / "file", b"whole")
    assert (tmp_path / "file").read_bytes() == b"whole"


def test_every_new_tensor_names_its_device():
    """After ``torch.set_default_device("cuda")``, one that does not is not on the host."""
    factories = {"tensor", "as_tensor", "zeros", "ones", "empty", "full", "arange", "eye", "linspace", "logspace"}
    factories |= {"rand", "randn", "randint", "randperm", "empty_strided", "triu_indices", "tril_indices"}
    calls = [
        (path.name, node)
        for path in Path(bvd.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func).removeprefix("torch.") in factories
        if isinstance(node.func, ast.Attribute)
    ]
    assert [(name, call.lineno) for name, call in calls if not {"device", None} & {k.arg for k in call.keywords}] == []


@pytest.mark.slow
@pytest.mark.cuda
def test_a_sweep_resumes_when_the_default_device_is_a_gpu(tmp_path):
    tensors = blobs()

    def setup(kind):
        if kind == "table":
            return bvd.KNN(3), bvd.Data.split(*mixed_table(), pool=60), bvd.Disjoint(6, stratify=True)
        return bvd.Net(small_mlp, epochs=1, engine="loop"), tensors, bvd.Disjoint(6, stratify=True)

    with torch.device("cuda"):
        for _ in range(2):
            result = bvd.sweep(setup, {"kind": ["table", "net"]}, out=tmp_path, progress=False, predict_pool=True)
        assert result.run(kind="net").outputs.device.type == "cpu"
        assert result.table("zero_one").bias_stderr.notna().all()
