"""The built-in models' layers fill a GPU of 132 multiprocessors, such as an H100."""

import pytest

from gpus import Gpus, of_kind

pytestmark = pytest.mark.cuda

# Blocks come in multiples of a layer's tiles, so few can have just 132.
FULL = 0.95 * 132


def products(gpus: Gpus, **flags: object) -> list[tuple[str, int]]:
    """Each conv kernel of one step, with its blocks."""
    simulator = {"capability": 9.0, "multiprocessors": 132, "launch_only": True}
    launches = of_kind(
        gpus.trace(simulator, "train", steps=1, sync="factors", **flags).calls, "launch"
    )
    return [(it["kernel"], it["grid"][0]) for it in launches if it["kernel"].startswith("conv_")]


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(
    ("model", "batch", "convs", "shortcuts"),
    [("discriminator", 1, 8, 0), ("vgg19", 32, 16, 0), ("resnet34", 32, 36, 3)],
)
def test_every_pass_has_a_block_for_each_multiprocessor(
    gpus: Gpus, model: str, batch: int, convs: int, shortcuts: int, dtype: str
) -> None:
    found = products(gpus, model=model, batch=batch, dtype=dtype)
    assert len(found) == 3 * convs - 1
    # A 1×1 shortcut can be too little work to be worth spreading, even in the smallest tiles.
    short = [kernel for kernel, blocks in found if blocks < FULL]
    assert len(short) <= 2 * shortcuts, found
    assert all(kernel.endswith("_small") for kernel in short)


def test_tiles_grow_with_the_batch(gpus: Gpus) -> None:
    def small(batch: int) -> int:
        found = products(gpus, model="vgg19", batch=batch, dtype="bf16")
        return sum(kernel.endswith("_small") for kernel, _ in found)

    assert small(32) > small(128) == 0
