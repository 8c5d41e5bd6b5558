"""Builds both sides of a comparison, and runs them."""

import json
import os
import platform
import shlex
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
PEERS = ROOT / "benches/peers"
MODEL = ROOT / "models/discriminator.toml"

# Both sides of a training row drop the same first steps, which fault their memory in.
WARMUP_STEPS = 2
# PyTorch is slower in some of its first seven steps, which must not be the median.
TIMED_STEPS = 11

# These would hold a side to other kernels or block sizes than it picks for this processor.
HANDICAPS = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "ONEDNN_MAX_CPU_ISA", "GRADWIRE_CPU"}
HANDICAPS |= {"GRADWIRE_AMX", "GRADWIRE_WINOGRAD"}
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in HANDICAPS}


@dataclass(frozen=True)
class ModelFile:
    """Stands in a command for the file of a built-in model."""

    name: str


Command = Sequence[str | int | Path | ModelFile]
Event = dict[str, Any]


def output(command: Command, *, show_progress: bool = False) -> str:
    """Runs a command, and ends the script with its messages if it fails."""
    words = [str(word) for word in command]
    errors = None if show_progress else subprocess.PIPE
    try:
        result = subprocess.run(
            words, cwd=ROOT, env=ENVIRONMENT, text=True, stdout=subprocess.PIPE, stderr=errors
        )
    except OSError as error:
        sys.exit(f"{words[0]}: {error.strerror}")
    if result.returncode != 0:
        sys.exit(f"{result.stderr or ''}{shlex.join(words)}: exit status {result.returncode}")
    return result.stdout


def events_of(command: Command) -> list[Event]:
    return [json.loads(line) for line in output(command).splitlines() if line.startswith("{")]


def median_step_ms(events: list[Event]) -> float | None:
    """Of a run of `gradwire train`."""
    steps: list[float] = [event["ms"] for event in events if event["event"] == "step"]
    return statistics.median(steps[WARMUP_STEPS:]) if steps else None


class Programs:
    """Both sides, installed and built."""

    def __init__(self, *, mpi: bool) -> None:
        setup: Command = [ROOT / "scripts/setup", *(["mpi"] if mpi else [])]
        self.python = Path(output(setup, show_progress=True).strip()) / "python"
        packages = ["--package", "gradwire", "--package", "gradwire-ffi"]
        output(["cargo", "build", "--locked", "--release", *packages], show_progress=True)
        metadata = json.loads(output(["cargo", "metadata", "--no-deps", "--format-version", 1]))
        self.release = release = Path(metadata["target_directory"]) / "release"
        self.gradwire = release / "gradwire"
        self.mpi_all_reduce = release / "mpi_all_reduce"
        output(["cc", "-O2", "-march=native", "-fopenmp", PEERS / "peak.c", "-o", release / "peak"])
        if mpi:
            output(["mpicc", "-O2", PEERS / "mpi_all_reduce.c", "-o", self.mpi_all_reduce])

    def with_files(self, arguments: Command) -> Command:
        def written(model: ModelFile) -> Path:
            path = self.release / f"{model.name}.toml"
            path.write_text(output([self.gradwire, "model", model.name]))
            return path

        return [written(it) if isinstance(it, ModelFile) else it for it in arguments]

    def peak(self, kind: str, threads: int) -> float:
        """The most operations or bytes a second."""
        return float(events_of([self.release / "peak", kind, threads])[-1]["per_second"])

    def ours(self, arguments: Command) -> Command:
        return [self.gradwire, *self.with_files(arguments), "--device", "cpu", "--json"]

    def pytorch(self, arguments: Command) -> Command:
        return [self.python, PEERS / "torch_bench.py", *self.with_files(arguments)]

    def open_mpi(self, arguments: Command) -> Command:
        # Two virtual processors may be two threads of one core, which is too few to bind by core.
        binding = ["--bind-to", "core"]
        if len(set(cpu_info("core id"))) == 1:
            binding = ["--use-hwthread-cpus", "--bind-to", "hwthread"]
        as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
        return ["mpirun", *as_root, *binding, "-n", 2, self.mpi_all_reduce, *arguments]


def cpu_info(field: str) -> list[str]:
    """One field of each processor, where Linux tells it."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return [line.partition(":")[2].strip() for line in lines if line.startswith(field)]


def has_flag(name: str) -> bool:
    return any(name in flags.split() for flags in cpu_info("flags"))


def has_bf16() -> bool:
    """Without these instructions, PyTorch has no fast bf16 to be compared with."""
    return has_flag("avx512_bf16")


def machine() -> str:
    processor = next(iter(cpu_info("model name")), platform.machine())
    sets = {"amx_bf16": "AMX", "avx512_bf16": "AVX-512 BF16", "avx512f": "AVX-512", "avx2": "AVX2"}
    widest = next((f" with {name}" for flag, name in sets.items() if has_flag(flag)), "")
    return f"{processor}{widest}, {os.cpu_count()} logical processors"
