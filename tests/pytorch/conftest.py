from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("command", "hosts", "launchers", "plans", "reference")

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


@pytest.fixture
def report(capsys: pytest.CaptureFixture[str]) -> Callable[[str], None]:
    """Shows a figure whether or not its test passes."""

    def show(text: str) -> None:
        with capsys.disabled():
            print(f"\n{text}")

    return show


@pytest.fixture(scope="session")
def fashion():
    assert FASHION.is_dir(), "run `scripts/setup fashion` to install dataset-fashion-mnist"
    return FASHION


@pytest.fixture(scope="session", autouse=True)
def _cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Each kind of group measures the machine at most once, and the user's figures are left be."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADWIRE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
