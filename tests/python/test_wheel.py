import os
import sys
import zipfile

import pytest

from groups import ROOT, run

USE = """
import torch, torch.distributed as dist
dist.init_process_group("gradwire", store=dist.HashStore(), rank=0, world_size=1)
import gradwire, gradwire.torch as gw
model = gw.DistributedDataParallel(torch.nn.Linear(3, 2), sync="factors")
optimizer, before = gw.Adam(model.parameters(), lr=0.5), model.module.weight.clone()
model(torch.ones(1, 3)).sum().backward()
optimizer.step()
torch.testing.assert_close(model.module.weight, before - 0.5)
print(gradwire.__file__, gradwire.__version__, *sorted(gradwire.features()))
"""


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(tmp_path):
    assert run([sys.executable, "-m", "venv", tmp_path / "builder"]).returncode == 0
    pip = tmp_path / "builder/bin/pip"
    env = {name: value for name, value in os.environ.items() if name != "GRADWIRE_LIBRARY"}
    built = run(
        [pip, "wheel", "--no-deps", "-w", tmp_path, "./python"], cwd=ROOT, env=env, timeout=3600
    )
    assert built.returncode == 0, built.stdout + built.stderr
    [wheel] = tmp_path.glob("gradwire-*-py3-none-linux_*.whl")
    assert "gradwire/py.typed" in zipfile.ZipFile(wheel).namelist()
    site = tmp_path / "site"
    assert run([pip, "install", "--target", site, wheel], env=env).returncode == 0
    used = run([sys.executable, "-c", USE], cwd=tmp_path, env=env | {"PYTHONPATH": str(site)})
    file, version, *features = used.stdout.split() or pytest.fail(used.stderr)
    assert (file, version) == (str(site / "gradwire/__init__.py"), wheel.name.split("-")[1])
    assert ("cuda" in features) == (
        "cuda" in env.get("GRADWIRE_FEATURES", "cuda" * ("NVCC" in env))
    )
