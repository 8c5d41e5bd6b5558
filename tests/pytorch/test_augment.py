"""Augmented samples against torchvision's: each one's pixels, and the distribution of the draws."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest
import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import functional

from cases import FLATTEN, linear, spec
from command import Gradwire

DRAWS = 1024
HEIGHT, WIDTH = 12, 14
SIZE = [HEIGHT, WIDTH]
# The error of a sample that was recovered from a gradient, for values up to 1.
NOISE = 1e-5

FLIP = {"type": "random_horizontal_flip"}
NORMALIZE = {"type": "normalize", "mean": [0.5, 0.4, 0.3], "std": [0.5, 1.0, 2.0]}


def ramps(height: int = HEIGHT, width: int = WIDTH) -> Tensor:
    """An image whose channels are each pixel's column and row over 255, and noise."""
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return torch.stack([columns, rows, torch.randint(256, (height, width))]) / 255


def seen(
    gradwire: Gradwire, augment: list[dict[str, Any]], data: Path, count: int, **flags: object
) -> Tensor:
    """What training sees of `count` samples, each of which is a class of its own.

    From zero weights, a linear layer's gradient for a class is a common term less its sample. One
    more class, with no sample, shows that term.
    """
    head = linear(count + 1, bias=False)
    model = spec([3, *SIZE], "cross_entropy", FLATTEN, head) | {"augment": augment}
    zeros = {"1.weight": torch.zeros(count + 1, 3 * HEIGHT * WIDTH)}
    files = {"model": gradwire.model_file(model), "init": gradwire.tensor_file("zeros", zeros)}
    _, weights = gradwire.train(**files, data=data, optimizer="sgd", lr=count, batch=count, **flags)
    return (weights["1.weight"][:-1] - weights["1.weight"][-1]).view(count, 3, *SIZE)


def draws(
    gradwire: Gradwire, image: Tensor, *augment: dict[str, Any], count: int = DRAWS, **flags: object
) -> Tensor:
    copies = {"x": image.expand(count, -1, -1, -1), "y": torch.arange(count)}
    return seen(gradwire, list(augment), gradwire.tensor_file("copies", copies), count, **flags)


def assert_chosen(samples: Tensor, outcomes: Sequence[Tensor], chances: Sequence[float]) -> None:
    """Each sample is one of the outcomes, and their counts lie within five deviations."""
    distances, nearest = torch.cdist(samples.flatten(1), torch.stack(outcomes).flatten(1), 1).min(1)
    assert distances.max() < NOISE * samples[0].numel()
    for count, p in zip(nearest.bincount(minlength=len(outcomes)), chances, strict=True):
        assert abs(count - len(samples) * p) <= 5 * math.sqrt(len(samples) * p * (1 - p))


def assert_distributed_alike(ours: Tensor, theirs: Tensor) -> None:
    """Kolmogorov and Smirnov's test, which a true match fails once in a million."""
    points = torch.cat([ours, theirs])
    below = [torch.searchsorted(it.sort().values, points) / len(it) for it in (ours, theirs)]
    bound = math.sqrt(math.log(2e6) / 2 * (1 / len(ours) + 1 / len(theirs)))
    assert (below[0] - below[1]).abs().max() < bound


@pytest.mark.parametrize(
    "keys",
    [
        {"padding": 2},
        {"padding": [1, 2], "fill": 0.25},
        {"padding": [3, 0, 1, 2], "padding_mode": "edge"},
        {"padding": [13, 1, 0, 0], "padding_mode": "reflect"},
        {"padding": [0, 1, 1, 12], "padding_mode": "symmetric"},
    ],
)
def test_padded_crops_are_equally_likely(gradwire: Gradwire, keys: dict[str, Any]) -> None:
    image = ramps()
    padded = functional.pad(image, **keys)
    corners = itertools.product(*(range(padded.shape[1 + i] - SIZE[i] + 1) for i in range(2)))
    crops = [functional.crop(padded, top, left, *SIZE) for top, left in corners]
    samples = draws(gradwire, image, {"type": "random_crop", "size": SIZE, **keys})
    assert_chosen(samples, crops, [1 / len(crops)] * len(crops))


def test_padding_wider_than_the_image_can_leave_only_the_fill(gradwire: Gradwire) -> None:
    crop = {"type": "random_crop", "size": SIZE, "padding": 10**9, "fill": [0.1, 0.2, 0.3]}
    samples = draws(gradwire, ramps(), crop, count=8)
    torch.testing.assert_close(samples, torch.tensor(crop["fill"]).view(3, 1, 1).expand_as(samples))


def test_flips_and_choices_have_their_probabilities(gradwire: Gradwire) -> None:
    image, half_turn = ramps(), {"type": "random_rotation", "degrees": [180, 180]}
    flipped, turned = functional.hflip(image), functional.rotate(image, 180)
    assert_chosen(draws(gradwire, image, FLIP), [image, flipped], [0.5, 0.5])
    assert_chosen(draws(gradwire, image, FLIP | {"p": 0.1}), [image, flipped], [0.9, 0.1])
    choice = {"type": "random_choice", "transforms": [FLIP, half_turn]}
    outcomes = [image, flipped, turned, functional.hflip(turned)]
    assert_chosen(draws(gradwire, image, choice), outcomes, [0.25, 0.25, 0.5, 0])
    samples = draws(gradwire, image, choice | {"p": [4, 1]}, FLIP | {"p": 0.25})
    assert_chosen(samples, outcomes, [0.4, 0.4, 0.15, 0.05])


