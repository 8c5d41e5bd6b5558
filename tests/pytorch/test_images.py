"""Image files give the pixels that Pillow gives."""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import cases
from reference import BOUND, Case

HEIGHT, WIDTH = 10, 14

# In levels of 255. Pillow rounds to a whole level after a conversion to grey, and after each of a
# resize's two passes. JPEG's standard lets decoders differ by one in each of Y, Cb and Cr.
EXACT, GREY, RESIZED, JPEG = 1e-4, 1.0, 2.0, 3.0


def noise(mode="RGB", height=HEIGHT, width=WIDTH):
    rgba = torch.randint(256, (height, width, 4), dtype=torch.uint8)
    image = Image.fromarray(rgba.numpy())
    return image.convert("RGB").quantize(50) if mode == "P" else image.convert(mode)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def pillows_pixels(paths, channels=3):
    """`[N, C, H, W]`, from 0 to 1."""
    images = []
    for path in paths:
        with Image.open(path) as image:
            converted = image.convert({1: "L", 3: "RGB"}[channels])
        resized = converted.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR)
        images.append(np.atleast_3d(np.array(resized)))
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).double() / 255


def assert_pixels(gradwire, data, expected, levels):
    model = gradwire.model_file({"input": list(expected.shape[1:]), "layer": [cases.FLATTEN]})
    pixels = gradwire.predict(model=model, init=gradwire.tensor_file("none", {}), data=data)
    torch.testing.assert_close(
        255 * pixels.double(), 255 * expected.flatten(1), rtol=0, atol=levels
    )


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        *[("a.png", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
        *[("a.bmp", mode, {}) for mode in ("RGB", "L", "P")],
        ("a.webp", "RGB", {"lossless": True}),
        ("a.webp", "RGBA", {"lossless": True, "exact": True}),
    ],
)
def test_lossless_formats(gradwire, tmp_path, name, mode, options, channels):
    path = save(noise(mode), tmp_path / name, **options)
    assert_pixels(
        gradwire, path, pillows_pixels([path], channels), EXACT if channels == 3 else GREY
    )


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_jpeg(gradwire, tmp_path, mode, progressive):
    path = save(noise(mode), tmp_path / "a.JPG", subsampling=0, progressive=progressive)
    assert_pixels(gradwire, path, pillows_pixels([path]), JPEG)


def test_sixteen_bits_are_scaled_and_not_clipped(gradwire, tmp_path):
    values = torch.randint(1 << 16, (HEIGHT, WIDTH))
    path = save(Image.fromarray(values.numpy().astype(np.uint16)), tmp_path / "a.png")
    assert_pixels(gradwire, path, values[None, None].double() / 65535, GREY)


@pytest.mark.parametrize(("mode", "channels"), [("RGB", 3), ("RGBA", 3), ("L", 3), ("RGB", 1)])
def test_mixed_sizes_are_stretched(gradwire, tmp_path, mode, channels):
    sizes = [(1, 1), (4, 5), (10, 31), (23, 14), (37, 6), (97, 120)]
    folder = tmp_path / "images"
    paths = [save(noise(mode, *size), folder / f"{n}.png") for n, size in enumerate(sizes)]
    assert_pixels(gradwire, folder, pillows_pixels(paths, channels), RESIZED)


# In bytewise order, which is neither alphabetical nor numerical.
FILES = ["Zebra/b.png", "Zebra/deep/er/a.png", "ant/10.png", "ant/9.png", "ant/C.PNG", "ant/c2.bmp"]
LABELS = torch.tensor([0, 0, 1, 1, 1, 1])


@pytest.fixture
def dataset(tmp_path):
    """Two splits of two classes, with the clutter that Macs and notebooks leave."""
    root = tmp_path / "dataset"
    for split in (root / "train", root / "test"):
        for name in [*FILES, ".ipynb_checkpoints/a.png", "ant/.ipynb_checkpoints/a.png"]:
            save(noise(), split / name)
        for name in [".DS_Store", "ant/._9.png", "ant/notes.txt"]:
            (split / name).write_bytes(b"\0\5\26\7")
    return root


def test_predict_reads_the_test_split_in_bytewise_order(gradwire, dataset):
    assert_pixels(gradwire, dataset, pillows_pixels(dataset / "test" / f for f in FILES), EXACT)


