"""Mixes, augmentations, averaged weights and the warm-up, each against a hand-written loop."""

import math
from dataclasses import replace
from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torchvision.transforms import v2

import bvd_torch as bvd
from bvd_torch._utils.seeds import derive, stream
from tests.support import assert_same, blobs, curves, measure, net64, sgd, tokens
from tests.training.by_hand import seed_all

HEIGHT, WIDTH = 5, 6
IMAGES = blobs((2, HEIGHT, WIDTH))
PLAN = bvd.Subsample(3, 27)
EPOCHS, BATCH, STEPS = 3, 10, 9


def conv():
    return nn.Sequential(nn.Conv2d(2, 2, 3, bias=False), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten(), nn.Linear(24, 3))


def dense():
    return nn.Sequential(nn.Flatten(), nn.Linear(60, 4), nn.Tanh(), nn.Linear(4, 3))


def crop(image, draw):
    mirrored, rest = divmod(draw, 9)
    left, top = divmod(rest, 3)
    window = F.pad(image, [1] * 4)[:, top : top + HEIGHT, left : left + WIDTH]
    return window.flip(-1) if mirrored else window


def cut_out(image, draw):
    y, x = divmod(draw, WIDTH)
    image = image.clone()
    image[:, max(0, y - 1) : y + 2, max(0, x - 1) : x + 2] = 0
    return image


def mix(kind, x, weight, places):
    """Return the mixed batch, each row's partner, and the weight of its own label."""
    partners = torch.arange(len(x)).roll(-1 - int(places[0] * (len(x) - 1)))
    if type(kind) is bvd.Mixup:
        return weight * x + (1 - weight) * x[partners], partners, weight
    down, across = (
        slice(max(0, int(place * side) - half), int(place * side) + half)
        for place, side in zip(places[1:], (HEIGHT, WIDTH), strict=True)
        for half in [int(side * math.sqrt(1 - weight)) // 2]
    )
    x[..., down, across] = x[partners][..., down, across]
    return x, partners, 1 - x[0, 0, down, across].numel() / (HEIGHT * WIDTH)


def train_by_hand(net, x, y, seed):
    """Yield the model that predicts, after each step."""
    seed_all(derive(seed, "weights"))
    model = net.model()
    optimizer = sgd(model.parameters())
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(net.ema or 0), use_buffers=True)
    draws = {name: stream(seed, name) for name in ("order", "crops", "cutout", "mix weights", "mix places")}
    criterion = net.loss or F.cross_entropy
    step = 0
    for _ in range(EPOCHS):
        for rows in torch.from_numpy(draws["order"].permutation(len(x))).split(BATCH):
            batch, partners, weight = x[rows], slice(None), 1
            for part in net.augmentations:
                if part == bvd.CropFlip(1):
                    batch = torch.stack([crop(image, draws["crops"].integers(18)) for image in batch])
                elif part == bvd.Cutout(3):
                    batch = torch.stack([cut_out(image, draws["cutout"].integers(HEIGHT * WIDTH)) for image in batch])
                else:
                    seed_all(derive(seed, "augment", step))
                    batch = part(batch)
            if net.mix:
                drawn = draws["mix weights"].beta(net.mix.alpha, net.mix.alpha)
                batch, partners, weight = mix(net.mix, batch, drawn, draws["mix places"].random(3))
            if net.scheduler:
                factor = (step + 1) / 3 if step < 3 else math.cos(math.pi / 2 * (step - 3) / (STEPS - 3)) ** 2
                optimizer.param_groups[0]["lr"] = 0.05 * factor
            optimizer.zero_grad()
            outputs = model(batch)
            (weight * criterion(outputs, y[rows]) + (1 - weight) * criterion(outputs, y[rows][partners])).backward()
            optimizer.step()
            average.update_parameters(model)
            step += 1
            yield average.eval()


def by_hand(net, data, run):
    """Return the outputs after each step, ``(steps, members, points, outputs)``."""
    members = [
        train_by_hand(net, data.x[rows], data.y[rows], derive(0, "member", i)) for i, rows in enumerate(run.rows)
    ]
    return torch.stack([torch.stack([model(data.x_eval).detach() for model in steps]) for steps in members], 1)


