"""`--dtype bf16` on the CPU matches PyTorch with rounded operands, as a GPU does."""

from dataclasses import replace

import pytest
import torch

import cases
import reference
import rounding
from command import Gradwire
from networks import BLOCKS, DENSE_BLOCKS, GRAPHS
from plans import MODELS, ROWS, assert_plan_matches, planned
from reference import Case, assert_matches

# An epoch, whose last batch leaves a rank no sample, and one more step.
STEPS = 4


def in_bf16(case: Case) -> Case:
    return replace(case, precision="bf16")


def assert_a_step_matches(
    gradwire: Gradwire, case: Case, precision: str = "bf16", **flags: object
) -> None:
    """A tensor whose true gradient is 0, as a bias's is before batch norm, moves only by the noise
    of rounding, on either side. So it alone is not compared."""
    rounded = replace(case, precision=precision)
    run, weights = gradwire.train(**rounded.flags(gradwire), steps=1, **flags)
    found = reference.errors(rounded, 1, run.losses, weights)
    start, exact = case.model(torch.float64).tensors(), case.train(1)[1].tensors()
    idle = {name for name in start if (exact[name] - start[name]).abs().max() < reference.NO_CHANGE}
    assert all(name.endswith(".bias") for name in idle)
    reference.assert_within(reference.ROUNDED_BOUND, {it: found[it] for it in found.keys() - idle})


@pytest.mark.parametrize("plan", ["dense", "scattered", "factors", "shard"])
@pytest.mark.parametrize(
    ("ranks", "name"), [(1, "sigmoid"), (2, "after-convs"), (3, "negative-slope")]
)
def test_each_sync_mode(gradwire: Gradwire, plan: str, ranks: int, name: str) -> None:
    run = assert_plan_matches(gradwire, in_bf16(MODELS[name]), plan, STEPS, ranks=ranks)
    assert (run.start["device"], run.start["dtype"]) == ("cpu", "bf16")


@pytest.mark.parametrize(
    ("rows", "plan", "cap"),
    [(3, "shard", "avx512"), (70, "mixed", "avx2"), (19, "mixed", "portable")],
)
def test_few_rows_and_many(
    gradwire: Gradwire, monkeypatch: pytest.MonkeyPatch, rows: int, plan: str, cap: str
) -> None:
    monkeypatch.setenv("GRADWIRE_CPU", cap)
    assert_plan_matches(gradwire, in_bf16(ROWS[rows]), plan, 1, ranks=2, threads=2)


@pytest.mark.parametrize(
    "name", ["cross-entropy-targets", "bce-image", "mse", "conv-all-keys", "adamw"]
)
def test_layers_losses_and_optimizers(gradwire: Gradwire, name: str) -> None:
    assert_matches(gradwire, in_bf16(cases.ALL[name]), 1)


@pytest.mark.parametrize("name", GRAPHS)
def test_batch_norm_pools_and_residuals(gradwire: Gradwire, name: str) -> None:
    for ranks in (1, 3):
        assert_a_step_matches(gradwire, GRAPHS[name], ranks=ranks)


@pytest.mark.parametrize("plan", ["factors", "shard"])
def test_residuals_with_accumulation(gradwire: Gradwire, plan: str) -> None:
    for case in (replace(BLOCKS, parts=2), replace(DENSE_BLOCKS, parts=2)):
        assert_a_step_matches(gradwire, case, ranks=2, **planned(gradwire, case, plan))


@pytest.mark.parametrize("case", [cases.SINGLE["sgd"], BLOCKS], ids=["plain", "blocks"])
def test_operands_really_are_rounded(gradwire: Gradwire, case: Case) -> None:
    """The bound alone might also pass a run in f32."""
    run, weights = gradwire.train(**in_bf16(case).flags(gradwire), steps=1)
    rounded, exact = (reference.errors(it, 1, run.losses, weights) for it in (in_bf16(case), case))
    assert rounded["0.weight"] < exact["0.weight"] / 4


def test_prediction(gradwire: Gradwire) -> None:
    flags = in_bf16(BLOCKS).flags(gradwire)
    output = gradwire.predict(**{key: flags[key] for key in ("model", "init", "data", "dtype")})
    model, x = BLOCKS.model(torch.float64).eval(), BLOCKS.data()["x"].double()
    rounded = reference.relative_error(output, rounding.forward(model, x, "bf16"))
    assert rounded < reference.relative_error(output, model(x)) / 4


@pytest.mark.slow
def test_the_planner_measures_each_type_apart(
    gradwire: Gradwire, monkeypatch: pytest.MonkeyPatch
) -> None:
    cache = gradwire.folder / "cache"
    monkeypatch.setenv("GRADWIRE_CACHE", str(cache))
    model = gradwire.model_file(MODELS["leaky"].spec)
    kinds = []
    for dtype in ("f32", "bf16"):
        gradwire.run("plan", model=model, ranks=2, dtype=dtype)
        kinds.append(len(list(cache.rglob("*.jsonl"))))
    assert kinds[1] == 2 * kinds[0] > 0
