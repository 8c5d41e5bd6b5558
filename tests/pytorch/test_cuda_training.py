"""Training and prediction on a GPU match PyTorch, in each data type."""

import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from PIL import Image
from torch import Tensor

import cases
import reference
import rounding
from command import ROOT, Gradwire
from gpus import Gpus
from reference import Case, assert_matches, relative_error

pytestmark = pytest.mark.cuda

each_precision = pytest.mark.parametrize("precision", ["f32", "tf32", "bf16"])

# The narrowest whose channels still come in runs of 16 bytes, as the full-size one's do.
NARROW = cases.discriminator(shrink=8, side=28)

# The rates are large so that f32 weights show the small gradients of the first layers. Adam
# magnifies the rounding of gradients that cancel to near its eps, so that is large too.
SETTINGS = {"sgd": cases.sgd(1.0, momentum=0.5), "adam": cases.adam(1e-2, eps=1e-3)}


@dataclass(frozen=True)
class ImageCase(Case):
    """A case on a folder of grey images of the model's own size."""

    folder: Path = Path()

    def data(self, seed: int = 0) -> dict[str, Tensor]:
        paths = sorted(self.folder.glob("*/*.png"))
        names = sorted({path.parent.name for path in paths})
        x = torch.from_numpy(np.stack([np.array(Image.open(path)) for path in paths])) / 255
        y = torch.tensor([names.index(path.parent.name) for path in paths])
        return {"x": x[:, None].expand(-1, 3, -1, -1), "y": y}

    def flags(self, gradwire: Gradwire) -> dict[str, Any]:
        return super().flags(gradwire) | {"data": self.folder}


def export(fashion: Path, folder: Path, limit: int) -> Path:
    """Writes `limit` trousers and as many sneakers in each split."""
    command = [sys.executable, ROOT / "scripts/export-fashion", folder, "--source", fashion]
    subprocess.run([*command, "--limit", str(limit)], check=True)
    return folder


@pytest.fixture(scope="module")
def images(fashion: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    return export(fashion, tmp_path_factory.mktemp("images"), limit=2) / "train"


def narrow(images: Path, optimizer: str, precision: str, batch: int = 2) -> ImageCase:
    """Each batch has one class. At first the two classes' gradients all but cancel, and in bf16
    PyTorch's own runs of a mixed batch differ by the whole bound."""
    return ImageCase(NARROW, SETTINGS[optimizer], 4, batch, precision=precision, folder=images)


@each_precision
@pytest.mark.parametrize(
    ("optimizer", "batch", "steps"), [("sgd", 2, 1), ("adam", 2, 1), ("sgd", 1, 2)]
)
def test_a_narrow_discriminator_on_real_images(
    gpus: Gpus, images: Path, optimizer: str, batch: int, steps: int, precision: str
) -> None:
    case = narrow(images, optimizer, precision, batch)
    reference.assert_rounding_is_small(case, steps)
    run = assert_matches(gpus.any(), case, steps)
    assert (run.start["device"], run.start["dtype"]) == ("cuda", precision)


@pytest.mark.parametrize("optimizer", SETTINGS)
def test_a_narrow_discriminator_on_sm_75(gpus: Gpus, images: Path, optimizer: str) -> None:
    run = assert_matches(gpus.simulated(capability=7.5), narrow(images, optimizer, "f32"), 1)
    assert run.start["kernels"] == "sm_75"


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_rate_that_is_two_percent_off_does_not_match(images: Path, precision: str) -> None:
    case = narrow(images, "sgd", precision)
    losses, model = replace(case, settings=cases.sgd(1.02)).train(1)
    found = reference.errors(case, 1, losses, model.tensors())
    assert all(found[name] > case.bound for name in model.tensors())


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_operands_really_are_rounded(gpus: Gpus, precision: str) -> None:
    """The bound alone would also pass a run in f32."""
    case = replace(cases.SINGLE["sgd"], precision=precision)
    run, weights = gpus.any().train(**case.flags(gpus.gradwire), steps=1)
    rounded = reference.errors(case, 1, run.losses, weights)
    exact = reference.errors(replace(case, precision="f32"), 1, run.losses, weights)
    assert rounded["0.weight"] < exact["0.weight"] / 4


# Between them: each loss with each kind of target, each optimizer, each kind of stage.
QUICK = ["sgd-momentum-decay", "adamw", "cross-entropy-targets", "bce-image", "mse"]
QUICK += ["conv-all-keys", "negative-slope"]


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in cases.ALL],
)
def test_each_layer_loss_and_optimizer(gpus: Gpus, name: str) -> None:
    assert_matches(gpus.any(), cases.ALL[name], 4)


