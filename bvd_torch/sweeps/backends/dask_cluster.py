"""A Dask cluster for the command line: one that is running, or one on this machine's loopback."""

from __future__ import annotations

import logging
import os
import signal
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from multiprocessing import resource_tracker
from typing import Any

import torch

from ..._utils.arguments import check_int, resolve_device
from .dask_worker import start_child

_LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
# By default a worker that restarts slowly is dropped for good, and repeated crashes would leave none.
_SETTINGS = {"distributed.deploy.lost-worker-timeout": "24h", "distributed.logging.distributed": "error"}


@contextmanager
def executor(address: str | None, workers: int | None, device: str | None) -> Iterator[Executor]:
    try:
        import dask
        import distributed
    except ImportError as error:
        raise ValueError(
            f"workers need Dask: install the extra 'cluster', as in pip install '.[cluster]' ({error})"
        ) from None
    with ExitStack() as stack:
        cluster: Any = address
        if address is None:
            stack.enter_context(dask.config.set(_SETTINGS))
            with _interrupts_held():
                cluster = stack.enter_context(_local(check_int(workers, "--workers"), device))
        try:
            client = stack.enter_context(distributed.Client(cluster, set_as_default=False))
        except OSError as error:
            raise OSError(f"no Dask scheduler answers at {address}: {error}") from error
        if address is None:
            client.register_plugin(_preparation())
        yield client.get_executor()


def visible_gpus(workers: int, device: str | None) -> list[str | None]:
    """Each worker's ``CUDA_VISIBLE_DEVICES``: a GPU each, in turn, unless ``device`` names one."""
    if resolve_device(device).type != "cuda" or (device is not None and torch.device(device).index is not None):
        return [None] * workers
    count = torch.cuda.device_count()
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = allowed.split(",") if allowed else list(map(str, range(count)))
    return [names[number % count] for number in range(workers)]


def _local(workers: int, device: str | None) -> Any:
    from distributed import Nanny, Scheduler, SpecCluster

    options = {**_LOOPBACK, "nthreads": 1, "memory_limit": 0, "silence_logs": logging.ERROR}
    threads = str(max(1, torch.get_num_threads() // workers))
    specs = {}
    for number, gpu in enumerate(visible_gpus(workers, device)):
        environment = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
        if gpu is not None:
            environment["CUDA_VISIBLE_DEVICES"] = gpu
        specs[number] = {"cls": Nanny, "options": options | {"env": environment}}
    scheduler = {"cls": Scheduler, "options": {**_LOOPBACK, "port": 0}}
    return SpecCluster(workers=specs, scheduler=scheduler, silence_logs=logging.CRITICAL)


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Ctrl-C reaches every process of a terminal. Workers started in here never get it, and the sweep stops them."""
    if os.name != "posix":
        yield
        return
    resource_tracker.ensure_running()  # which would lift the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _preparation() -> Any:
    from distributed import WorkerPlugin

    class Preparation(WorkerPlugin):
        def setup(self, worker: Any) -> None:
            start_child()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it to all; a worker ends with its parent

    return Preparation()
