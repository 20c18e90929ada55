"""The ``bvd`` command: argument parsing, and errors as one line."""

from __future__ import annotations

import importlib
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from .parser import parse

_GO_ON = "what finished is stored, and the same command goes on from there"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return its exit status."""
    arguments = parse(argv)
    advice = f"; {_GO_ON}" * (arguments.command in ("demo", "sweep"))
    earlier = signal.signal(signal.SIGTERM, _terminate)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            status: int = importlib.import_module(f"bvd_torch.cli.{arguments.command}").run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as head, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        _say(f"interrupted{advice}")
        return 130
    except _Terminated:
        _say(f"terminated{advice}")
        return 143
    except Exception as error:
        if arguments.traceback:
            raise
        _say(f"error: {_explain(error)}")
        return 1
    finally:
        signal.signal(signal.SIGTERM, earlier)


class _Terminated(BaseException):
    """The process received SIGTERM."""


def _terminate(*_: Any) -> NoReturn:
    raise _Terminated


def _say(text: str) -> None:
    print(f"bvd: {' '.join(text.splitlines())}", file=sys.stderr)


def _explain(error: Exception) -> str:
    notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
    if isinstance(error, ValueError | OSError):
        return f"{error}{notes}"
    frames = traceback.extract_tb(error.__traceback__)
    place = [f" at line {frame.lineno} of {frame.filename}" for frame in frames if "-packages" not in frame.filename]
    return f"{type(error).__name__}: {error}{''.join(place[-1:])}{notes}; --traceback shows more"
