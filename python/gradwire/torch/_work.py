"""Running a group's collectives in order, at once or beside the caller."""

import queue
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._library import Error
from ._lane import Job


class Work(dist.Work):
    """A collective that has been started. On a GPU it is done here once it is queued."""

    def __init__(self, results: list[Tensor], device: torch.device | None = None) -> None:
        super().__init__()
        self._results, self._device = results, device
        self._future: Future[list[Tensor]] = Future(devices=[device] if device else None)
        self._done = threading.Event()
        self._error: Exception | None = None
        self._event: torch.cuda.Event | None = None

    def run(self, job: Job) -> None:
        try:
            job()
            if self._device:
                self._event = torch.cuda.current_stream(self._device).record_event()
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
        if self._event:
            torch.cuda.current_stream(self._device).wait_event(self._event)
        return True

    def is_completed(self) -> bool:
        return self._done.is_set() and (self._event is None or bool(self._event.query()))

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
    """Calls that return early go to a thread, or on a GPU to a second stream."""

    def __init__(self) -> None:
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._thread: threading.Thread | None = None
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        # Held for each job, so that the lane gets one call at a time from all threads.
        self._turn = threading.RLock()

    def start(
        self, job: Job, results: list[Tensor], sources: Sequence[Tensor] = (), *, is_async: bool
    ) -> Work:
        gpu = results[0].device if results and results[0].is_cuda else None
        work = Work(results, gpu)
        # A future's callback runs on the thread, and may wait there for a call of its own.
        is_callback = threading.current_thread() is self._thread
        if is_async and not gpu and not is_callback:
            self._enqueue(lambda: self._run(work, job))
            return work
        if not is_callback:
            self._jobs.join()
        if is_async and gpu:
            with torch.cuda.stream(self._second_stream(gpu, [*results, *sources])):
                self._run(work, job)
        else:
            self._run(work, job)
        if not is_async:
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

    def _second_stream(self, gpu: torch.device, tensors: list[Tensor]) -> torch.cuda.Stream:
        if gpu not in self._streams:
            self._streams[gpu] = torch.cuda.Stream(gpu, priority=-1)
        stream = self._streams[gpu]
        stream.wait_stream(torch.cuda.current_stream(gpu))
        for tensor in tensors:
            tensor.record_stream(stream)
        return stream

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
