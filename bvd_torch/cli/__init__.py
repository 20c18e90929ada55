"""The ``bvd`` command: argument parsing, and errors as one line."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .._version import __version__
from ..demo import run_demo


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="bvd", description="Split a model's error into bias, variance and noise.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"bvd_torch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo",
        help="show double descent on digits",
        description="Train ensembles of growing width on digits, print their bias and variance, and draw them.",
        epilog="example: bvd demo --out runs/demo --device cpu",
        allow_abbrev=False,
    )
    demo.add_argument(
        "--out", metavar="DIR", type=Path, default="bvd-demo", help="result folder (default: %(default)s)"
    )
    demo.add_argument("--device", metavar="D", help="cpu, cuda or cuda:N (default: cuda where there is one)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        run_demo(arguments.out.expanduser(), arguments.device)
    except BrokenPipeError:  # the reader, such as head, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError) as error:
        print(f"bvd: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("bvd: interrupted; what finished is stored, and the same command goes on from there", file=sys.stderr)
        return 130
    return 0