def windows(samples: Tensor) -> Tensor:
    """The top, left, height and width of the part of `ramps` that each sample shows, enlarged."""
    first, last = (samples[:, [1, 0], at, at].mul(255).round().long() for at in (0, -1))
    return torch.cat([first, last - first + 1], 1)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"scale": [0.7, 1.0], "ratio": [1.0, 1.0]},
        {"scale": [0.1, 0.3], "ratio": [0.25, 4.0]},
        # No window fits, so a central one is taken.
        {"scale": [0.9, 1.0], "ratio": [3.0, 4.0]},
        {"scale": [0.9, 1.0], "ratio": [0.2, 0.3]},
    ],
)
def test_resized_crops(gradwire: Gradwire, keys: dict[str, Any]) -> None:
    image, theirs = ramps(), transforms.RandomResizedCrop(SIZE, **keys)
    samples = draws(gradwire, image, {"type": "random_resized_crop", "size": SIZE, **keys})
    ours = windows(samples)
    expected = [functional.resized_crop(image, *window, SIZE) for window in ours.tolist()]
    torch.testing.assert_close(samples, torch.stack(expected), rtol=0, atol=NOISE)
    drawn = [theirs.get_params(image, theirs.scale, theirs.ratio) for _ in range(DRAWS)]
    for own, other in zip(ours.T.contiguous(), torch.tensor(drawn).T.contiguous(), strict=True):
        assert_distributed_alike(own, other)


def test_image_files_are_cropped_at_their_own_resolution(gradwire: Gradwire) -> None:
    picture, count = functional.to_pil_image(ramps(60, 70)), 16
    for number in range(count):
        (gradwire.folder / f"images/{number:02}").mkdir(parents=True)
        picture.save(gradwire.folder / f"images/{number:02}/0.png")
    # Windows of 30×35, which are shrunk.
    crop = {"type": "random_resized_crop", "size": SIZE, "scale": [0.25] * 2, "ratio": [7 / 6] * 2}
    samples = seen(gradwire, [FLIP | {"p": 1}, crop], gradwire.folder / "images", count)
    corners = itertools.product(range(31), range(36))
    crops = [functional.resized_crop(picture, *corner, 30, 35, SIZE) for corner in corners]
    outcomes = torch.stack([functional.to_tensor(crop).flip(2) for crop in crops])
    distances, nearest = torch.cdist(samples.flatten(1), outcomes.flatten(1), math.inf).min(1)
    assert distances.max() < 1 / 255 + NOISE
    assert len(nearest.unique()) > count / 2


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("keys", [{}, {"center": [3, 4.5], "fill": 0.75}])
@pytest.mark.parametrize("angle", [17, -131])
def test_rotation(gradwire: Gradwire, interpolation: str, keys: dict[str, Any], angle: int) -> None:
    image, mode = ramps(), transforms.InterpolationMode(interpolation)
    rotation = {"type": "random_rotation", "degrees": [angle] * 2, "interpolation": interpolation}
    planes = (Image.fromarray(plane.numpy()) for plane in image)
    turned = [functional.to_tensor(functional.rotate(it, angle, mode, **keys)) for it in planes]
    (sample,) = draws(gradwire, image, rotation | keys, count=1)
    torch.testing.assert_close(sample, torch.cat(turned), rtol=0, atol=NOISE)


def test_angles_are_uniform(gradwire: Gradwire) -> None:
    rotation = {"type": "random_rotation", "degrees": 20, "interpolation": "bilinear"}
    across, down = draws(gradwire, ramps(), rotation)[:, :2, 6, 7:9].diff().squeeze(2).T
    theirs = [transforms.RandomRotation.get_params([-20, 20]) for _ in range(DRAWS)]
    assert_distributed_alike(down.atan2(across).rad2deg(), torch.tensor(theirs))


def test_transforms_apply_in_order(gradwire: Gradwire) -> None:
    """So the fill is black before normalising, and the mean after it."""
    image, turn = ramps(), {"type": "random_rotation", "degrees": [40, 40]}
    normalize = transforms.Normalize(NORMALIZE["mean"], NORMALIZE["std"])
    (last,) = draws(gradwire, image, turn, NORMALIZE, count=1)
    (first,) = draws(gradwire, image, NORMALIZE, turn, count=1)
    torch.testing.assert_close(last, normalize(functional.rotate(image, 40)))
    torch.testing.assert_close(first, functional.rotate(normalize(image), 40))


def test_ranks_and_parts_leave_the_draws_alone(gradwire: Gradwire) -> None:
    image = ramps()
    augment = [{"type": "random_resized_crop", "size": SIZE}, FLIP, NORMALIZE]
    alone = draws(gradwire, image, *augment, count=32)
    shared = draws(gradwire, image, *augment, count=32, ranks=3, accumulate=2)
    torch.testing.assert_close(shared, alone, rtol=0, atol=NOISE)
    assert not draws(gradwire, image, *augment, count=32, seed=1).allclose(alone, atol=0.1)


def test_predict_only_normalises(gradwire: Gradwire) -> None:
    augment = [{"type": "random_crop", "size": SIZE, "padding": 4}, NORMALIZE, FLIP]
    model = gradwire.model_file(spec([3, *SIZE], "mse", FLATTEN) | {"augment": augment})
    x = torch.rand(9, 3, *SIZE)
    files = {"init": gradwire.tensor_file("none", {}), "data": gradwire.tensor_file("x", {"x": x})}
    expected = functional.normalize(x, NORMALIZE["mean"], NORMALIZE["std"]).flatten(1)
    torch.testing.assert_close(gradwire.predict(model=model, **files), expected, rtol=0, atol=0)
