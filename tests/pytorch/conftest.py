from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("command", "hosts", "launchers", "reference")

from command import Gradwire, find_binary  # noqa: E402
from gpus import Gpus, real_capability  # noqa: E402
from hosts import Hosts, two_hosts  # noqa: E402

FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture
def gradwire(tmp_path):
    return Gradwire(find_binary(), tmp_path)


@pytest.fixture
def gpus(gradwire):
    return Gpus(gradwire, real_capability(gradwire.binary))


@pytest.fixture
def hosts() -> Iterator[Hosts]:
    with two_hosts() as made:
        yield made


@pytest.fixture(scope="session")
def fashion():
    assert FASHION.is_dir(), "run `scripts/setup fashion` to install dataset-fashion-mnist"
    return FASHION


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
