"""The commands and their flags. Nothing here imports torch, so that help and usage errors are quick."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from .._utils.choices import DEFAULT_LOSSES, DEFINITIONS, LOSSES
from .._version import __version__

# The numeric flags of a sweep, each with its type, least value, default and help.
NUMBERS: dict[str, tuple[type, float, Any, str]] = {
    "width": (int, 1, "2,4,8,16,32,64,128", "always an axis (default: %(default)s)"),
    "depth": (int, 0, "1", "hidden layers of mlp (default: 1)"),
    "members": (int, 1, "20", "models trained at each point (default: 20)"),
    "size": (int, 1, None, "rows for each member (default: half the pool; a third out of bag; all for bootstrap)"),
    "label_noise": (float, 0, "0", "the probability of a wrong class, or the std of noise on a value (default: 0)"),
    "epochs": (int, 1, "100", "(default: 100)"),
    "steps": (int, 1, None, "in place of --epochs; --checkpoints then counts steps"),
    "batch_size": (int, 1, "128", "(default: 128)"),
    "lr": (float, 0, None, "learning rate (default: 0.001, or 0.01 for sgd)"),
    "momentum": (float, 0, None, "for sgd (default: 0.9)"),
    "weight_decay": (float, 0, None, "(default: the optimizer's own)"),
    "clip_norm": (float, 0, None, "the largest norm of a member's gradient"),
    "warmup": (float, 0, None, "warm up over this share of the steps, such as 0.05 or 0, then decay by a cosine"),
    "label_smoothing": (float, 0, None, "of the cross-entropy, such as 0.1"),
    "mixup": (float, 0, None, "Mixup's alpha, such as 0.4; 0 is none"),
    "cutmix": (float, 0, None, "CutMix's alpha, such as 1; 0 is none"),
    "cutout": (int, 0, None, "the side of the square to erase from each image, in pixels; 0 is none"),
    "ema": (float, 0, None, "predict with a moving average of the weights of this decay, such as 0.999; 0 is none"),
    "validation": (float, 0, None, "for --stop early, the fraction of a member's rows to hold out (default: 0.1)"),
    "patience": (int, 1, None, "for --stop early, the epochs to wait for a lower validation loss (default: 10)"),
    "seed": (int, 0, "0", "(default: 0)"),
}


class _Parser(argparse.ArgumentParser):
    """Reports wrong usage in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _numbers(kind: type, least: float, *, listed: bool = False) -> Callable[[str], Any]:
    """Return a parser of numbers. A comma makes a list, even of one value."""

    def read(text: str) -> Any:
        try:
            values = [kind(part) for part in text.removesuffix(",").split(",")]
        except ValueError:
            values = []
        if not values or not all(least <= value < math.inf for value in values):
            what = "whole numbers" if kind is int else "numbers"
            raise argparse.ArgumentTypeError(f"must be {what} of at least {least}, with commas between, not {text!r}")
        return values if listed or "," in text else values[0]

    return read


