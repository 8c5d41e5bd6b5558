"""Runs `doctor` and `bench` on a simulated machine, whatever GPUs this one has."""

import json
import subprocess
from pathlib import Path

from command import ROOT, TIMEOUT_SECONDS, Run, find_binary


def simulate(machine: str, arguments: str, status: int = 0) -> Run:
    command = [ROOT / "scripts/simulate", *machine.split(), find_binary(), *arguments.split()]
    result = subprocess.run(
        [*command, "--json"], capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == status, result.stdout + result.stderr
    return Run([json.loads(line) for line in result.stdout.splitlines()])


def checked(run: Run) -> list[str]:
    return [f"{check['device']} {check['dtype']}" for check in run.all("check")]


def launched(reports: Path) -> set[str]:
    lines = [line for path in reports.iterdir() for line in path.read_text().splitlines()]
    return {it["kernel"] for it in Run([json.loads(line) for line in lines]).all("launch")}
