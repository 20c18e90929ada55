"""The cache of compiled code, and the kernel among other processes and threads."""

import functools
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numba
import numpy as np
import pytest
import torch
from numba.core import caching

from bvd_torch.fused.cpu import compiler, values
from bvd_torch.fused.cpu.values import lanes
from bvd_torch.fused.kernel import for_each_member
from tests.fused.test_cpu_kernel import kernel_of, one_step

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")


def add_lanes(_, numbers):
    numbers[0] = numbers[0] + lanes()


def load_and_run(vector_bytes):
    """The lanes, and whether the code came from the disk."""
    numbers, chosen = np.zeros(1, np.int64), values.Target(4, vector_bytes, 16)
    with mock.patch.object(compiler, "compiled", functools.cache(compiler.compiled.__wrapped__)):
        compiler.call_now(add_lanes, chosen, numbers)
        return numbers[0], bool(compiler.compiled(add_lanes, compiler.flatten((numbers,), []), chosen).cache_hits)


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


@needs_fork
@pytest.mark.slow
def test_processes_that_compile_at_once_leave_each_variant_its_own_code(cache):
    assert load_and_run(64) == (16, False)  # which also spares each child the loading of Numba
    with multiprocessing.get_context("fork").Pool(4) as pool:
        found = pool.map_async(load_and_run, [16, 32, 16, 32], chunksize=1).get(60)
    assert [count for count, _ in found] == [4, 8, 4, 8]
    assert [load_and_run(size) for size in (16, 32)] == [(4, True), (8, True)]


@pytest.mark.slow
def test_changed_sources_and_damaged_files_are_compiled_again(cache, monkeypatch):
    assert [load_and_run(16) for _ in range(2)] == [(4, False), (4, True)]
    for pattern in ("*.nbc", "*.nbi"):
        (file,) = cache.rglob(pattern)
        file.write_bytes(file.read_bytes()[:100])
        assert [load_and_run(16) for _ in range(2)] == [(4, False), (4, True)]

    read = compiler.Path.read_bytes
    monkeypatch.setattr(compiler.Path, "read_bytes", lambda path: read(path) + b"#" * (path.name == "pooling.py"))
    monkeypatch.setattr(compiler, "_sources", compiler._sources.__wrapped__)
    assert load_and_run(16) == (4, False)


def test_it_runs_where_no_folder_can_be_written(cache, monkeypatch):
    def refuse(_):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    assert load_and_run(16) == (4, False)
    assert not list(cache.iterdir())


@pytest.mark.parametrize(
    ("triple", "features", "expected"),
    [
        ("x86_64-unknown-linux-gnu", "+avx,+avx2,+avx512f", (64, 32)),
        ("x86_64-pc-windows-msvc", "+avx,+avx2,-avx512f,-avx512fp16", (32, 16)),
        ("x86_64-unknown-linux-gnu", "", (16, 16)),
        ("arm64-apple-darwin23", "+neon", (16, 32)),
    ],
)
def test_vectors_are_sized_to_the_processor(monkeypatch, triple, features, expected):
    monkeypatch.setattr(values, "processor", lambda: (triple, "", features))
    assert values.vector_registers() == expected


def losses_of(x):
    kernel = kernel_of(torch.tanh, x, len(x), members=2)
    return [kernel.run(one_step(torch.arange(len(x)), step, members=2)).tolist() for step in range(20)]


@needs_fork
@pytest.mark.slow
def test_it_runs_from_several_threads_and_after_a_fork(threads):
    threads(2)
    x = torch.randn(11, 5)
    expected = losses_of(x)
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(losses_of, [x] * 3)) == [expected] * 3
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(losses_of(x) != expected))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_an_interrupt_stops_the_members_that_wait(threads):
    threads(1)
    started = []

    def work(member, _):
        started.append(member)
        if member == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        for_each_member(range(9), work)
    assert started == [0, 1, 2]
