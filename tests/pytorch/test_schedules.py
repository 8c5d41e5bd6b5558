"""Learning rates, and training under them, match PyTorch's schedulers."""

from dataclasses import replace

import pytest

import cases
import plans
import scheduling
from command import Gradwire
from reference import BOUND, assert_within, errors

CASE = plans.MODELS["after-convs"]


@pytest.mark.parametrize("schedule", ["constant", "step", "cosine"])
@pytest.mark.parametrize(("steps", "warmup"), [(1, 0), (8, 0), (7, 1), (10, 3), (9, 7), (3, 5)])
def test_rates_and_weights(gradwire: Gradwire, schedule: str, steps: int, warmup: int) -> None:
    flags = CASE.flags(gradwire) | {"schedule": schedule, "warmup": warmup}
    run, weights = gradwire.train(**flags, steps=steps)
    expected = scheduling.train(CASE, steps, schedule, warmup)
    assert [step["lr"] for step in run.all("step")] == pytest.approx(expected.rates, rel=1e-9)
    trained = expected.losses, expected.model
    assert_within(BOUND, errors(CASE, steps, run.losses, weights, trained))


def test_the_files_schedule_spans_epochs_on_several_ranks(gradwire: Gradwire) -> None:
    """AdamW's decay follows the rate too."""
    case = replace(CASE, settings=cases.adamw(0.01, weight_decay=0.5))
    flags = case.flags(gradwire) | plans.planned(gradwire, case, "mixed")
    gradwire.model_file(case.spec | {"train": {"schedule": "cosine", "warmup": 2, "epochs": 3}})
    run, weights = gradwire.train(**flags, ranks=2)
    expected = scheduling.train(case, 9, "cosine", 2)
    assert_within(BOUND, errors(case, 9, run.losses, weights, (expected.losses, expected.model)))
