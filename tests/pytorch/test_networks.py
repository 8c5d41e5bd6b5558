"""Batch norm, pools and residuals match PyTorch on any number of ranks, as do VGG and ResNet."""

import re
from dataclasses import replace

import pytest
import torch

import architectures
import plans
import reference
from cases import FLATTEN, RELU, adam, conv, linear, sgd, spec
from command import Gradwire, Run
from networks import (
    BLOCKS,
    DENSE_BLOCKS,
    GRAPHS,
    NORM,
    adaptive,
    known,
    random_graph,
    residual,
    steady,
)
from plans import assert_plan_matches
from reference import Case, assert_matches

# An epoch, whose last batch is short, and one more step.
STEPS = 4


def slow(*values: object) -> object:
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("name", GRAPHS)
def test_each_shape_of_graph(gradwire: Gradwire, name: str) -> None:
    reference.assert_rounding_is_small(GRAPHS[name], STEPS)
    for ranks in (1, 3):
        assert_matches(gradwire, GRAPHS[name], STEPS, ranks=ranks)


@pytest.mark.parametrize("seed", [*range(12), *map(slow, range(12, 60))])
def test_random_graphs(gradwire: Gradwire, seed: int) -> None:
    """Training and prediction share their buffers out differently."""
    case = random_graph(seed)
    assert_matches(gradwire, case, 1, ranks=1 + seed % 3)
    assert_predicts(gradwire, case)


def assert_predicts(gradwire: Gradwire, case: Case, **flags: object) -> None:
    files = {
        key: it for key, it in case.flags(gradwire).items() if key in ("model", "init", "data")
    }
    expected = case.model(torch.float64).eval()(case.data()["x"].double())
    assert reference.relative_error(gradwire.predict(**files, **flags), expected) < 1e-5


@pytest.mark.parametrize("plan", plans.PLANS)
def test_linear_layers_inside_residuals_under_each_plan(gradwire: Gradwire, plan: str) -> None:
    assert_plan_matches(gradwire, DENSE_BLOCKS, plan, STEPS, ranks=3, accumulate=2)
    assert_plan_matches(gradwire, GRAPHS["flattened-inside"], plan, STEPS, ranks=2)


@pytest.mark.parametrize(("ranks", "parts"), [(1, 2), (2, 3), (3, 2)])
def test_statistics_span_each_part(gradwire: Gradwire, ranks: int, parts: int) -> None:
    """Three parts of the last batch of 2 leave one empty, which must not count."""
    case = replace(BLOCKS, parts=parts)
    reference.assert_rounding_is_small(case, STEPS)
    assert_matches(gradwire, case, STEPS, ranks=ranks)


def test_evaluation_uses_running_statistics_and_leaves_them_be(gradwire: Gradwire) -> None:
    held_out = replace(BLOCKS, samples=10).data(seed=3)
    path = gradwire.tensor_file("eval", held_out)
    run = assert_plan_matches(gradwire, BLOCKS, "shard", STEPS, ranks=3, eval=path)
    assert [event["step"] for event in run.all("eval")] == [3, 4]
    reference.assert_evaluations_match(BLOCKS, run, held_out)


@pytest.mark.parametrize(
    ("name", "batch"),
    [
        *[(name, 5) for name in ("vgg11", "vgg19", "resnet18", "imagenet")],
        *[slow("vgg13", 5), slow("vgg16", 5), slow("resnet34", 5), slow("resnet50", 2)],
    ],
)
def test_a_step_of_each_known_network(gradwire: Gradwire, name: str, batch: int) -> None:
    case = steady(known(name, batch))
    for ranks in (1, 2, 3):
        assert_matches(gradwire, case, 1, ranks=ranks)


@pytest.mark.parametrize("name", ["vgg11", "resnet18"])
def test_a_step_of_adam(gradwire: Gradwire, name: str) -> None:
    """It magnifies the rounding of small gradients, which deeper networks have too much of."""
    case = replace(steady(known(name, 5)), settings=adam(0.01, eps=1e-3))
    reference.assert_rounding_is_small(case, 1)
    assert_matches(gradwire, case, 1, ranks=2)


