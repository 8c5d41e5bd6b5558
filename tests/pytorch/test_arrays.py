"""Arrays that NumPy and PyTorch wrote are read with their values."""

import numpy as np
import pytest
import torch

import cases
from reference import BOUND, assert_within, errors

SHAPE = [2, 3, 4]


def read_back(gradwire, data):
    """`x` as the command sees it, through a model that only flattens."""
    model = gradwire.model_file({"input": SHAPE, "layer": [cases.FLATTEN]})
    return gradwire.predict(model=model, init=gradwire.tensor_file("none", {}), data=data)


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", "<f2", "u1", "<i4", "<i8"])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_values(gradwire, tmp_path, save, order, dtype):
    low = 0 if dtype == "u1" else -200
    x = np.random.default_rng(0).uniform(low, 255, (5, *SHAPE)).astype(dtype, order=order)
    save(tmp_path / "data.npz", x=x)
    expected = torch.from_numpy(x.astype(np.float32).reshape(5, -1))
    assert torch.equal(read_back(gradwire, tmp_path / "data.npz"), expected)


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float16, torch.bfloat16, torch.uint8, torch.int32]
)
def test_safetensors_values(gradwire, dtype):
    x = (255 * torch.rand(5, *SHAPE, dtype=torch.float64)).to(dtype)
    data = gradwire.tensor_file("data", {"x": x})
    assert torch.equal(read_back(gradwire, data), x.float().flatten(1))


@pytest.mark.parametrize(
    ("name", "y_dtype"), [("sgd", "i8"), ("sgd", "u1"), ("logits", "f4"), ("mse-image", "f8")]
)
def test_training_on_a_compressed_fortran_npz(gradwire, tmp_path, name, y_dtype):
    case, path = cases.SINGLE[name], tmp_path / "data.npz"
    x, y = (tensor.numpy() for tensor in case.data().values())
    np.savez_compressed(path, x=x.astype("f8", order="F"), y=y.astype(y_dtype, order="F"))
    run, weights = gradwire.train(**case.flags(gradwire) | {"data": path}, steps=10, ranks=2)
    assert_within(BOUND, errors(case, 10, run.losses, weights))
