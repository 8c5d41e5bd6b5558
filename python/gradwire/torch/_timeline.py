"""What this rank does, as a chain of marks on its device's clock."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _abi

# Time between a backward pass or a step, and whatever comes next, which says what it was for.
GAP = -1
UNTIMED = -2

# The layers of a span, each with its size.
Label = tuple[tuple[str, int], ...]
Time = int | torch.cuda.Event


class Span(NamedTuple):
    start: int
    end: int
    phase: int
    label: Label
    sent: int


class Step(NamedTuple):
    """In nanoseconds since 1970."""

    start: int
    end: int
    loss: float
    spans: list[Span]


@dataclass(slots=True)
class Mark:
    """It lasts until the next."""

    time: Time
    phase: int
    label: Label = ()
    sent: int = 0


class Timeline:
    """On a GPU, marks are events in its stream, which are read once it has passed them."""

    def __init__(self, device: torch.device, layers: dict[int, str]) -> None:
        """`layers` has each parameter's, by its id."""
        self._gpu, self._layers = device if device.type == "cuda" else None, layers
        self._labels: dict[tuple[int, ...], Label] = {}
        self._marks: list[Mark] = []
        self._ended: list[tuple[list[Mark], Tensor | float]] = []
        self._is_inside = False
        if self._gpu:
            torch.cuda.synchronize(self._gpu)
        # A reading of the clock, and the time that it stands for.
        self._known = self._now(), time.time_ns()

    @property
    def phase(self) -> int:
        return self._marks[-1].phase if self._marks else UNTIMED

    def start_step(self) -> None:
        self._marks = [Mark(self._now(), GAP)]

    def end_step(self, loss: Tensor | float) -> None:
        self.name_gaps(UNTIMED)
        self._ended.append(([*self._marks, Mark(self._now(), UNTIMED)], loss))
        self._marks = []

    def switch(self, phase: int, label: Label = ()) -> None:
        if self._marks and not self._is_inside:
            self._marks.append(Mark(self._now(), phase, label))

    def start_sending(self, parameters: Sequence[Tensor], sent: int, lost: int = 0) -> None:
        """For a collective whose end is the next mark.

        It has already taken `lost` nanoseconds from the CPU's computation before it, which gives
        them up evenly.
        """
        if not self._marks or self._is_inside:
            return
        computing = list(takewhile(lambda it: it.phase == _abi.PHASE_COMPUTE, self._marks[::-1]))
        sending = Mark(self._now(), _abi.PHASE_COMMUNICATION, self._label(parameters), sent)
        self._marks.append(sending)
        start, end = computing[-1].time if computing else None, sending.time
        if lost and isinstance(start, int) and isinstance(end, int) and end > start:
            kept = max(end - start - lost, 0)
            for mark in [*computing, sending]:
                assert isinstance(mark.time, int)
                mark.time = start + (mark.time - start) * kept // (end - start)

    def name_gaps(self, phase: int) -> None:
        """Says what the gaps since the last computation were for."""
        for mark in reversed(self._marks):
            if mark.phase == _abi.PHASE_COMPUTE:
                break
            if mark.phase == GAP:
                mark.phase = phase

    @contextmanager
    def span(self, phase: int, parameters: Sequence[Tensor] = (), sent: int = 0) -> Iterator[None]:
        """Interrupts what is going on. Nothing within it is told apart."""
        if self._is_inside or not self._marks:
            yield
            return
        outer, self._is_inside = self._marks[-1], True
        self._marks.append(Mark(self._now(), phase, self._label(parameters), sent))
        try:
            yield
        finally:
            self._is_inside = False
            is_sending = outer.phase == _abi.PHASE_COMMUNICATION
            self.switch(*((_abi.PHASE_WAITING, ()) if is_sending else (outer.phase, outer.label)))

    def take_steps(self, *, waits: bool) -> list[Step]:
        """Those that have ended. A GPU's last may be left for later, unless it `waits`."""
        steps = []
        while self._ended:
            marks, loss = self._ended[0]
            last = marks[-1].time
            if not isinstance(last, int):
                if not waits and not last.query():
                    break
                last.synchronize()
            times = [self._read(mark.time) for mark in marks]
            each = zip(marks, times, times[1:], strict=False)
            spans = [Span(a, b, it.phase, it.label, it.sent) for it, a, b in each if it.phase >= 0]
            steps.append(Step(times[0], times[-1], float(loss), spans))
            del self._ended[0]
        return steps

    def _now(self) -> Time:
        if self._gpu is None:
            return time.perf_counter_ns()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return event

    def _read(self, reading: Time) -> int:
        """From the reading before, since a GPU gives the difference in f32."""
        before, then = self._known
        if isinstance(reading, int):
            assert isinstance(before, int)
            passed = reading - before
        else:
            assert not isinstance(before, int)
            reading.synchronize()
            passed = round(1e6 * before.elapsed_time(reading))
        if passed > 0:
            self._known = reading, then + passed
        return self._known[1]

    def _label(self, parameters: Sequence[Tensor]) -> Label:
        key = tuple(map(id, parameters))
        if key not in self._labels:
            sizes: dict[str, int] = {}
            for parameter in parameters:
                if (layer := self._layers.get(id(parameter))) is not None:
                    sizes[layer] = sizes.get(layer, 0) + parameter.numel()
            self._labels[key] = tuple(sizes.items())
        return self._labels[key]


# That of the profile that is running, if one is.
ACTIVE: list[Timeline] = []


def span(
    phase: int, parameters: Sequence[Tensor] = (), sent: int = 0
) -> AbstractContextManager[None]:
    return ACTIVE[0].span(phase, parameters, sent) if ACTIVE else nullcontext()
