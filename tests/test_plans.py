import pytest
import torch

import bvd_torch as bvd
from tests.support import blobs, curves

DATA = blobs(classes=4, pool=200)
PLANS = [
    lambda members, **noise: bvd.Subsample(members, 50, **noise),
    lambda members, **noise: bvd.Disjoint(members, 60, **noise),
    bvd.Bootstrap,
    bvd.Fixed,
]


def draw(plan, seed=0, members=None, data=DATA):
    return plan._draw(data, seed, members or range(plan.members))


@pytest.mark.parametrize("make", PLANS)
def test_a_member_depends_on_the_seed_and_its_number_alone(make):
    few, many = draw(make(5, label_noise=0.3), members=range(2, 5)), draw(make(9, label_noise=0.3))
    assert torch.equal(few.rows, many.rows[2:5])
    assert torch.equal(few.labels, many.labels[2:5])
    assert few.seeds == many.seeds[2:5]
    assert len(set(many.seeds)) == 9
    other = draw(make(9, label_noise=0.3), seed=1)
    assert not torch.equal(other.labels, many.labels)
    assert set(other.seeds).isdisjoint(many.seeds)
    clean = draw(make(9))
    assert torch.equal(clean.rows, many.rows)
    assert torch.equal(clean.labels, DATA.y[clean.rows])


def test_subsamples_are_uniform_without_repeats_and_nested():
    rows = draw(bvd.Subsample(1000, 50)).rows
    assert all(len(set(member)) == 50 for member in rows.tolist())
    assert (rows.flatten().bincount() - 250).abs().max() < 5 * (1000 * 0.25 * 0.75) ** 0.5
    assert torch.equal(draw(bvd.Subsample(1000, 20)).rows, rows[:, :20])


def test_disjoint_members_of_a_group_share_no_row():
    sets = draw(bvd.Disjoint(7, 60))
    assert sets.groups.tolist() == [0, 0, 0, 1, 1, 1, 2]
    assert len(sets.rows[:3].unique()) == len(sets.rows[3:6].unique()) == 180
    assert not torch.equal(sets.rows[0], sets.rows[3])


def test_disjoint_takes_halves_by_default_and_thirds_out_of_bag():
    assert torch.equal(draw(bvd.Disjoint(5)).rows, draw(bvd.Disjoint(5, 100)).rows)
    thirds = draw(bvd.Disjoint(5), data=bvd.Data.out_of_bag(DATA.x, DATA.y))
    assert thirds.rows.shape == (5, 66)
    assert thirds.groups.tolist() == [0, 0, 0, 1, 1]


def test_a_bootstrap_has_its_share_of_distinct_rows_and_copies_agree():
    sets = draw(bvd.Bootstrap(100, label_noise=0.5))
    assert sum(len(rows.unique()) for rows in sets.rows) / 20000 == pytest.approx(0.633, abs=0.01)
    assert len(set(zip(sets.rows[0].tolist(), sets.labels[0].tolist(), strict=True))) == len(sets.rows[0].unique())
    assert draw(bvd.Bootstrap(2, 500)).rows.shape == (2, 500)


def test_noise_moves_labels_evenly_to_the_other_classes():
    shifts = (draw(bvd.Fixed(200, label_noise=0.3)).labels - DATA.y) % 4
    assert (shifts.flatten().bincount() / 40000).tolist() == pytest.approx([0.7, 0.1, 0.1, 0.1], abs=0.01)
    once = draw(bvd.Fixed(3, label_noise=0.3, noise_per="pool")).labels
    assert (once == once[0]).all()
    assert not torch.equal(once[0], DATA.y)


def test_noise_in_regression_is_gaussian_in_the_labels_units():
    data = curves(2)
    sets = draw(bvd.Bootstrap(200, label_noise=3.0), data=data)
    noise = sets.labels - data.y[sets.rows]
    assert [noise.mean(), noise.std(), (noise.abs() < 3).double().mean()] == pytest.approx([0, 3, 0.683], abs=0.06)
    assert len(sets.labels[0].unique(dim=0)) == len(sets.rows[0].unique())
    once = draw(bvd.Fixed(2, label_noise=3.0, noise_per="pool"), data=data).labels
    assert torch.equal(once[0], once[1])
    assert not torch.equal(once[0], data.y)


def test_noise_never_gives_a_class_that_only_the_points_have():
    data = bvd.Data(torch.zeros(4), [0, 2, 0, 2], torch.zeros(1), [1])
    assert draw(bvd.Fixed(1, label_noise=1.0), data=data).labels.tolist() == [[2, 0, 2, 0]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: draw(bvd.Subsample(2, 201)), "pool of 200 rows, but is 201"),
        (lambda: draw(bvd.Disjoint(2, 101)), "half the pool of 200 rows, but is 101"),
        (lambda: draw(bvd.Disjoint(4, 67), data=bvd.Data.out_of_bag(DATA.x, DATA.y)), "a third of the.*at most 66"),
        (lambda: draw(bvd.Disjoint(4), data=bvd.Data([1.0], [1.0], [2.0], [2.0])), "too few rows"),
        (lambda: bvd.Subsample(0, 5), "members.*not 0"),
        (lambda: bvd.Subsample(2, 0.5), "size.*not 0.5"),
        (lambda: draw(bvd.Fixed(2, label_noise=20)), "from 0 to 1, not 20"),
        (lambda: bvd.Fixed(2, label_noise=-1), "at least 0, not -1"),
        (lambda: bvd.Fixed(2, noise_per="row"), "'row'"),
    ],
)
def test_bad_plans(call, message):
    with pytest.raises(ValueError, match=message):
        call()
