"""Running a group's collectives in order, at once or beside the caller."""

import queue
import threading
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._library import Error
from ._lane import Job


class Work(dist.Work):
    """A collective that has been started. It is done only once its results are, on a GPU too."""

    def __init__(self, results: list[Tensor], gpu: torch.device | None) -> None:
        super().__init__()
        self._results = results
        self._future: Future[list[Tensor]] = Future(devices=[gpu] if gpu else None)
        self._done = threading.Event()
        self._error: Exception | None = None

    def run(self, job: Job) -> None:
        try:
            job()
        except Exception as error:
            self._error = error
        self._done.set()
        if self._error:
            self._future.set_exception(self._error)  # type: ignore[arg-type]
        else:
            self._future.set_result(self._results)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._done.wait(timeout.total_seconds() if timeout else None):
            raise Error(f"a collective has not ended after {timeout}; a rank is late for it")
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._done.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> Future[list[Tensor]]:
        return self._future


class Runner:
    """Calls that return early go to a thread, which has a second stream on a GPU."""

    def __init__(self) -> None:
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._thread: threading.Thread | None = None
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        # Held for each job, so that the lane gets one call at a time from all threads.
        self._turn = threading.RLock()

    def start(self, job: Job, results: list[Tensor], *, is_async: bool) -> Work:
        gpu = results[0].device if results and results[0].is_cuda else None
        work = Work(results, gpu)
        # A future's callback runs on the thread, and may wait there for a call of its own.
        is_callback = threading.current_thread() is self._thread
        if is_async and not is_callback:
            job = self._on_second_stream(job, gpu) if gpu else job
            self._enqueue(lambda: self._run(work, job))
            return work
        if not is_callback:
            self._jobs.join()
        self._run(work, job)
        work.wait()
        return work

    def is_idle(self) -> bool:
        return not self._jobs.unfinished_tasks

    def stop(self) -> None:
        """Waits for the calls that have been started."""
        if self._thread and self._thread is not threading.current_thread():
            self._jobs.put(None)
            self._thread.join()
            self._thread = None

    def _run(self, work: Work, job: Job) -> None:
        def locked() -> None:
            # A result may have been made in inference mode, and none is part of a graph.
            with self._turn, torch.inference_mode():
                job()

        work.run(locked)

    def _on_second_stream(self, job: Job, gpu: torch.device) -> Job:
        """It follows what the caller's stream has been given so far."""
        if gpu not in self._streams:
            self._streams[gpu] = torch.cuda.Stream(gpu, priority=-1)
        stream, ready = self._streams[gpu], torch.cuda.current_stream(gpu).record_event()

        def moved() -> None:
            with torch.cuda.stream(stream):
                stream.wait_event(ready)
                job()
            stream.synchronize()

        return moved

    def _enqueue(self, task: Callable[[], None]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="gradwire", daemon=True)
            self._thread.start()
        self._jobs.put(task)

    def _serve(self) -> None:
        while task := self._jobs.get():
            try:
                task()
            finally:
                # Or its tensors would stay until the next one.
                del task
                self._jobs.task_done()
        self._jobs.task_done()
