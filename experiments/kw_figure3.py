"""Kohavi and Wolpert (1996), Figure 3: ID3 against a vote of 50 ID3s, each on 0.9 or 0.7 of a member's rows."""

from common import UCI, Experiment, bars

import bvd_torch as bvd

experiment = Experiment(__doc__)
sets = experiment.uci()
members, copies = experiment.pick((4, 5), (50, 50), (50, 50))
learners: dict[str, bvd.ID3 | bvd.Aggregated] = {"ID3": bvd.ID3()}
learners |= {f"vote, {fraction}": bvd.Aggregated(bvd.ID3(), copies, fraction) for fraction in (0.9, 0.7)}


def setup(data: str, learner: str) -> tuple[bvd.ID3 | bvd.Aggregated, bvd.Data, bvd.Subsample]:
    return learners[learner], sets[data], bvd.Subsample(members, UCI[data][3])


table = experiment.sweep(setup, {"data": list(sets), "learner": list(learners)}).table("zero_one")
experiment.save(table, bars(table, "learner", f"ID3 and a vote of {copies} ID3s, {members} members, given the pool"))
