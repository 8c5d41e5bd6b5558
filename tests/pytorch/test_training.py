"""Training on one rank matches PyTorch."""

from dataclasses import replace

import pytest
import torch

import cases
import reference
from reference import BOUND, assert_matches

INSTRUCTION_SETS = ["portable", "avx2", "avx512"]

one_and_ten_steps = pytest.mark.parametrize("steps", [1, 10])


@one_and_ten_steps
@pytest.mark.parametrize("name", cases.ALL)
def test_pytorchs_own_rounding_is_well_inside_the_bound(name, steps):
    reference.assert_rounding_is_small(cases.ALL[name], steps)


def test_a_rate_that_is_one_percent_off_does_not_match():
    case = cases.SINGLE["sgd"]
    losses, model = replace(case, settings=cases.sgd(0.101)).train(1)
    found = reference.errors(case, 1, losses, model.tensors())
    assert all(found[name] > BOUND for name in model.tensors())


@one_and_ten_steps
@pytest.mark.parametrize("name", cases.SINGLE)
def test_matches_pytorch(gradwire, name, steps):
    case = cases.SINGLE[name]
    run = assert_matches(gradwire, case, steps)
    assert run.start["parameters"] == sum(p.numel() for p in case.model().parameters())


@one_and_ten_steps
@pytest.mark.parametrize("name", ["wide", "conv-all-keys", "discriminator-adam", "bce-targets"])
@pytest.mark.parametrize("cap", INSTRUCTION_SETS)
def test_each_instruction_set(gradwire, monkeypatch, cap, name, steps):
    monkeypatch.setenv("GRADWIRE_CPU", cap)
    run = assert_matches(gradwire, cases.ALL[name], steps)
    assert INSTRUCTION_SETS.index(run.start["kernels"]) <= INSTRUCTION_SETS.index(cap)


@pytest.mark.parametrize("name", ["wide", "conv-depthwise", "discriminator-adam"])
@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_any_number_of_threads(gradwire, threads, name):
    assert_matches(gradwire, cases.ALL[name], 10, threads=threads)


def test_the_files_settings_are_used_and_flags_win(gradwire):
    case = cases.SINGLE["sgd-momentum-decay"]
    files = case.flags(gradwire)
    table = case.settings | {"lr": 5.0, "batch": case.batch, "epochs": 9, "no_shuffle": True}
    run, weights = gradwire.train(
        model=gradwire.model_file(case.spec | {"train": table}),
        init=files["init"],
        data=files["data"],
        lr=case.settings["lr"],
        steps=10,
    )
    reference.assert_within(BOUND, reference.errors(case, 10, run.losses, weights))


def test_the_defaults_are_one_epoch_of_adam_in_batches_of_32(gradwire):
    case = reference.Case(cases.CONVNET, {"optimizer": "adam"}, samples=70, batch=32)
    reference.assert_rounding_is_small(case, 3)
    flags = case.flags(gradwire)
    del flags["optimizer"], flags["batch"]
    run, weights = gradwire.train(**flags)
    reference.assert_within(BOUND, reference.errors(case, 3, run.losses, weights))


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_shuffled_epoch_uses_each_sample_once(gradwire, ranks):
    # At a rate of 0 and a batch of 1, a step's loss tells which sample it took.
    case = replace(cases.LOSSES["mse-targets"], settings=cases.sgd(0.0), samples=11, batch=1)
    flags = case.flags(gradwire)
    del flags["no_shuffle"]
    run = gradwire.run("train", **flags, epochs=2, ranks=ranks)
    by_sample, _ = case.train(case.samples)
    distances = torch.tensor(run.losses)[:, None] - torch.tensor(by_sample)
    first, second = distances.abs().argmin(dim=1).reshape(2, -1).tolist()
    assert sorted(first) == sorted(second) == list(range(case.samples))
    assert sorted(first) != first != second
