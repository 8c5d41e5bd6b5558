import os
import subprocess
import sys

import pytest

from header import ROOT


@pytest.mark.cuda
def test_kernels_and_collectives_on_the_callers_stream():
    tests = "tests/c/test_c_kernels.py", "tests/c/test_c_collectives.py::test_each_collective"
    command = ["scripts/simulate", "--gpus", "2", sys.executable, "-m", "pytest", "-q", *tests]
    env = os.environ | {"GRADWIRE_TEST_DEVICE": "cuda"}
    ended = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=900)
    assert ended.returncode == 0, ended.stdout + ended.stderr
