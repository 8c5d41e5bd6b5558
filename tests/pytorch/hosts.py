"""Two test hosts, alpha and beta, as `scripts/two-hosts` makes them."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from command import ROOT

SCRIPT = str(ROOT / "scripts/two-hosts")

Wrapper = tuple[str, ...]


@dataclass
class Hosts:
    name: str

    def script(self, *arguments: str) -> Wrapper:
        return ("env", f"GRADWIRE_TEST_HOSTS={self.name}", SCRIPT, *arguments)

    def on(self, host: str) -> Wrapper:
        return self.script("on", host)

    def mpirun(self, on_alpha: int, on_beta: int) -> Wrapper:
        return self.script("mpirun", f"{on_alpha},{on_beta}")

    def ask(self, command: str) -> str:
        return subprocess.check_output(self.script(command), text=True)

    def sent_bytes(self) -> list[int]:
        """By alpha and by beta, so far."""
        return [int(count) for count in self.ask("bytes").split()]

    def assert_nothing_is_left(self) -> None:
        """No process, port or shared memory. A launcher's daemons may take a moment to go."""
        deadline = time.monotonic() + 5
        while left := self.ask("left"):
            assert time.monotonic() < deadline, left
            time.sleep(0.1)


@contextmanager
def two_hosts() -> Iterator[Hosts]:
    """Whatever still runs on them at the end is killed."""
    pipe = subprocess.PIPE
    with subprocess.Popen([SCRIPT, "hold"], stdin=pipe, stdout=pipe, text=True) as holder:
        assert holder.stdout
        name = holder.stdout.readline().strip()
        assert name, "scripts/two-hosts could not make the hosts"
        yield Hosts(name)
