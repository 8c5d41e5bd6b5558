"""Starts ranks of a training run, loses rank 1, and fails unless the others end as promised.

    lose_rank.py killed|stopped RANKS COMMAND…

A launcher would kill the others, and so hide a GPU that never gives up its wait.
"""

import json
import os
import signal
import subprocess
import sys
import time

PROMISED_SECONDS = 5
# Ranks must also start within it.
TIMEOUT_SECONDS = 30


def start(rank: int, size: int, command: list[str]) -> subprocess.Popen[str]:
    # Ranks on one host open no port, so its number only names their job.
    place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    place["MASTER_PORT"] = 1024 + os.getpid() % 64000
    env = os.environ | {name: str(value) for name, value in place.items()}
    return subprocess.Popen(
        [*command, "--timeout", str(TIMEOUT_SECONDS), "--json"],
        env=env | {"MASTER_ADDR": "localhost"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def lose(ranks: list[subprocess.Popen[str]], *, stop: bool) -> dict[str, object]:
    assert ranks[0].stdout
    if not any('"event":"step"' in line for line in ranks[0].stdout):
        sys.exit(f"training did not start: {ranks[0].communicate()[1]}")
    victim, lost = ranks[1], time.monotonic()
    victim.send_signal(signal.SIGSTOP if stop else signal.SIGKILL)
    deadline = lost + PROMISED_SECONDS + (TIMEOUT_SECONDS if stop else 0)
    messages = []
    for number, rank in enumerate(ranks):
        if rank is victim:
            continue
        try:
            errors = rank.communicate(timeout=max(deadline - time.monotonic(), 0.1))[1]
        except subprocess.TimeoutExpired:
            sys.exit(f"rank {number} had not ended after {deadline - lost:.0f} s")
        messages.append(errors.rpartition("error: ")[2].strip())
        if rank.returncode != 1 or "rank 1 " not in messages[-1]:
            sys.exit(f"rank {number} ended with status {rank.returncode}, and said: {errors}")
    return {"event": "ending", "seconds": time.monotonic() - lost, "message": messages[0]}


def main() -> None:
    loss, size, *command = sys.argv[1:]
    ranks = [start(rank, int(size), command) for rank in range(int(size))]
    try:
        print(json.dumps(lose(ranks, stop=loss == "stopped")))
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


if __name__ == "__main__":
    main()
