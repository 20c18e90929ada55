"""``datasets.table`` beside ``pandas.read_csv`` on the same file: time, and the growth of peak memory."""

from __future__ import annotations

import multiprocessing
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd

import bvd_torch as bvd

from .hardware import resident_bytes

REPEATS = 5
# Rows, columns of numbers with their decimals, and columns of words. The target is one more column of words.
FILES = {
    "numbers": (30_000, 19, None, 0),
    "mixed": (50_000, 7, 2, 4),
    "large": (170_000, 19, None, 0),
}
READERS: dict[str, Callable[[Path], object]] = {
    "pandas": pd.read_csv,
    "table": lambda path: bvd.datasets.table(path, "kind"),
}


def time_tables() -> list[dict[str, Any]]:
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for name, shape in FILES.items():
            path = Path(folder) / f"{name}.csv"
            frame = _make_frame(*shape)
            frame.to_csv(path, index=False)
            frame[:100].to_csv(path.with_suffix(".head"), index=False)
            result = {"name": name, "cells": frame.size, "bytes": path.stat().st_size}
            for reader in READERS:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    result[reader] = process.submit(_measure, reader, path).result()
            results.append(result)
    return results


def _make_frame(rows: int, numeric: int, decimals: int | None, nominal: int) -> Any:
    random = np.random.default_rng(0)
    numbers = random.normal(50, 20, size=(rows, numeric))
    frame = pd.DataFrame(numbers if decimals is None else numbers.round(decimals)).add_prefix("number")
    for name in [*(f"word{column}" for column in range(nominal)), "kind"]:
        frame[name] = random.choice(["red", "green", "dark blue"], rows)
    return frame


def _measure(reader: str, path: Path) -> dict[str, float]:
    """Time a reader. Call it in a new process, so that memory which an earlier reading freed cannot hide the peak."""
    read = READERS[reader]
    read(path.with_suffix(".head"))  # for the imports
    before = resident_bytes("VmRSS")
    read(path)
    peak = resident_bytes("VmHWM") - before
    seconds = []
    for _ in range(REPEATS):
        start = time.process_time()
        read(path)
        seconds.append(time.process_time() - start)
    return {"seconds": median(seconds), "bytes": peak}


def table(results: Sequence[dict[str, Any]]) -> str:
    lines = ["| file | `read_csv`, CPU ms | `table` | `read_csv`, MB | `table` |", "|---" * 5 + "|"]
    for result in results:
        theirs = result["pandas"]
        ours = result["table"]
        lines.append(
            f"| {result['name']}: {result['cells']:,} cells, {result['bytes'] / 1e6:.0f} MB "
            f"| {1000 * theirs['seconds']:.0f} | {ours['seconds'] / theirs['seconds']:.1f}× "
            f"| {theirs['bytes'] / 1e6:.0f} | {ours['bytes'] / theirs['bytes']:.1f}× |"
        )
    return "\n".join(lines)
