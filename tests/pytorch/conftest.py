import pytest
import torch

pytest.register_assert_rewrite("command", "reference")

from command import Gradwire, find_binary  # noqa: E402


@pytest.fixture
def gradwire(tmp_path):
    return Gradwire(find_binary(), tmp_path)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
