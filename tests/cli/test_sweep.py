import os
import re
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import bvd_torch as bvd
from tests.support import assert_same, blobs, measure, mixed_table

SMALL = "--data digits --members 3 --size 40 --epochs 2 --out out"
NET = """
from torch import nn

def tower(width, inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))
"""


@pytest.mark.slow
def test_flags_give_what_the_library_does_and_a_list_is_an_axis(bvd_command):
    flags = "--width 2,4 --lr 0.1,0.01 --optimizer sgd --plan bootstrap --label-noise 0.2 --batch-size 16 --seed 3"
    out, err = bvd_command(f"sweep {SMALL} {flags}")
    assert out.split()[:2] == ["width", "lr"]
    assert "left" in err
    assert "1,797 rows" in err
    assert "left" not in out
    sgd = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
    net = bvd.Net(partial(bvd.models.mlp, 64, [4], 10), epochs=2, batch_size=16, optimizer=sgd)
    expected = measure(net, bvd.datasets.digits(), bvd.Bootstrap(3, 40, label_noise=0.2), seed=3)
    assert_same(bvd.load_sweep("out").run(width=4, lr=0.01), expected, tolerance=0)

    bvd_command("report out --definition domingos --out figures")
    table = pd.read_csv("figures/table.csv")
    assert table.bias.iloc[-1] == pytest.approx(float(expected.zero_one(definition="domingos").bias))
    assert all(Path(f"figures/{name}.pdf").read_bytes().startswith(b"%PDF") for name in ("figure", "heat_map"))
    page = Path("figures/report.html").read_text()
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 3
    assert "Bootstrap" in page
    assert torch.__version__ in page


@pytest.mark.slow
def test_the_suspect_rows_of_a_users_table(bvd_command):
    x = np.random.default_rng(0).normal(size=90)
    x += 3 * np.sign(x)
    kind = np.where((x > 0) != (np.arange(90) == 17), "up", "down")
    pd.DataFrame({"name": [f"person {n}" for n in range(90)], "note": "=1+1", "x": x, "kind": kind}).to_csv(
        "t.csv", index=False
    )
    flags = "--drop name,note --keep note --out-of-bag --predict-pool --keep-modules --width 4 --members 9 --lr 0.05"
    bvd_command(f"sweep --data t.csv --target kind {flags} --epochs 10 --out out")
    first = pd.read_csv("out/report/suspect_rows.csv").iloc[0]
    assert (first.row, first.note) == (17, "'=1+1")
    assert not any(b"person" in path.read_bytes() for path in Path("out").rglob("*.*"))
    run = bvd.load_sweep("out", model=lambda width: bvd.models.mlp(1, [width], 2)).run(width=4)
    assert len(run.modules) == 9


@pytest.mark.slow
def test_the_flags_of_a_recipe(bvd_command):
    images = blobs((1, 4, 4))
    np.savez("d.npz", x=images.x.float(), y=images.y)
    flags = "--augment --cutout 2 --cutmix 0,1 --ema 0.9 --warmup 0.2 --label-smoothing 0.1 --steps 6 --checkpoints 3"
    line = "sweep --data d.npz --pool 40 --width 3 --members 2 --batch-size 8 --out out"
    bvd_command(f"{line} {flags}")
    net = bvd.Net(
        partial(bvd.models.mlp, 16, [3], 3),
        steps=6,
        batch_size=8,
        augment=[bvd.CropFlip(), bvd.Cutout(2)],
        mix=bvd.CutMix(),
        ema=0.9,
        scheduler=bvd.WarmupCosine(0.2),
        loss=torch.nn.CrossEntropyLoss(label_smoothing=0.1),
        checkpoints=[3],
    )
    expected = measure(net, bvd.datasets.npz("d.npz", pool=40), bvd.Disjoint(2))
    run = bvd.load_sweep("out").run(width=3, cutmix=1)
    assert torch.equal(run.outputs, expected.outputs)
    assert torch.equal(run.at(3).outputs, expected.at(3).outputs)
    assert not set(run.rows[0].tolist()) & set(run.rows[1].tolist())
    assert "--plan subsample" in bvd_command(f"{line} --size 21", 1)[1]
    assert "not both" in bvd_command(f"{line} --mixup 1 --cutmix 1", 1)[1]


@pytest.mark.filterwarnings("default:.*same experiment")
@pytest.mark.slow
def test_a_users_table_and_function_and_what_counts_as_a_change(bvd_command):
    x, _ = mixed_table()
    x.assign(price=(200_000 + 30_000 * x.u.fillna(0) + np.arange(80)).astype(int)).to_csv("houses.csv", index=False)
    line = "sweep --data houses.csv --target price --width 8 --members 3 --lr 0.03 --out out --model"
    Path("a.py").write_text(NET)
    assert "regression" in bvd_command(f"{line} a.py:tower")[1]
    run = bvd.load_sweep("out").run(width=8)
    assert run.squared().loss < 0.5 * run.target.var()
    assert run.engine == "stacked"
    Path("moved.py").write_text(f"# a comment\n\n{NET}")
    assert "left" not in bvd_command(f"{line} moved.py:tower")[1]
    Path("other.py").write_text(NET.replace("Tanh", "ReLU"))
    assert "other settings" in bvd_command(f"{line} other.py:tower", 1)[1]
    assert "lr was 0.03 and is now 0.02" in bvd_command(f"{line} a.py:tower --lr 0.02", 1)[1]
    assert "keeps its results as the same experiment" in bvd_command(f"{line} other.py:tower --same-experiment")[1]


