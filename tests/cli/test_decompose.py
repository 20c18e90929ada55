import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import bvd_torch as bvd
from tests.support import TERMS, close, values

LOGITS = torch.randn(4, 30, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
LABELS = torch.arange(30) % 3
VOTES = pd.DataFrame(LOGITS.argmax(-1).T.numpy(), columns=list("abcd"))
WORDS = np.array(["=1+1", "<b>", "$x^"])


@pytest.fixture
def decompose(bvd_command):
    np.save("y.npy", LABELS)
    np.save("p.npy", LOGITS)

    def run(line):
        found = json.loads(bvd_command(f"decompose {line} --json")[0])
        return close([found[term] for term in TERMS])

    return run


@pytest.mark.parametrize("name", ["p.npy", "p.npz", "p.safetensors", "p.pt", "list.pt", "members"])
def test_every_binary_format(name, decompose):
    np.savez("p.npz", logits=LOGITS, other=[1])
    save_file({"any": LOGITS}, "p.safetensors")
    torch.save({"predictions": LOGITS}, "p.pt")
    torch.save(list(LOGITS), "list.pt")
    Path("members").mkdir()
    for number, member in enumerate(LOGITS):
        np.save(f"members/{number + 8}.npy", member)
    assert decompose(f"{name} y.npy") == values(bvd.zero_one(LOGITS, LABELS))


def test_each_loss_and_the_error_bars(decompose, bvd_command):
    assert decompose("p.npy y.npy --loss cross-entropy") == values(bvd.cross_entropy(LOGITS, LABELS))
    assert decompose("p.npy y.npy --from-logits") == values(bvd.squared(LOGITS, LABELS, from_logits=True))
    assert decompose("p.npy y.npy --definition webb") == values(bvd.zero_one(LOGITS, LABELS, definition="webb"))
    found, terms = json.loads(bvd_command("decompose p.npy y.npy --json")[0]), bvd.zero_one(LOGITS, LABELS)
    assert found["interval"]["bias"] == close(terms.interval().bias)
    assert bvd_command("decompose p.npy y.npy")[0].startswith(f"{terms}\nstandard errors")


@pytest.mark.parametrize(
    "text",
    [
        VOTES.to_csv(index=False),
        VOTES.to_csv(index=False, header=False, sep=";"),
        VOTES.to_csv(),
        VOTES.to_csv(index_label="ID", sep="\t"),
        "\ufeffVotes\n\n" + VOTES.to_csv(index=False, lineterminator="\r\n\r\n"),
    ],
    ids=["plain", "no header", "pandas index", "id column", "title"],
)
def test_a_csv_has_a_row_for_each_point(text, decompose):
    Path("p.csv").write_bytes(text.encode())
    pd.Series(LABELS, name="label").to_csv("y.csv", index=False)
    assert decompose("p.csv y.csv") == values(bvd.zero_one(LOGITS, LABELS))


def test_words_and_decimal_commas(decompose):
    VOTES.map(WORDS.__getitem__).to_csv("p.csv", index=False)
    pd.Series(WORDS[LABELS], name="label").to_csv("y.csv", index=False)
    assert decompose("p.csv y.csv") == values(bvd.zero_one(LOGITS, LABELS))
    pd.DataFrame(LOGITS[..., 0].T.numpy()).to_csv("p.csv", index=False, header=False, sep=";", decimal=",")
    assert decompose("p.csv y.npy") == values(bvd.squared(LOGITS[..., 0], LABELS.double()))


class Planted:
    def __reduce__(self):
        return Path("ran").touch, ()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("code.pt y.npy", "never loaded"),
        ("code.npy y.npy", "cannot read code.npy"),
        ("two.npz y.npy", "['a', 'b']; choose one with --key"),
        ("turned.npy y.npy", "members first"),
        ("p.npy y.npy --loss squared", "--from-logits"),
        ("nan.npy y.npy", "member 2"),
        ("gap.csv y.npy", "line 3"),
        ("cut.npy y.npy", "cannot read cut.npy"),
        ("words.npy labels.npy", "both 'Cat' and 'cat'"),
        ("gone.npy y.npy", "gone.npy"),
    ],
)
def test_bad_input_is_one_line(line, message, decompose, bvd_command):
    torch.save(Planted(), "code.pt")
    np.save("code.npy", np.array([Planted()]))
    np.save("words.npy", [["Cat", "dog"], ["cat", "dog"]])
    np.save("labels.npy", ["cat", "dog"])
    np.savez("two.npz", a=LOGITS, b=LOGITS)
    np.save("turned.npy", LOGITS.transpose(0, 1))
    np.save("nan.npy", LOGITS.index_fill(0, torch.tensor(2), torch.nan))
    VOTES.mask((VOTES.index == 1)[:, None] & (VOTES.columns == "b")).to_csv("gap.csv", index=False)
    Path("cut.npy").write_bytes(Path("p.npy").read_bytes()[:-8])
    out, err = bvd_command(f"decompose {line}", 1)
    assert out == ""
    assert err.count("\n") == 1
    assert message in err
    assert not Path("ran").exists()
