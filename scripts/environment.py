"""Finds, or makes and fills, the interpreter that the scripts beside this file run in.

It uses the standard library alone, and syntax old enough to tell an old Python that it is too old.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
# Present from the start of an install to its end, so that one that was cut short is known.
UNFINISHED = VENV / "bvd-install-unfinished"


def interpreter(*, dev: bool) -> str:
    """The one that ``BVD_PYTHON`` names, as it is; or that of ``.venv``, installed if need be."""
    return _named_python() or _venv_python(dev)


def run(arguments: list[str], *, dev: bool = False, cwd: Path | None = None) -> NoReturn:
    """Become ``python ARGUMENTS``, with this checkout's package first on the path."""
    python = interpreter(dev=dev)
    if cwd is not None:
        os.chdir(cwd)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    os.execv(python, [python, "-P", *arguments])


def _named_python() -> str | None:
    name = os.environ.get("BVD_PYTHON")
    if not name:
        return None
    found = shutil.which(os.path.expanduser(name))
    if found is None:
        sys.exit(f"error: BVD_PYTHON must name a Python interpreter, but {name!r} is not a program")
    return os.path.abspath(found)


def _venv_python(dev: bool) -> str:
    python = VENV / "bin" / "python"
    if not _is_ready(python, dev):
        import fcntl

        with open(ROOT / ".venv.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # a second script waits here; a dead one holds nothing
            if not _is_ready(python, dev):
                _install(python, dev, lock.fileno())
    return str(python)


def _stamp(dev: bool) -> Path:
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + os.fsencode(ROOT)).hexdigest()[:16]
    return VENV / f"bvd-installed-{'dev' if dev else 'run'}-{wanted}"


def _is_ready(python: Path, dev: bool) -> bool:
    return python.exists() and not UNFINISHED.exists() and (_stamp(True).exists() or _stamp(dev).exists())


def _install(python: Path, dev: bool, lock: int) -> None:
    def call(*command: str) -> None:
        # pip holds the lock too, in case it outlives this process.
        if subprocess.call(command, stdout=sys.stderr, cwd=ROOT, pass_fds=[lock]):
            sys.exit(f"error: {' '.join(command)} failed; once the cause above is mended, run this again")

    # pip takes a half-written package for a whole one, so an unfinished install starts afresh.
    fresh = UNFINISHED.exists() or not python.exists() or not (VENV / "bin" / "pip").exists()
    base = _recent_python() if fresh else None
    print(f"Installing into {VENV}. With torch, this takes minutes the first time.", file=sys.stderr)
    try:
        VENV.mkdir(exist_ok=True)
        UNFINISHED.touch()
        for stamp in VENV.glob("bvd-installed-*"):
            stamp.unlink()
        if base is not None:
            for folder in ("bin", "lib"):
                shutil.rmtree(VENV / folder, ignore_errors=True)
            call(base, "-m", "venv", str(VENV))
        call(str(python), "-m", "pip", "install", "--editable", ".[dev]" if dev else ".[cluster]")
    except KeyboardInterrupt:
        sys.exit("interrupted; run this again to repair the install")
    _stamp(dev).touch()
    UNFINISHED.unlink()


def _recent_python() -> str:
    if sys.version_info >= (3, 11):  # noqa: UP036
        return os.path.realpath(sys.executable)  # not a link inside the environment that is being replaced
    for minor in range(11, 20):
        found = shutil.which(f"python3.{minor}")
        if found and subprocess.call([found, "-c", ""], stderr=subprocess.DEVNULL) == 0:
            return found
    sys.exit(f"error: bvd_torch needs Python 3.11 or later, but python3 is {sys.version.split()[0]}")
