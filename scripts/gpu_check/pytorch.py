"""The step that checks the Python package on PyTorch's CUDA tensors."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .run import ROOT, Command, Run, StepError, row

LIBRARY = "libgradwire.so"
MODULES = ["backend_cases", "gpu_cases", "profile_cases", "wrapper_cases"]


def pytorch(run: Run, _: list[str]) -> Iterator[str]:
    """PyTorch cannot run in the simulator, so a rehearsal has one case, on the CPU."""
    if not (run.binaries / LIBRARY).is_file():
        raise StepError(f"{run.binaries / LIBRARY} is missing; run scripts/gpu-check --prepare")
    settings = [f"GRADWIRE_LIBRARY={run.binaries / LIBRARY}", f"PYTHONPATH={ROOT / 'python'}"]
    settings += [
        f"GRADWIRE_TEST_DEVICE={'cpu' if run.rehearsal else 'cuda'}",
        "GLOO_SOCKET_IFNAME=lo",
    ]
    start: Command = ["env", *settings, sys.executable, ROOT / "tests/python/groups.py"]
    yield "| cases, on two ranks | passed |"
    yield "|---|--:|"
    for module in ["gpu_cases"] if run.rehearsal else MODULES:
        folder = Path(tempfile.mkdtemp(dir=run.scratch))
        only = ["case_a_stream_of_the_callers"] if run.rehearsal else []
        run.output([*start, "spawn", 2, "gradwire", module, folder, *only], uses_gpu=False)
        yield row(module, len(json.loads((folder / "0.json").read_text())))
