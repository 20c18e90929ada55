from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.filterwarnings("default::UserWarning")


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
def test_a_flag_without_effect_is_warned_of_before_training(flags, warned, bvd_command, monkeypatch):
    def stop(*_, **__):
        raise ValueError("training would start")

    monkeypatch.setattr("bvd_torch.cli.sweep.sweep", stop)
    np.savez("i.npz", x=np.zeros((40, 1, 8, 8), "f"), y=np.arange(40) % 2)
    Path("nets.py").write_text("def flat(width): ...\ndef deep(width, depth): ...")
    err = bvd_command(f"sweep --data i.npz --pool 20 --device cpu --out out {flags}", 1)[1]
    found = [line.split(" has no effect")[0] for line in err.splitlines() if "warning" in line]
    assert found == ([f"bvd: warning: {warned}"] if warned else []) and "training would start" in err