def noisy(x):
    return x + 0.1 * torch.randn_like(x)


ALL = {
    "augment": [bvd.CropFlip(1), bvd.Cutout(3)],
    "mix": bvd.CutMix(),
    "ema": 0.7,
    "scheduler": bvd.WarmupCosine(0.34),
    "loss": nn.CrossEntropyLoss(label_smoothing=0.1),
}
RECIPES = {
    "mixup": {"mix": bvd.Mixup(0.4)},
    "a list with a function": {"augment": [bvd.Cutout(3), noisy, bvd.CropFlip(1)], "mix": bvd.CutMix(0.5)},
    "all": ALL,
}


def recipe(model, **settings):
    return net64(model, **{"scheduler": None, "epochs": None, "steps": STEPS, "checkpoints": [4]} | settings)


def assert_as_by_hand(net, data, run):
    expected = by_hand(net, data, run)
    torch.testing.assert_close(run.outputs, expected[-1], rtol=0, atol=1e-8)
    torch.testing.assert_close(run.at(4).outputs, expected[3], rtol=0, atol=1e-8)
    torch.testing.assert_close(run.predict(data.x_eval), run.outputs, rtol=0, atol=1e-8)


@pytest.mark.parametrize(("model", "engine"), [(conv, "loop"), (conv, "stacked"), (dense, "stacked")])
@pytest.mark.parametrize("settings", RECIPES.values(), ids=RECIPES)
def test_a_recipe_trains_as_by_hand(settings, model, engine):
    net = recipe(model, **settings)
    assert_as_by_hand(net, IMAGES, measure(net, IMAGES, PLAN, engine, keep_modules=True))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "name"), [(conv, "all"), (dense, "mixup"), (dense, "all")])
def test_the_fused_engine_trains_it_so_too(model, name):
    net = recipe(model, **RECIPES[name])
    assert_as_by_hand(net, IMAGES, measure(net, IMAGES, PLAN, "fused", keep_modules=True))


def test_mixup_of_a_regression():
    net = recipe(lambda: nn.Linear(6, 2), mix=bvd.Mixup(), loss=nn.HuberLoss())
    assert_as_by_hand(net, curves(2), measure(net, curves(2), PLAN, keep_modules=True))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["stacked", "streams"])
def test_the_recipe_in_cuda_graphs(engine, graphed):
    net = recipe(conv, **ALL | {"steps": 18})
    assert_same(graphed(net, IMAGES, PLAN, engine), measure(net, IMAGES, PLAN, "loop", device="cpu"))
    assert graphed.replays


def test_early_stopping_follows_the_averaged_weights():
    net = net64(dense, epochs=12, scheduler=None, ema=0.8, checkpoints=range(1, 12), stop=bvd.EarlyStopping(0.3, 1))
    run = measure(net, IMAGES, PLAN, "stacked", keep_modules=True)
    assert_same(run, measure(net, IMAGES, PLAN, "loop"))
    torch.testing.assert_close(run.predict(IMAGES.x_eval), run.outputs)
    member = int(run.stopped_at.argmin())
    assert run.stopped_at[member] < 12
    assert torch.equal(run.outputs[member], run.at(int(run.stopped_at[member]) - 1).outputs[member])


def test_our_augmentations_are_callable_like_torchvisions():
    pipeline = v2.Compose([bvd.CropFlip(0), bvd.Cutout(2)])
    erased = (pipeline(torch.ones(50, 2, 4, 4, dtype=torch.uint8)) == 0).sum((1, 2, 3))
    assert set(erased.tolist()) == {2, 4, 8}
    assert pipeline(torch.ones(2, 4, 4)).shape == (2, 4, 4)


