"""The built-in models at full size, and on real images."""

import statistics
import subprocess
import sys
from collections.abc import Callable

import pytest

import cases
import reference
from command import ROOT, Gradwire
from torch_model import Model

pytestmark = pytest.mark.slow

# The rate is large so that f32 weights show the small gradients of the first layers.
DISCRIMINATOR = reference.Case(cases.discriminator(), cases.sgd(100.0), samples=2, batch=2)


@pytest.fixture(scope="module")
def one_step() -> tuple[list[float], Model]:
    return DISCRIMINATOR.train(1)


def test_fashion_passes_84_percent_in_one_epoch(gradwire, fashion, report):
    flags = {"model": ROOT / "models/fashion.toml", "data": fashion, "ranks": 2, "sync": "auto"}
    runs = [gradwire.run("train", **flags, seed=seed) for seed in range(5)]
    assert [len(run.losses) for run in runs] == [938] * 5
    accuracies = [run.summary["eval"]["accuracy"] for run in runs]
    median = statistics.median(accuracies)
    report(f"Fashion-MNIST: median {median:.2%} of {', '.join(f'{a:.2%}' for a in accuracies)}")
    assert median > 0.84


def test_the_discriminator_tells_trousers_from_sneakers(gradwire, fashion, tmp_path, report):
    images = tmp_path / "images"
    export = [sys.executable, ROOT / "scripts/export-fashion", images, "--source", fashion]
    subprocess.run([*export, "--classes", "trouser", "sneaker", "--limit", "100"], check=True)
    run = gradwire.run("train", model="discriminator", data=images, steps=60, ranks=2, sync="auto")
    accuracy = run.summary["eval"]["accuracy"]
    report(f"Discriminator: {accuracy:.1%} of 200 held-out images after 60 steps")
    assert run.start["parameters"] == 138_905_153
    assert accuracy >= 0.9


def test_pytorchs_own_rounding_is_well_inside_the_bound():
    reference.assert_rounding_is_small(DISCRIMINATOR, 1)


@pytest.mark.parametrize("sync", ["dense", "factors", "shard"])
def test_one_step_of_the_discriminator_matches_pytorch(gradwire, report, one_step, sync):
    run, weights = gradwire.train(**DISCRIMINATOR.flags(gradwire), steps=1, ranks=2, sync=sync)
    assert run.modes["classifier.0"] == sync
    found = reference.errors(DISCRIMINATOR, 1, run.losses, weights, one_step)
    worst = max(found, key=found.get)
    report(f"Discriminator against PyTorch, {sync}: at most {found[worst]:.1e}, in {worst}")
    reference.assert_within(reference.BOUND, found)


@pytest.mark.parametrize(("sync", "most_gib"), [("auto", 1.5), ("shard", 1.5), ("factors", 2.0)])
def test_the_discriminators_big_gradient_is_neither_sent_nor_stored(
    gradwire: Gradwire, report: Callable[[str], None], sync: str, most_gib: float
) -> None:
    """Whole weights and Adam's moments take 1.55 GiB, and the big gradient would add 0.5."""
    summary = gradwire.run("train", ranks=2, batch=2, threads=1, steps=3, sync=sync).summary
    sent, peak = summary["sent_bytes_per_step"], summary["peak_rss_mib"]
    report(f"Discriminator, {sync}: {sent / 1e6:.1f} MB a step, and {peak:.0f} MiB at the peak")
    assert sent <= 22e6
    assert peak < most_gib * 1024
