"""Runs the command on a GPU: this machine's own if it will do, or else a simulated one."""

import json
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from command import ROOT, Gradwire, Run, as_flags

Event = dict[str, Any]


@cache
def real_capability(binary: Path) -> int | None:
    """That of the GPU which the command finds by itself, as 80 for sm_80."""
    with tempfile.TemporaryDirectory() as folder:
        result = Gradwire(binary, Path(folder), "cuda").attempt("train", model="fashion", steps=0)
    assert "no CUDA back end" not in result.stderr, f"build {binary} with --features cuda"
    if result.returncode == 2:
        return None
    assert result.returncode == 0, result.stderr
    return int(json.loads(result.stdout.splitlines()[0])["kernels"].removeprefix("sm_"))


@dataclass
class Gpus:
    gradwire: Gradwire
    real: int | None

    def any(self) -> Gradwire:
        """The command on a GPU that has every data type."""
        if self.real is not None and self.real >= 80:
            return replace(self.gradwire, device="cuda")
        return self.simulated()

    def simulated(self, **options: object) -> Gradwire:
        """The command under `scripts/simulate`, which takes these flags."""
        wrapper = (str(ROOT / "scripts/simulate"), *as_flags(options))
        return replace(self.gradwire, device="cuda", wrapper=wrapper)

    def trace(self, simulator: dict[str, object], command: str, **options: object) -> "Trace":
        """Runs one rank in the simulator, and reads its report."""
        folder = Path(tempfile.mkdtemp(dir=self.gradwire.folder))
        run = self.simulated(report=folder, **simulator).run(command, **options)
        (trace,) = Trace.all(run, folder)
        return trace


@dataclass
class Trace:
    """A run, and what it asked of the driver, in the host's order."""

    run: Run
    calls: list[Event]

    @staticmethod
    def all(run: Run, folder: Path) -> list["Trace"]:
        """One for each process that left a report in `folder`."""
        reports = (path.read_text().splitlines() for path in folder.iterdir())
        return [Trace(run, [json.loads(line) for line in lines]) for lines in reports]

    def periods(self, last_kernel: str) -> list[list[Event]]:
        """The calls up to and including each launch of a kernel whose name starts so."""
        periods: list[list[Event]] = [[]]
        for call in self.calls:
            periods[-1].append(call)
            if call["event"] == "launch" and call["kernel"].startswith(last_kernel):
                periods.append([])
        return periods[:-1]


def of_kind(calls: list[Event], kind: str) -> list[Event]:
    return [call for call in calls if call["event"] == kind]


def kernels(calls: list[Event]) -> list[str]:
    return [launch["kernel"] for launch in of_kind(calls, "launch")]
