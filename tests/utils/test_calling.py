import torch

from bvd_torch._utils.calling import tensors_within


def test_tensors_within():
    first, second = torch.ones(1), torch.ones(2)
    assert list(map(id, tensors_within(((1, [first]), {"out": second})))) == [id(first), id(second)]
