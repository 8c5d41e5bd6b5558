"""Running a step's commands, within its time."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
# A step that takes longer is stopped, and still has time to write the report within 10 minutes.
STEP_SECONDS = 570

Command = Sequence[str | int | Path]
Event = dict[str, Any]


class StepError(Exception):
    """Why a step failed."""


class DoesNotApplyError(Exception):
    """Why a step has nothing to check on this GPU."""


@dataclass
class Run:
    """What the steps share."""

    binaries: Path
    log: Path
    scratch: Path
    rehearsal: bool
    rounds: int
    deadline: float = 0
    # The GPUs that commands may use. Ranks share the only one.
    gpus: int = 1
    # What a rehearsal's GPUs have.
    simulated_capability: str = "8.0"
    env: dict[str, str] = field(default_factory=dict)

    def output(self, command: Command, *, uses_gpu: bool = True) -> str:
        """Runs a command in the time that the step has left, and gives all that it printed."""
        simulate: Command = [sys.executable, ROOT / "scripts/simulate"]
        machine: Command = ["--capability", self.simulated_capability]
        machine = [*machine, "--gpus", self.gpus, "--nccl"] if self.gpus > 1 else machine
        prefix = [*simulate, *machine] if self.rehearsal and uses_gpu else []
        words = [str(word) for word in [*prefix, *command]]
        with tempfile.TemporaryFile() as file:
            env = os.environ | {"CRITERION_HOME": str(self.scratch)}
            # Plans come from figures that this check has measured, and it leaves none behind.
            env["GRADWIRE_CACHE"] = str(self.scratch / "figures")
            env["GRADWIRE_SHARE_GPU"] = str(int(self.gpus == 1))
            # Each step checks what it names, whatever the caller has turned on or off.
            env |= {"GRADWIRE_HOPPER": "0", "GRADWIRE_GRAPHS": "1"} | self.env
            try:
                child = subprocess.Popen(words, stdout=file, stderr=file, env=env, process_group=0)
            except OSError as error:
                raise StepError(f"{words[0]}: {error.strerror}") from error
            try:
                status = child.wait(self.deadline - time.monotonic())
                ending = f"exit status {status}" if status else ""
            except subprocess.TimeoutExpired:
                ending = f"stopped at the step's limit of {STEP_SECONDS} s"
            finally:
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)
                    child.wait()
            file.seek(0)
            text = file.read().decode(errors="replace")
        with self.log.open("a") as log:
            print(f"$ {shlex.join(words)}\n{text}{ending}", file=log)
        if ending:
            last = "\n".join(line[:500] for line in text.splitlines()[-25:])
            raise StepError(f"`{shlex.join(words)}`: {ending}\n\n```\n{last}\n```")
        return text

    def gradwire(self, *arguments: str | int | Path) -> list[Event]:
        return events(self.output([self.binaries / "gradwire", *arguments, "--json"]))

    def alternate(self, *turns: Callable[[], None]) -> None:
        """Gives each side a turn in each round, and changes who goes first."""
        for number in range(self.rounds):
            for turn in turns[:: -1 if number % 2 else 1]:
                turn()

    def gpu(self) -> Event:
        """The first GPU, as `doctor` lists it, and how many there are."""
        listed = self.gradwire("doctor", "--device", "cuda", "--only", "f32/worked/slope")
        driver = of_kind(listed, "driver")[0]
        gpu = of_kind(listed, "gpu")[0] | {"driver": driver["cuda"], "count": driver["gpus"]}
        if gpu["name"].startswith("Simulated") and not self.rehearsal:
            raise StepError("this GPU is the simulator's; use --rehearse")
        return gpu


def events(text: str) -> list[Event]:
    return [json.loads(line) for line in text.splitlines() if line.startswith('{"event"')]


def of_kind(found: list[Event], kind: str) -> list[Event]:
    return [event for event in found if event["event"] == kind]


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"
