"""The torchmetrics class. Its synchronisation across ranks is tested with the accumulators'."""

import pytest
import torch

import bvd_torch as bvd
from tests.support import close

torchmetrics = pytest.importorskip("torchmetrics")


def floats(terms):
    return {name: float(value) for name, value in terms.items()}


def test_a_collection_gives_each_batch_and_the_whole():
    logits = torch.randn(5, 12, 3, 4)
    logits[:, :4] = logits[0, :4].clone()  # members agree on the first batch, so two of the metrics do too
    labels = torch.randint(-1, 3, (12, 4))
    weights = torch.rand(12)
    dense = {"class_dim": 2, "ignore_index": -1}
    cases = {
        "votes": ("zero_one", {}),
        "plain": ("zero_one", {"unbiased": False}),
        "nats": ("cross_entropy", {"unbiased": True}),
    }
    metrics = {key: bvd.metrics.BiasVariance(name, **dense, **own) for key, (name, own) in cases.items()}
    collection = torchmetrics.MetricCollection(metrics).clone()

    def expected(at):
        found = {}
        for key, (name, own) in cases.items():
            terms = getattr(bvd, name)(logits[:, at], labels[at], weights=weights[at], **dense, **own)
            found |= terms.as_dict(f"{key}_")
        return close(found, 1e-5)

    collection.update(logits[:, :4], labels[:4], weights=weights[:4])
    collection.update(logits[:, 4:7], labels[4:7], weights=weights[4:7])
    assert floats(collection(logits[:, 7:], labels[7:], weights=weights[7:])) == expected(slice(7, 12))
    assert floats(collection.compute()) == expected(slice(0, 12))
    collection.reset()
    collection.update(logits[:, 7:], labels[7:], weights=weights[7:])
    assert floats(collection.compute()) == expected(slice(7, 12))


def test_options_go_to_the_loss_or_to_the_metric():
    assert not bvd.metrics.BiasVariance("squared", sync_on_compute=False).sync_on_compute
    with pytest.raises(ValueError, match="soft"):
        bvd.metrics.BiasVariance("squared", soft=True)
    with pytest.raises(ValueError, match="not 'weights'"):
        bvd.metrics.BiasVariance("squared", weights=[1.0])