def test_torchvisions_transforms_train_and_are_described():
    data = bvd.Data.split(IMAGES.x[:, :1].sigmoid(), IMAGES.y, pool=40)
    net = net64(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(30, 3)),
        augment=[v2.ColorJitter(0.1), v2.RandomErasing(0.3), bvd.Cutout(2)],
        mix=bvd.Mixup(),
        loss=nn.CrossEntropyLoss(label_smoothing=0.1),
        scheduler=lambda optimizer, steps: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps),
    )
    shown = measure(net, data, PLAN).settings["learner"]
    assert shown["model"] == "Sequential(Flatten, Linear) with 93 parameters"
    assert shown["optimizer"] == "SGD(lr=0.05, momentum=0.9, weight_decay=0.01)"
    assert (shown["scheduler"], shown["scheduler_step"]) == ("CosineAnnealingLR(T_max=9)", "step")
    assert shown["augment"] == [
        "ColorJitter(brightness=[0.9, 1.1])",
        "RandomErasing(p=0.3, value=[0.0])",
        "Cutout(size=2)",
    ]
    assert (shown["mix"], shown["loss"]) == ("Mixup(alpha=0.4)", "CrossEntropyLoss(label_smoothing=0.1)")
    with pytest.raises(ValueError, match=r"clips the images to \[0, 1\]"):
        measure(net, bvd.Data.split(IMAGES.x[:, :1], IMAGES.y, pool=40), PLAN)


PIXELS = bvd.Data.split(IMAGES.x, (IMAGES.x[:, 0] > 0).long(), pool=40)


@pytest.mark.parametrize(
    ("make", "data", "message"),
    [
        (lambda: net64(mix=bvd.CutMix()), blobs(), "CutMix needs images"),
        (lambda: net64(lambda: nn.EmbeddingBag(7, 3), mix=bvd.Mixup()), tokens(), "not token ids"),
        (lambda: net64(lambda: nn.Conv2d(2, 2, 1), augment=bvd.CropFlip()), PIXELS, "but not their labels"),
        (lambda: net64(dense, augment=bvd.Cutout(11)), IMAGES, "erase all"),
        (lambda: net64(dense, augment=[v2.Resize((6, 5)), bvd.Cutout(2)]), IMAGES, "resizes"),
        (lambda: net64(augment=[bvd.Mixup()]), None, "give that as mix="),
        (lambda: net64(mix=0.4), None, "mix must be"),
        (lambda: bvd.Mixup(0), None, "alpha must be"),
        (lambda: net64(ema=1), None, "below 1"),
        (lambda: replace(recipe(dense), checkpoints=[10]), IMAGES, "within the 9 steps"),
    ],
)
def test_refusals(make, data, message):
    with pytest.raises(ValueError, match=message):
        measure(make(), data, PLAN)


def test_the_draws_are_exactly_the_crops_and_their_mirror_images():
    image, setting = torch.randn(2, 5, 4), bvd.CropFlip(padding=1)
    draws = torch.arange(setting.variants(4, 5)).view(2, 9)
    found = setting.apply(image.expand(2, 9, -1, -1, -1), draws).flatten(0, 1)
    crops = [F.pad(image, [1] * 4)[:, y : y + 5, x : x + 4] for y, x in product(range(3), repeat=2)]
    assert sorted(found.tolist()) == sorted(crop.tolist() for crop in crops + [crop.flip(-1) for crop in crops])
    assert bvd.CropFlip(1, flip=False).variants(4, 5) == 9


@pytest.mark.slow
@pytest.mark.parametrize("change", [bvd.CropFlip(1), lambda x: x + torch.randn_like(x)])
def test_augmentation_is_each_members_own_under_every_engine(change):
    def same_start():
        torch.manual_seed(0)
        return dense()

    net = net64(dense, augment=change, block_size=3)
    assert_same(measure(net, IMAGES, engine="stacked"), measure(net, IMAGES, engine="loop"))
    twins = net64(same_start, batch_size=60)
    plain = measure(twins, IMAGES, bvd.Fixed(2)).outputs
    changed = measure(replace(twins, augment=change), IMAGES, bvd.Fixed(2), keep_modules=True)
    assert torch.allclose(plain[0], plain[1])
    assert not torch.allclose(*changed.outputs)
    torch.testing.assert_close(changed.modules[1](IMAGES.x_eval), changed.outputs[1])