def linear_case(loss, outputs):
    return Case(cases.spec([3, HEIGHT, WIDTH], loss, cases.FLATTEN, cases.linear(outputs)))


def test_folders_give_the_labels(gradwire, dataset):
    case = linear_case("cross_entropy", 2)
    flags = case.flags(gradwire) | {"data": dataset, "batch": 1, "lr": 0.0}
    run = gradwire.run("train", **flags, epochs=1, ranks=2)

    model = case.model(torch.float64)
    train, test = (model(pillows_pixels(dataset / s / f for f in FILES)) for s in ("train", "test"))
    losses = torch.nn.functional.cross_entropy(train, LABELS, reduction="none")
    assert run.losses == pytest.approx(losses.tolist(), rel=BOUND)
    assert run.summary["eval"]["loss"] == pytest.approx(model.loss(test, LABELS).item(), rel=BOUND)


@pytest.mark.parametrize(("loss", "outputs"), [("cross_entropy", 2), ("bce_with_logits", 1)])
def test_csv_names_each_files_class(gradwire, tmp_path, dataset, loss, outputs):
    case = linear_case(loss, outputs)
    weights, table = tmp_path / "weights.safetensors", tmp_path / "classes.csv"
    flags = case.flags(gradwire) | {"data": dataset, "batch": 6, "lr": 0.01}
    gradwire.run("train", **flags, steps=100, save=weights)
    # A flat folder has no class names of its own, so they must come from the weights.
    paths = [tmp_path / "flat" / f"{n}, copy{Path(name).suffix}" for n, name in enumerate(FILES)]
    paths[0].parent.mkdir()
    for name, path in zip(FILES, paths, strict=True):
        path.write_bytes((dataset / "train" / name).read_bytes())
    gradwire.run("predict", model=flags["model"], init=weights, data=paths[0].parent, out=table)

    state = {name: tensor.double() for name, tensor in load_file(weights).items()}
    logits = pillows_pixels(paths).flatten(1) @ state["1.weight"].T + state["1.bias"]
    if outputs == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
    scores, classes = logits.softmax(dim=1).max(dim=1)
    assert torch.equal(classes, LABELS)

    header, *rows = csv.reader(table.read_text().splitlines())
    assert header == ["file", "class", "score"]
    assert [Path(row[0]).name for row in rows] == [path.name for path in paths]
    assert [row[1] for row in rows] == [name.split("/")[0] for name in FILES]
    assert [float(row[2]) for row in rows] == pytest.approx(scores.tolist(), rel=BOUND)


def test_a_resumed_run_numbers_its_classes_as_its_first_weights_did(gradwire, tmp_path):
    """Even when those weights are gone."""
    for folder, labels in [("all", "abc"), ("some", "bc")]:
        for label in labels:
            save(noise(), tmp_path / folder / label / "0.png")
    layers = cases.FLATTEN, cases.linear(3)
    model = gradwire.model_file(cases.spec([3, HEIGHT, WIDTH], "cross_entropy", *layers))
    first = tmp_path / "first"
    gradwire.run("train", model=model, data=tmp_path / "all", steps=1, save=first)
    flags = {"model": model, "data": tmp_path / "some", "init": first}
    whole = gradwire.run("train", **flags, steps=4)
    flags |= {"checkpoint": tmp_path / "kept", "resume": True}
    gradwire.run("train", **flags, steps=2)
    first.unlink()
    assert gradwire.run("train", **flags, steps=4).losses == whole.losses[2:]


@pytest.mark.slow
def test_a_million_images_are_streamed(gradwire, tmp_path):
    """Their pixels would take 2.9 GiB as bytes."""
    for part in range(50):
        first = save(noise("RGB", 32, 32), tmp_path / f"images/{part % 2}/{part}/0.png")
        for number in range(1, 20_000):
            os.link(first, f"{first.parent}/{number}.png")
    model = cases.spec([3, 32, 32], "cross_entropy", cases.FLATTEN, cases.linear(2))
    run = gradwire.run(
        "train", model=gradwire.model_file(model), data=tmp_path / "images", steps=300
    )
    shutil.rmtree(tmp_path / "images")
    assert run.start["samples"] == 1_000_000
    assert run.summary["peak_rss_mib"] < 100
