import pytest
import torch
from torch import nn

import bvd_torch as bvd


def test_mlp_is_affine_maps_between_activations():
    model, x = bvd.models.mlp(6, [4], 2, activation=nn.Tanh, bias=False), torch.randn(5, 2, 3)
    first, second = model.parameters()
    torch.testing.assert_close(model(x), (x.flatten(1) @ first.T).tanh() @ second.T)
    assert len(list(bvd.models.mlp(6, [], 2).parameters())) == 2


@pytest.mark.parametrize("make", [bvd.models.cnn, bvd.models.resnet18])
@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 28, 28), (5, 32, 20)])
def test_image_models_take_any_channels_classes_and_size(make, shape):
    model = make(2, channels=shape[0], classes=7)
    outputs = model(torch.randn(3, *shape))
    outputs.square().sum().backward()
    assert outputs.shape == (3, 7)
    assert all(p.grad is not None for p in model.parameters())


def test_resnet18_has_the_convolutions_of_torchvisions():
    from torchvision.models import resnet18

    def shapes(model):
        return [
            (m.weight.shape, m.stride if m.kernel_size == (3, 3) else None)
            for m in model.modules()
            if isinstance(m, nn.Conv2d)
        ][1:]

    assert shapes(bvd.models.resnet18(64)) == shapes(resnet18())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bvd.models.mlp(4, 8, 2), r"such as \[8\]"),
        (lambda: bvd.models.mlp(4, [0], 2), "hidden width.*not 0"),
        (lambda: bvd.models.mlp(4, [3], 2, activation=nn.ReLU()), "must make a module"),
        (lambda: bvd.models.cnn(1.5), "width.*1.5"),
    ],
)
def test_bad_sizes(call, message):
    with pytest.raises(ValueError, match=message):
        call()
