"""Which column is what, and which row is which."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import bvd_torch as bvd
from tests.support import TERMS, close, values

RANDOM = np.random.default_rng(0)
TRUTH = RANDOM.integers(2, size=40)
VOTES = np.where(RANDOM.random((3, 40)) < 0.2, 1 - TRUTH, TRUTH)
IDS = RANDOM.choice(9000, 40, replace=False)
WIDE = {f"m{member}": votes for member, votes in enumerate(VOTES)}
EXPECTED = values(bvd.zero_one(VOTES, TRUTH))
pytestmark = pytest.mark.filterwarnings("default::UserWarning")


@pytest.fixture
def decompose(bvd_command):
    Path("members").mkdir()

    def run(line):
        out, err = bvd_command(f"decompose {line} --json")
        return close([json.loads(out)[term] for term in TERMS]), err

    return run


def save(path, columns, shuffle=None, **options):
    frame = pd.DataFrame(columns)
    frame = frame if shuffle is None else frame.sample(frac=1, random_state=shuffle)
    frame.to_csv(path, **{"index": False} | options)


def submit(key, ids, label="Survived", **options):
    save("truth.csv", {key: ids, label: TRUTH}, **options)
    for member, votes in enumerate(VOTES):
        save(f"members/{member}.csv", {key: ids, label: votes}, shuffle=member, **options)


@pytest.mark.parametrize(
    ("key", "ids", "label"),
    [
        ("id", range(40), "label"),
        ("PassengerId", IDS, "Survived"),
        ("ID_code", [f"test_{n}" for n in IDS], "target"),
        ("image_id", [f"{2**62 + n}" for n in IDS], "class_id"),
        ("customerid", IDS, "y"),
        ("Kundennummer", IDS, "y"),
        ("scan", [f"{n}.png" for n in IDS], "y"),
    ],
)
def test_rows_are_matched_by_their_ids(key, ids, label, decompose):
    submit(key, ids, label)
    found, err = decompose("members truth.csv")
    assert found == EXPECTED
    assert f"target: {label!r}; ids: {key!r}" in err
    assert f"matched by {key!r}" in err


def test_ids_without_a_header_in_an_index_and_in_arrays(decompose):
    submit("id", IDS, header=False)
    assert decompose("members truth.csv")[0] == EXPECTED
    save("truth.csv", {"y": TRUTH}, index=True)
    save("wide.csv", WIDE, shuffle=0, index=True)
    assert decompose("wide.csv truth.csv")[0] == EXPECTED
    np.savez("p.npz", votes=VOTES[:, ::-1], ids=IDS[::-1])
    save("truth.csv", {"RowId": IDS, "y": TRUTH})
    assert decompose("p.npz truth.csv")[0] == EXPECTED


def test_a_default_index_is_no_id_beside_another(decompose):
    pd.Series(TRUTH, IDS, name="y").to_csv("truth.csv")
    save("wide.csv", WIDE, index=True)
    found, err = decompose("wide.csv truth.csv")
    assert found == EXPECTED
    assert "matched by position" in err


def test_ids_of_two_columns(decompose):
    ids = {"store_id": np.arange(40) // 8, "item_id": np.arange(40) % 8}
    save("truth.csv", ids | {"y": TRUTH})
    save("wide.csv", ids | WIDE, shuffle=0)
    assert decompose("wide.csv truth.csv")[0] == EXPECTED


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([*range(39), 77], "lacks 1 id(s) (39) of truth.csv, and has 1 id(s) (77)"),
        ([*range(39), 5], "repeats 1 id(s) (5)"),
        ([*range(39), ""], "line 41 of members/1.csv has no id"),
    ],
)
def test_ids_that_are_missing_or_repeated_are_named(ids, message, decompose, bvd_command):
    submit("id", range(40))
    save("members/1.csv", {"id": ids, "Survived": VOTES[1]})
    assert message in bvd_command("decompose members truth.csv", 1)[1]


def test_ids_that_cannot_be_matched_or_told(decompose, bvd_command):
    submit("id", IDS)
    np.save("y.npy", TRUTH)
    assert "y.npy has no ids" in bvd_command("decompose members y.npy", 1)[1]
    save("wide.csv", {"Kunde": IDS} | WIDE)
    assert "--id 'Kunde'" in bvd_command("decompose wide.csv y.npy", 1)[1]
    assert decompose("wide.csv y.npy --id kunde")[0] == EXPECTED
    save("wide.csv", {"id": range(40)} | WIDE)
    assert decompose("wide.csv truth.csv --no-id")[0] == EXPECTED


def test_the_truth_is_no_member(decompose, bvd_command):
    np.save("y.npy", TRUTH)
    save("all.csv", WIDE | {"fold": np.arange(40) % 5, "y_true": TRUTH})
    for line in ("all.csv all.csv", "all.csv all.csv --target-key Y_TRUE", "all.csv y.npy"):
        found, err = decompose(line)
        assert found == EXPECTED
        assert "members: 'm0', 'm1', 'm2';" in err
    for member, votes in enumerate(VOTES):
        save(f"members/{member}.csv", {"label": TRUTH, "prediction": votes})
    assert decompose("members y.npy")[0] == EXPECTED
    save("all.csv", WIDE | {"answer": TRUTH})
    assert "'answer' of all.csv equals the target" in bvd_command("decompose all.csv y.npy", 1)[1]
    assert decompose("all.csv y.npy --key m0,m1,m2")[0] == EXPECTED
    save("all.csv", WIDE | {"y_true": TRUTH}, shuffle=0)
    assert "same order" in bvd_command("decompose all.csv y.npy", 1)[1]


def test_columns_of_classes_are_matched_by_name(decompose, bvd_command):
    shares = RANDOM.dirichlet([1, 1], (3, 40))
    save("truth.csv", {"label": np.array(["dog", "cat"])[TRUTH]})
    for member, own in enumerate(shares):
        columns = [("p_dog", own[:, 0]), ("p_cat", own[:, 1])]
        save(f"members/{member}.csv", dict(columns if member else columns[::-1]))
    assert decompose("members truth.csv --loss squared")[0] == values(bvd.squared(shares, TRUTH))
    assert "Pass --no-from-logits" in bvd_command("decompose members truth.csv --loss cross-entropy", 1)[1]
    found, _ = decompose("members truth.csv --loss cross-entropy --no-from-logits")
    assert found == values(bvd.cross_entropy(np.log(shares), TRUTH))


@pytest.mark.parametrize("predictions", [RANDOM.dirichlet([1, 1], (3, 40)), RANDOM.normal(size=(3, 40, 2))])
def test_counts_of_votes_are_no_target(predictions, bvd_command):
    np.save("p.npy", predictions)
    np.save("y.npy", RANDOM.multinomial(10, [0.3, 0.7], 40))
    assert "counts of annotators' votes" in bvd_command("decompose p.npy y.npy", 1)[1]


@pytest.mark.parametrize("checkpoint", [lambda weights: weights, lambda weights: {"epoch": 3, "model": weights}])
def test_weights_are_no_predictions(checkpoint, bvd_command):
    np.save("y.npy", TRUTH)
    Path("models").mkdir()
    for member in range(2):
        torch.save(checkpoint(bvd.models.mlp(2, [3], 2).state_dict()), f"models/{member}.pt")
    for given in ("models", "models/0.pt"):
        assert re.search("a model's weights.*bvd.evaluate", bvd_command(f"decompose {given} y.npy", 1)[1])


def test_a_file_as_numpy_writes_it(decompose):
    np.savetxt("p.txt", VOTES.T)
    np.savetxt("y.txt", TRUTH)
    assert decompose("p.txt y.txt")[0] == EXPECTED


@pytest.mark.parametrize(("shape", "target"), [((3, 40, 2), np.eye(2)[TRUTH]), ((3, 40), TRUTH)])
def test_logits_are_not_silently_squared(shape, target, bvd_command):
    np.save("p.npy", 5 * RANDOM.normal(size=shape))
    np.save("y.npy", target)
    assert "logits" in bvd_command("decompose p.npy y.npy", 1)[1]


def test_a_flag_for_text_beside_arrays_is_warned_of(decompose):
    np.savez("all.npz", predictions=VOTES, labels=TRUTH)
    found, err = decompose("all.npz all.npz --separator ;")
    assert found == EXPECTED
    assert "--separator has no effect" in err


def test_clusters_from_a_column_or_a_file(bvd_command):
    patients = np.arange(40) // 4
    save("truth.csv", {"id": IDS, "y": TRUTH})
    save("wide.csv", {"id": IDS, "patient_id": [f"p{n}" for n in patients]} | WIDE, shuffle=0)
    np.save("patients.npy", patients)
    expected = float(bvd.zero_one(VOTES, TRUTH, clusters=patients).stderr.loss)
    assert expected != close(float(bvd.zero_one(VOTES, TRUTH).stderr.loss))
    for clusters in ("patient_id", "patients.npy"):
        out, err = bvd_command(f"decompose wide.csv truth.csv --clusters {clusters} --json")
        assert json.loads(out)["stderr"]["loss"] == close(expected)
        assert "10 clusters" in err


def test_dense_predictions_and_ignored_points(decompose):
    logits = RANDOM.normal(size=(3, 10, 3, 2, 2))
    labels = np.where(np.arange(40) % 7, TRUTH, 255).reshape(10, 2, 2)
    np.savez("all.npz", logits=logits, votes=logits.argmax(2), labels=labels)
    kept = labels.ravel() != 255
    expected = values(bvd.zero_one(np.moveaxis(logits, 2, -1).reshape(3, 40, 3)[:, kept], TRUTH[kept]))
    for flags in ("--class-dim 2", "--key votes --class-dim none"):
        found = decompose(f"all.npz all.npz {flags} --ignore-index 255")[0]
        assert found.expected == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("loss", "shape"), [("binary-cross-entropy", ()), ("poisson", ()), ("gaussian-nll", (2,))])
def test_the_losses_of_other_heads(loss, shape, decompose):
    outputs = RANDOM.normal(size=(3, 40, *shape))
    np.savez("all.npz", outputs=outputs, target=TRUTH)
    expected = getattr(bvd, loss.replace("-", "_"))(outputs, TRUTH)
    assert decompose(f"all.npz all.npz --loss {loss}")[0] == values(expected)


def test_a_column_that_holds_something_else(decompose, bvd_command):
    words = np.array(["cat", "dog"])
    wide = {name: words[votes] for name, votes in WIDE.items()}
    save("truth.csv", {"id": IDS, "y": words[TRUTH]})
    save("wide.csv", wide | {"remarks": "checked"})
    assert "member 3 never votes for a class of the target" in bvd_command("decompose wide.csv truth.csv", 1)[1]
    save("wide.csv", wide | {"m3": ["cta", *words[TRUTH[1:]]]})
    assert "1 vote(s), such as 'cta'" in decompose("wide.csv truth.csv")[1]
    submit("id", IDS)
    save("truth.csv", {"id": IDS, "age": TRUTH / 3, "Survived": TRUTH})
    assert decompose("members truth.csv")[0] == EXPECTED
    save("members/0.csv", {"id": IDS, "Survived": VOTES[0], "confidence": RANDOM.random(40)})
    assert "with --key" in bvd_command("decompose members truth.csv", 1)[1]
    assert decompose("members truth.csv --key survived")[0] == EXPECTED
    save("wide.csv", {"id": IDS} | WIDE)
    save("truth.csv", {"id": IDS})
    assert "truth.csv has only the ids 'id'" in bvd_command("decompose wide.csv truth.csv", 1)[1]
