import os

import pytest
import torch

from arrays import Gpu, Host

# test_c_gpu.py runs tests again in the simulator, with this set.
IS_ON_GPU = os.environ.get("GRADWIRE_TEST_DEVICE") == "cuda"


@pytest.fixture
def place():
    """Makes the memory of a rank's device."""
    torch.manual_seed(0)
    return lambda rank=0: Gpu(rank) if IS_ON_GPU else Host()


@pytest.fixture
def m(place):
    return place()


@pytest.fixture(autouse=True)
def _cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GRADWIRE_CACHE", str(tmp_path_factory.getbasetemp() / "figures"))
