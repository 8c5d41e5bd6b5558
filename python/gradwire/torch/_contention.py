"""The time that gloo's threads take from a backward pass, where they have no cores of their own."""

from contextlib import suppress
from pathlib import Path


def _scheduled(thread: Path) -> tuple[int, int]:
    """The nanoseconds that it has run, and has waited for a core. Only Linux tells."""
    try:
        ran, waited, *_ = map(int, (thread / "schedstat").read_text().split())
    except (OSError, ValueError):
        return 0, 0
    return ran, waited


class Contention:
    """Watches the threads that gloo has by now, which are those of every group that exists."""

    def __init__(self) -> None:
        self._threads = []
        for thread in Path("/proc/self/task").glob("*"):
            with suppress(OSError):
                if b"gloo" in (thread / "comm").read_bytes():
                    self._threads.append(thread)
        self._start = self._read()

    def restart(self) -> None:
        self._start = self._read()

    def lost(self) -> int:
        """This thread's nanoseconds without a core, as far as gloo's work explains them."""
        return max(0, min(now - then for now, then in zip(self._read(), self._start, strict=True)))

    def _read(self) -> tuple[int, int]:
        ran = sum(_scheduled(thread)[0] for thread in self._threads)
        return ran, _scheduled(Path("/proc/thread-self"))[1]