def _axis(text: str) -> int | None:
    if text.lower() != "none" and not text.removeprefix("-").isdecimal():
        raise argparse.ArgumentTypeError(f"must be an axis or 'none', not {text!r}")
    return None if text.lower() == "none" else int(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _add_text_flags(group: Any) -> None:
    group.add_argument("--header", action=argparse.BooleanOptionalAction, help="whether the first row names columns")
    group.add_argument("--separator", metavar="C", help="one character, or 'tab' (default: found among , ; tab |)")
    group.add_argument("--decimal", choices=[".", ","], metavar="C", help="the decimal mark, . or ,")
    group.add_argument("--encoding", metavar="NAME", help="(default: UTF-8)")
    group.add_argument("--totals", action=argparse.BooleanOptionalAction, help="whether there is a row of totals")


def _add_loss_flags(parser: argparse.ArgumentParser) -> None:
    losses = [name.replace("_", "-") for name in LOSSES]
    parser.add_argument("--loss", choices=losses, help="(default: zero-one for classes, and otherwise squared)")
    parser.add_argument("--definition", choices=DEFINITIONS, help="of zero-one loss (default: kohavi-wolpert)")
    parser.add_argument("--soft", action="store_true", help="zero-one loss of members that sample their votes")


def _add_device(group: Any) -> None:
    group.add_argument("--device", metavar="D", help="cpu, cuda or cuda:N (default: cuda where there is one)")


def _add_sweep_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the result folder")
    data = parser.add_argument_group("data")
    sources = "digits, mnist, fashion-mnist, cifar10, cifar100, mnist1d, openml:ID, or a file: CSV, TSV, ARFF, "
    data.add_argument("--data", metavar="NAME|FILE", required=True, help=f"{sources}Parquet, Excel or .npz")
    data.add_argument("--target", metavar="COLUMN", action="append", help="by name, or position from 0; -1 is the last")
    data.add_argument("--task", choices=["classification", "regression"])
    data.add_argument("--pool", metavar="N", type=int, help="rows to train on (default for a table: two thirds)")
    data.add_argument("--root", metavar="DIR", type=Path, default="~/.cache/bvd_torch", help="for downloads")
    data.add_argument("--nominal", metavar="A,B", type=_names, help="columns to take as nominal, or 'all'")
    data.add_argument("--numeric", metavar="A,B", type=_names, help="columns to take as numbers, without their unit")
    data.add_argument("--drop", metavar="A,B", type=_names, help="columns to leave out")
    data.add_argument("--keep", metavar="A,B", type=_names, help="columns to store with the results (default: none)")
    data.add_argument("--drop-unlabelled", action="store_true", default=None, help="leave out rows without a target")
    data.add_argument("--missing", metavar="A,B", type=_names, help="marks of a missing value (default: ?,NA,NaN,...)")
    data.add_argument("--sheet", metavar="NAME", help="of an Excel file")
    data.add_argument("--clusters", metavar="NAME", help="the column or array, such as a patient's id, of each cluster")
    data.add_argument("--out-of-bag", action="store_true", default=None, help="evaluate each row by the other members")
    further = "a further test set: a table like --data, or else an .npz file with x and y; may be repeated"
    data.add_argument("--eval-set", metavar="NAME=FILE", action="append", default=[], help=further)
    _add_text_flags(data)

    training = parser.add_argument_group("training")
    training.add_argument("--model", default="mlp", help="mlp (default), cnn, resnet18 or FILE.py:FUNCTION")
    plans = ["disjoint", "subsample", "bootstrap", "fixed"]
    training.add_argument("--plan", choices=plans, default="disjoint", help="(default: disjoint, which shares no rows)")
    training.add_argument("--stratify", action="store_true", help="give each member the pool's class proportions")
    training.add_argument("--indices", metavar="FILE", type=Path, help="in place of a plan: .npy, (members, size) rows")
    training.add_argument("--optimizer", choices=["adam", "adamw", "sgd"], default="adam", help="(default: adam)")
    training.add_argument("--train-loss", choices=["cross-entropy", "squared"], help="(default: by the task)")
    outputs = [name.replace("_", "-") for name in DEFAULT_LOSSES]
    training.add_argument("--output", choices=outputs, help="what the model's outputs mean (default: by the task)")
    training.add_argument("--stop", choices=["early", "interpolation"], help="end each member's training by itself")
    training.add_argument("--drop-last", action="store_true", help="leave out each epoch's short last batch")
    training.add_argument("--precision", choices=["float32", "tf32", "bfloat16"], default="float32")
    training.add_argument("--augment", action="store_true", help="crop and flip images at random")
    epochs = _numbers(int, 0, listed=True)
    training.add_argument(
        "--checkpoints", metavar="N,N", type=epochs, default=[], help="epochs or steps to predict at too"
    )
    numbers = parser.add_argument_group("numbers", "A list, such as 0.1,0.01 or just 0.1, with a comma, is an axis.")
    for name, (kind, least, default, text) in NUMBERS.items():
        read, metavar = _numbers(kind, least, listed=name == "width"), "N" if kind is int else "X"
        numbers.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, type=read, default=default, help=text)

    running = parser.add_argument_group("running")
    _add_device(running)
    running.add_argument("--engine", metavar="NAME", default="auto", help="how members are trained (default: auto)")
    running.add_argument("--block-size", metavar="N", type=int, help="members trained, and stored, together")
    running.add_argument("--save-every", metavar="SECONDS", type=float, default=180.0, help="(default: 180)")
    running.add_argument(
        "--same-experiment", action="store_true", help="keep the results in --out, though code or settings differ"
    )
    running.add_argument("--keep-modules", action="store_true", help="store the trained weights too")
    running.add_argument("--predict-pool", action="store_true", help="list the rows whose labels look wrong")
    running.add_argument("--quiet", action="store_true", help="show no progress")
    workers = running.add_mutually_exclusive_group()
    workers.add_argument("--workers", metavar="N", type=int, help="start N workers here, with a GPU each if any")
    workers.add_argument("--scheduler", metavar="ADDRESS", help="use a running Dask cluster")