@pytest.mark.parametrize("name", [*architectures.NAMES, "imagenet"])
def test_each_known_network_predicts(gradwire: Gradwire, name: str) -> None:
    assert_predicts(gradwire, known(name, 3), ranks=2)


@pytest.mark.parametrize(
    "name", [it if it in ("vgg11", "resnet18") else slow(it) for it in architectures.NAMES]
)
def test_kuanglius_weights_go_in_and_come_out(gradwire: Gradwire, name: str) -> None:
    """His checkpoints are of a `DataParallel`, whose names start with `module.`."""
    module = reference.unsettle(architectures.cifar(name))
    state = module.state_dict()
    init = gradwire.tensor_file("init", {f"module.{key}": it for key, it in state.items()})
    run, weights = gradwire.train(model=name, init=init, steps=0)
    assert run.start["parameters"] == sum(it.numel() for it in module.parameters())
    reference.assert_same_bits(weights, state)
    module.load_state_dict(weights, strict=True)


def test_batch_norm_starts_as_pytorchs_does(gradwire: Gradwire) -> None:
    model = gradwire.model_file(spec([3, 2, 2], "mse", NORM))
    _, weights = gradwire.train(model=model, steps=0)
    reference.assert_same_bits(weights, torch.nn.Sequential(torch.nn.BatchNorm2d(3)).state_dict())


def test_weights_may_lack_the_counts_but_not_the_statistics(gradwire: Gradwire) -> None:
    flags, state = BLOCKS.flags(gradwire), BLOCKS.model().tensors()
    old = {name: it for name, it in state.items() if it.is_floating_point()}
    _, weights = gradwire.train(**flags | {"init": gradwire.tensor_file("old", old)}, steps=2)
    assert weights["1.num_batches_tracked"] == 2

    for tensors, message in [
        ({name: it for name, it in state.items() if name != "1.running_var"}, "it lacks"),
        (state | {"1.running_var": -state["1.running_var"]}, "a variance below 0"),
        (state | {"1.running_mean": state["1.running_mean"] / 0}, "not a finite f32"),
        (state | {"1.num_batches_tracked": torch.tensor([1, 2])}, "one whole number"),
        (state | {"1.num_batches_tracked": torch.tensor(-1)}, "one whole number"),
    ]:
        result = gradwire.attempt("train", **flags | {"init": gradwire.tensor_file("bad", tensors)})
        assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def one_channel(gradwire: Gradwire, values: list[float], **flags: object) -> dict[str, float]:
    """The loss against zeros, and the tensors, after one step of a lone batch norm."""
    x = torch.tensor(values).reshape(-1, 1, 1, 1)
    data = gradwire.tensor_file("data", {"x": x, "y": torch.zeros(len(values), 1)})
    model = gradwire.model_file(spec([1, 1, 1], "mse", NORM | {"eps": 0.0}))
    run, weights = gradwire.train(model=model, data=data, steps=1, **flags)
    return {"loss": run.losses[0]} | {name[2:]: it.item() for name, it in weights.items()}


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("mean", [2.0, 30001.0])
def test_two_values_have_a_variance_of_1(gradwire: Gradwire, ranks: int, mean: float) -> None:
    """On three ranks, one holds nothing. The running variance is the unbiased one."""
    found = one_channel(gradwire, [mean - 1, mean + 1], ranks=ranks)
    expected = {"loss": 1.0, "running_mean": mean / 10, "running_var": 1.1}
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-6)


