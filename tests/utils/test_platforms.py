"""What the package assumes of control groups and file systems."""

import errno
import os
import stat

import pytest

from bvd_torch._utils.atomic import write_atomically
from bvd_torch._utils.limits import cgroup_limits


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