def _add_report_flags(report: argparse.ArgumentParser) -> None:
    report.add_argument("folder", metavar="DIR", type=Path, help="the --out of a sweep")
    _add_loss_flags(report)
    report.add_argument("--calibrated", action="store_true", help="after a held-out temperature for each member")
    report.add_argument("--x", metavar="AXIS", help="the axis along the figure (default: width)")
    report.add_argument("--hue", metavar="AXIS", help="the axis that tells its curves apart")
    baseline = "test every grid point's difference from this one; other axes are held equal"
    report.add_argument("--baseline", metavar="AXIS=VALUE", action="append", help=baseline)
    report.add_argument("--terms", metavar="A,B", type=_names, help="to draw: loss, bias, variance, noise, train-error")
    report.add_argument("--xlabel", metavar="TEXT", help="(default: the axis's name)")
    report.add_argument("--ylabel", metavar="TEXT", help="(default: the loss's name)")
    report.add_argument("--out", metavar="DIR", type=Path, help="where to write (default: DIR/report)")


def _add_decompose_flags(decompose: argparse.ArgumentParser) -> None:
    files = ".npy, .npz, .safetensors or .pt, as (members, points[, outputs]); CSV with a row for each point and a "
    files += "column for each member; or a folder with a file for each member"
    decompose.add_argument("predictions", metavar="PREDICTIONS", type=Path, help=files)
    decompose.add_argument("target", metavar="TARGET", type=Path, help="a file with a label or value for each point")
    _add_loss_flags(decompose)
    decompose.add_argument(
        "--from-logits", action=argparse.BooleanOptionalAction, help="whether they are logits or log rates"
    )
    decompose.add_argument("--json", action="store_true", help="print one JSON object")
    decompose.add_argument("--key", metavar="NAME", help="the array, or the columns A,B, of PREDICTIONS")
    decompose.add_argument("--target-key", metavar="NAME", help="the array, or the columns A,B, of TARGET")
    decompose.add_argument("--clusters", metavar="NAME|FILE", help="a column, array or file of the points' clusters")
    decompose.add_argument("--ignore-index", metavar="N", type=int, help="the target value of points to leave out")
    decompose.add_argument("--class-dim", metavar="N|none", type=_axis, default=-1, help="of PREDICTIONS (default: -1)")
    ids = decompose.add_mutually_exclusive_group()
    ids.add_argument("--id", metavar="NAME", help="the column or array to match rows by (default: found)")
    ids.add_argument("--no-id", action="store_true", help="match rows by position")
    _add_text_flags(decompose)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse a command line. The result's ``given`` holds the flags that were typed, such as ``"--depth"``."""
    layout: dict[str, Any] = {"allow_abbrev": False, "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = _Parser(prog="bvd", description="Split a model's error into bias, variance and noise.", **layout)
    parser.add_argument("--version", action="version", version=f"bvd_torch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    examples = []

    def command(name: str, summary: str, *own: str) -> argparse.ArgumentParser:
        lines = [f"  bvd {name} {example}" for example in own]
        examples.append(lines[0])
        description, epilog = f"{summary[0].upper()}{summary[1:]}.", "\n".join(["examples:", *lines])
        added = commands.add_parser(name, help=summary, description=description, epilog=epilog, **layout)
        added.add_argument("--traceback", action="store_true", help="show where an error arose")
        return added

    demo = command("demo", "show double descent on digits", "--out runs/demo --device cpu")
    demo.add_argument("--out", metavar="DIR", type=Path, default="bvd-demo", help="result folder (default: bvd-demo)")
    _add_device(demo)

    sweep = command(
        "sweep",
        "train ensembles over a grid of settings; run it again to go on, or to add to it",
        "--data digits --width 2,4,8 --members 20 --size 500 --epochs 100 --out runs/digits",
        "--data houses.csv --target price --model nets.py:tower --lr 0.01,0.001 --out runs/houses",
    )
    _add_sweep_flags(sweep)

    report = command(
        "report",
        "write the table, figures and page of a sweep, finished or running",
        "runs/digits --loss squared",
        "runs/houses --x lr --out figures",
        "runs/houses --baseline lr=0.01",
    )
    _add_report_flags(report)

    decompose = command(
        "decompose",
        "split the error of models that were trained elsewhere",
        "logits.npy labels.npy --loss cross-entropy --json",
        "members/ labels.csv",
    )
    _add_decompose_flags(decompose)

    _add_device(command("check", "compare every engine with the plain loop on this machine", "--device cuda"))

    parser.epilog = "\n".join(["examples:", *examples])
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:  # argparse would point to the help of bvd, and not to the command's
        commands.choices[arguments.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    arguments.given = {word.partition("=")[0] for word in (sys.argv[1:] if argv is None else argv)}
    return arguments