@pytest.mark.slow
def test_images_with_checkpoints_and_a_seed_axis(bvd_command):
    np.savez("images.npz", x=np.random.default_rng(0).integers(256, size=(30, 1, 8, 8), dtype=np.uint8), y=[0, 1] * 15)
    flags = "--model cnn --augment --width 1 --members 2 --epochs 2 --checkpoints 1 --seed 0,1"
    bvd_command(f"sweep --data images.npz --pool 20 {flags} --out out")
    table = pd.read_csv("out/report/table.csv")
    assert table[["seed", "epoch"]].values.tolist() == [[0, 1], [0, 2], [1, 1], [1, 2]]
    assert bvd.load_sweep("out").run(width=1, seed=1).seed == 1


@pytest.mark.slow
def test_a_point_that_diverges_fails_the_command_and_the_others_are_reported_with_their_engine(bvd_command):
    Path("a.py").write_text(NET.replace("nn.Tanh()", "nn.RReLU()"))  # which cannot be stacked
    flags = "--model a.py:tower --width 8 --optimizer sgd --train-loss squared --lr 0.01,1e30"
    out, err = bvd_command(f"sweep {SMALL} {flags}", 1)
    assert "±" in out
    assert "width=8, lr=1e+30 failed" in err.splitlines()[-1]
    assert "diverged" in err.splitlines()[-1]
    assert "Engine 'loop' trained 1 of 2 grid point(s)" in err
    assert "\n  not 'stacked': " in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"sweep {SMALL} --size 40,5000", "pool of 1000 rows, but is 5000"),
        (f"sweep {SMALL} --members 1", "at least 2"),
        (f"sweep {SMALL} --model cnn", "needs images"),
        (f"sweep {SMALL} --model big", "FILE.py:FUNCTION, not 'big'"),
        (f"sweep {SMALL} --model gone.py:f", "gone.py"),
        (f"sweep {SMALL} --target y", "--target does not apply"),
        (f"sweep {SMALL} --momentum 0.5", "applies to --optimizer sgd"),
        (f"sweep {SMALL} --patience 3", "--patience applies only with --stop early"),
        (f"sweep {SMALL} --steps 5", "one of --epochs and --steps"),
        (f"sweep {SMALL} --label-smoothing 0.1 --train-loss squared", "applies to the cross-entropy of logits"),
        (f"sweep {SMALL} --members 1000000000", "would need"),
        (f"sweep {SMALL} --workers 0", "--workers must be"),
        ("sweep --data gone.csv --out out", "no file gone.csv"),
        ("report out", "no folder"),
        ("report . --loss squared --soft", "--soft applies to --loss zero-one"),
    ],
)
def test_bad_input_ends_in_one_line_and_writes_nothing(line, message, bvd_command):
    out, err = bvd_command(line, 1)
    assert out == ""
    assert message in err.splitlines()[-1]
    assert not Path("out").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
def test_ctrl_c_with_workers_saves_and_ends_without_a_traceback(tmp_path):
    flags = "--width 2 --members 2 --epochs 1000000 --save-every 0.2 --workers 1 --device cpu --engine loop"
    command = [sys.executable, "-m", "bvd_torch", "sweep", "--data", "digits", *flags.split(), "--out", tmp_path]
    root = Path(bvd.__file__).parents[1]
    with subprocess.Popen(command, cwd=root, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            deadline = time.monotonic() + 120
            while not list(tmp_path.glob("partial/*.safetensors")):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.05)
            os.killpg(process.pid, signal.SIGINT)
            err = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    assert "Traceback" not in err
    assert "same command" in err.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "warned"),
    [
        ("--model cnn --depth 1,5", "--depth"),
        ("--model nets.py:flat --depth=2", "--depth"),
        ("--model nets.py:deep --depth 2", None),
        ("--model cnn", None),
        ("--depth 0 --width 2,4", "--width"),
        ("--epochs 2,4 --checkpoints 3,4,50", "--checkpoints 50"),
        ("--batch-size 4,10,64", "--batch-size 64"),
        ("--precision tf32", "--precision tf32"),
        ("--root here", "--root"),
    ],
)
@pytest.mark.filterwarnings("default::UserWarning")
def test_a_flag_without_effect_is_warned_of_before_training(flags, warned, bvd_command):
    np.savez("i.npz", x=np.zeros((40, 1, 8, 8), "f"), y=np.arange(40) % 2)
    Path("nets.py").write_text("def flat(width): ...\ndef deep(width, depth): ...")
    Path("out").touch()  # the sweep refuses this for a folder, and so ends as it starts
    err = bvd_command(f"sweep --data i.npz --pool 20 --device cpu --out out {flags}", 1)[1]
    found = [line.split(" has no effect")[0] for line in err.splitlines() if "warning" in line]
    assert found == ([f"bvd: warning: {warned}"] if warned else [])
    assert "is a file" in err
