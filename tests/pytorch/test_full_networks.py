"""Networks with batch norm at full size: on real images, and with pretrained weights."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import architectures
import reference
from command import ROOT, Gradwire
from networks import IMAGENET_FILE, known, steady

pytestmark = pytest.mark.slow

Report = Callable[[str], None]


@pytest.mark.parametrize("name", architectures.NAMES)
def test_a_step_at_full_width(gradwire: Gradwire, name: str, report: Report) -> None:
    case = steady(known(name, 5, shrink=1))
    flags, trained, worst = case.flags(gradwire), case.train(1), 0.0
    for ranks in (1, 2, 3):
        run, weights = gradwire.train(**flags, steps=1, ranks=ranks)
        found = reference.errors(case, 1, run.losses, weights, trained)
        reference.assert_within(case.bound, found)
        worst = max(worst, *found.values())
    report(f"{name}: one step is within {worst:.1e} of PyTorch's")


def test_fashion_bn_passes_87_percent_in_one_epoch(
    gradwire: Gradwire, fashion: Path, report: Report
) -> None:
    flags = {"model": ROOT / "models/fashion-bn.toml", "data": fashion, "ranks": 2, "sync": "auto"}
    run = gradwire.run("train", **flags)
    accuracy = run.summary["eval"]["accuracy"]
    report(f"Fashion-MNIST with batch norm: {accuracy:.2%}")
    assert len(run.losses) == 938
    assert accuracy > 0.87


def test_timms_pretrained_resnet18_gives_pytorchs_logits(
    gradwire: Gradwire, report: Report
) -> None:
    # Here, so that the quick tests do not wait for it.
    from huggingface_hub import hf_hub_download

    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    module = architectures.imagenet_resnet18()
    module.load_state_dict(load_file(weights), strict=True)

    # Smooth pictures, of the model's own size so that no resizing comes into it.
    coarse = torch.rand(5, 3, 7, 7) * 255
    pixels = torch.nn.functional.interpolate(coarse, 224, mode="bilinear").byte()
    (images := gradwire.folder / "images").mkdir()
    for number, image in enumerate(pixels):
        Image.fromarray(np.asarray(image.permute(1, 2, 0))).save(images / f"{number}.png")
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).reshape(2, 3, 1, 1)
    expected = module.double().eval()((pixels.double() / 255 - mean) / std)

    output = gradwire.predict(model=IMAGENET_FILE, init=weights, data=images, ranks=2)
    error = reference.relative_error(output, expected)
    report(f"timm/resnet18.a1_in1k: the logits are within {error:.1e} of PyTorch's")
    assert error < 1e-5
    assert torch.equal(output.argmax(dim=1), expected.argmax(dim=1))