def test_running_statistics_that_overflow_are_not_saved(gradwire: Gradwire) -> None:
    x = torch.tensor([-1e20, 1e20]).reshape(-1, 1, 1, 1)
    data = gradwire.tensor_file("data", {"x": x, "y": torch.zeros(2, 1)})
    model, path = gradwire.model_file(spec([1, 1, 1], "mse", NORM)), gradwire.folder / "weights"
    result = gradwire.attempt("train", model=model, data=data, steps=1, save=path)
    assert (result.returncode, path.exists()) == (1, False)
    assert "not finite" in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"batch": 1}, "each batch has one sample"),
        ({"batch": 5, "accumulate": 3}, "use at most --accumulate 2"),
        ({"batch": 5}, "16 samples leave a last batch of 1;"),
        ({"batch": 13, "accumulate": 2}, "last batch of 3, which --accumulate cuts"),
        ({"batch": 5, "steps": 3}, None),
        ({"batch": 4, "accumulate": 2, "ranks": 3}, None),
    ],
)
def test_one_value_for_each_channel_is_refused_before_the_run(
    gradwire: Gradwire, flags: dict[str, int], message: str | None
) -> None:
    result = gradwire.attempt("train", **GRAPHS["norm-of-one-pixel"].flags(gradwire) | flags)
    assert result.returncode == (2 if message else 0), result.stderr
    if message:
        assert 'layer "1": batch norm needs more than one value' in result.stderr
        assert message in result.stderr
        assert '"step"' not in result.stdout


def norms(count: int, channels: int) -> Case:
    layers = [conv(channels, 1), *[NORM] * count, FLATTEN, linear(2)]
    return Case(spec([1, 2, 2], "cross_entropy", *layers), sgd(0.01))


def planned_bytes(run: Run) -> int:
    return sum(layer["bytes"] for layer in run.start["plan"])


def test_a_batch_norm_sends_its_moments_and_sums_once_as_planned(gradwire: Gradwire) -> None:
    channels = 24
    first, second = (
        gradwire.run("train", **norms(count, channels).flags(gradwire), steps=2, ranks=2)
        for count in (1, 2)
    )
    moments, sums, gradients = 8 * (1 + 2 * channels), 4 * 2 * channels, 4 * 2 * channels
    more = second.summary["sent_bytes_per_step"] - first.summary["sent_bytes_per_step"]
    assert more == moments + sums + gradients
    assert planned_bytes(second) - planned_bytes(first) == pytest.approx(more, abs=2)


def test_a_rate_that_was_meant_for_another_optimizer_gets_a_warning(gradwire: Gradwire) -> None:
    model = gradwire.model_file(BLOCKS.spec | {"train": sgd(0.1)})
    warning = "its lr of 0.1 is meant for sgd"
    assert warning in gradwire.run("train", model=model, steps=1, optimizer="adam").stderr
    assert warning not in gradwire.run("train", model=model, steps=1, optimizer="adam", lr=0).stderr


def test_the_memory_check_counts_what_a_run_takes(gradwire: Gradwire) -> None:
    """Two refusals tell the bytes for each sample, and two runs the peak that each adds."""
    layers = [conv(16, 1), *[residual(NORM, RELU, conv(16, 1), NORM), RELU] * 2, adaptive(1)]

    def flags(side: int, batch: int) -> dict[str, object]:
        model = gradwire.model_file(spec([1, side, side], "mse", *layers))
        return {"model": model, "batch": batch, "steps": 1, "threads": 1}

    def stated(side: int) -> int:
        limited = replace(gradwire, wrapper=("sh", "-c", 'ulimit -v 4000000 && exec "$@"', "sh"))
        refusal = limited.attempt("train", **flags(side, 1)).stderr
        (needed,) = re.findall(r"needs [^(]*\((\d+) bytes", refusal)
        return int(needed)

    each_pixel = (stated(8192) - stated(4096)) / (3 * 4096**2)
    small, large = (
        gradwire.run("train", **flags(64, it)).summary["peak_rss_mib"] for it in (2, 42)
    )
    assert large - small == pytest.approx(each_pixel * 40 * 64 * 64 / 2**20, rel=0.05)