@each_precision
def test_accumulation_with_empty_parts(gpus: Gpus, precision: str) -> None:
    case = replace(cases.UNEVEN, precision=precision)
    assert_matches(gpus.any(), case, 4, accumulate=3)


@pytest.mark.parametrize(("ranks", "precision"), [(2, "bf16"), (3, "f32")])
def test_ranks_with_uneven_and_empty_shares(gpus: Gpus, ranks: int, precision: str) -> None:
    case = replace(cases.UNEVEN, precision=precision)
    run = assert_matches(gpus.simulated(gpus=ranks), case, 4, ranks=ranks)
    assert run.summary["sent_bytes_per_step"] >= 4 * run.start["parameters"]


def test_ranks_with_several_buckets(gpus: Gpus) -> None:
    layers = cases.linear(1030), cases.leaky(0.2), cases.linear(1030), cases.linear(2)
    case = Case(cases.spec([5], "cross_entropy", *layers), cases.sgd(0.01), samples=3, batch=3)
    assert_matches(gpus.simulated(gpus=2), case, 2, ranks=2)


def test_a_repeated_run_gives_the_same_bits(gpus: Gpus) -> None:
    flags = replace(cases.UNEVEN, precision="bf16").flags(gpus.gradwire) | {"steps": 3}
    (first, expected), (second, weights) = (gpus.any().train(**flags) for _ in range(2))
    assert second.losses == first.losses
    assert all(torch.equal(weights[name], tensor) for name, tensor in expected.items())


def test_evaluation_comes_after_its_own_step(gpus: Gpus) -> None:
    case = cases.SINGLE["logits"]
    held_out = replace(case, samples=13).data(seed=3)
    path = gpus.gradwire.tensor_file("eval", held_out)
    run = gpus.any().run("train", **case.flags(gpus.gradwire), eval=path, steps=4)
    order = [(event["event"], event["step"]) for event in run.events[1:-1]]
    assert order == [("step", 1), ("step", 2), ("step", 3), ("eval", 3), ("step", 4), ("eval", 4)]
    for event in run.all("eval"):
        _, model = case.train(event["step"])
        output = model(held_out["x"].double())
        right = (output[:, 0] > 0) == held_out["y"]
        assert event["loss"] == pytest.approx(model.loss(output, held_out["y"]).item(), case.bound)
        assert event["accuracy"] == pytest.approx(right.double().mean().item())


@pytest.mark.parametrize(("ranks", "precision"), [(1, "f32"), (1, "tf32"), (1, "bf16"), (2, "f32")])
def test_predict(gpus: Gpus, ranks: int, precision: str) -> None:
    case = replace(cases.SINGLE["mse-image"], samples=13, precision=precision)
    flags = {key: case.flags(gpus.gradwire)[key] for key in ("model", "init", "data", "dtype")}
    gradwire = gpus.any() if ranks == 1 else gpus.simulated(gpus=ranks)
    output = gradwire.predict(**flags, batch=4, ranks=ranks)
    expected = rounding.forward(case.model(torch.float64), case.data()["x"].double(), precision)
    assert output.dtype == torch.float32
    assert relative_error(output, expected) <= case.bound / 10


@pytest.mark.slow
@each_precision
def test_a_narrow_discriminator_tells_trousers_from_sneakers(
    gpus: Gpus, fashion: Path, tmp_path: Path, precision: str
) -> None:
    flags = {"model": gpus.gradwire.model_file(NARROW), "batch": 8, "lr": 2e-3, "steps": 25}
    data = export(fashion, tmp_path / "images", limit=100)
    run = gpus.any().run("train", **flags, data=data, dtype=precision)
    assert run.summary["eval"]["accuracy"] >= 0.9
