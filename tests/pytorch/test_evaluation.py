"""Evaluation and `predict` give PyTorch's figures."""

from dataclasses import replace

import pytest
import torch

import cases
from reference import BOUND, relative_error

# A forward pass has none of the cancellation that the change in a weight has.
FORWARD_BOUND = 1e-5


def evaluate(model, data):
    """The loss and the accuracy over a whole set."""
    with torch.no_grad():
        output = model(data["x"].double())
    if model.outputs > 1:
        predicted = output.argmax(dim=1)
    else:
        predicted = output[:, 0] > (0.0 if model.spec["loss"] == "bce_with_logits" else 0.5)
    return model.loss(output, data["y"]).item(), (predicted == data["y"]).double().mean().item()


@pytest.mark.parametrize(("ranks", "samples"), [(1, 41), (2, 41), (3, 41), (5, 3)])
@pytest.mark.parametrize("name", ["sgd", "cross-entropy", "logits", "bce"])
def test_evaluation_after_each_epoch_and_at_the_end(gradwire, name, ranks, samples):
    case = cases.SINGLE[name]
    held_out = replace(case, samples=samples).data(seed=3)
    path = gradwire.tensor_file("eval", held_out)
    run = gradwire.run("train", **case.flags(gradwire), eval=path, steps=7, ranks=ranks)

    events = run.all("eval")
    assert [event["step"] for event in events] == [3, 6, 7]
    for event in [*events, run.summary["eval"] | {"step": 7}]:
        loss, accuracy = evaluate(case.train(event["step"])[1], held_out)
        assert event["loss"] == pytest.approx(loss, rel=BOUND)
        assert event["accuracy"] == pytest.approx(accuracy, abs=1e-6)


def test_a_run_of_whole_epochs_is_evaluated_once_for_each(gradwire):
    case = cases.SHARES["uneven-mse"]
    flags, data = case.flags(gradwire), case.data()
    run = gradwire.run("train", **flags, eval=flags["data"], epochs=2)
    assert [event["step"] for event in run.all("eval")] == [3, 6]
    _, model = case.train(6)
    loss = model.loss(model(data["x"].double()), data["y"]).item()
    assert run.summary["eval"]["loss"] == pytest.approx(loss, rel=BOUND)


@pytest.mark.parametrize(
    "name",
    ["sgd", "bce", "mse-image", "mse-flattened-image", "conv-all-keys", "discriminator-sgd"],
)
def test_predict_needs_neither_loss_nor_labels(gradwire, name):
    case = replace(cases.SINGLE[name], samples=75)
    x = case.data()["x"]
    output = gradwire.predict(
        model=gradwire.model_file({key: case.spec[key] for key in ("input", "layer")}),
        init=gradwire.tensor_file("init", case.model().tensors()),
        data=gradwire.tensor_file("data", {"x": x}),
    )
    assert output.dtype == torch.float32
    assert relative_error(output, case.model(torch.float64)(x.double())) <= FORWARD_BOUND
