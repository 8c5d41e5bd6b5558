"""Running commands, and small programs that call the driver, under scripts/simulate."""

import functools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

HERE = Path(__file__).parent
SIMULATE = [sys.executable, str(HERE.parents[1] / "scripts" / "simulate")]
TIMEOUT_SECONDS = 600
Result = subprocess.CompletedProcess[str]


def run(*arguments: str, **variables: str) -> Result:
    command, env = [*SIMULATE, *arguments], {**os.environ, **variables}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)


@functools.cache
def library() -> str:
    """The stand-in driver, built once."""
    return output(run("printenv", "GRADWIRE_SIM_LIBRARY"))


def simulate(*arguments: str, **variables: str) -> Result:
    return run(*arguments, **{"GRADWIRE_SIM_LIBRARY": library(), **variables})


def program(source: str, *flags: str, **variables: str) -> Result:
    source = "from ctypes import *\nfrom libcuda import *\n" + textwrap.dedent(source)
    return simulate(*flags, sys.executable, "-c", source, PYTHONPATH=str(HERE), **variables)


def output(result: Result) -> str:
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout.strip()
