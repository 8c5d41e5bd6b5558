"""The trainer's findings and report, for any PyTorch loop."""

import math
import os
import random
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._library import Error, InputError
from ._layers import described, is_compiled, layers_of, titles
from ._mailbox import Mailbox
from ._probes import Probes, time_layers
from ._recording import Recording
from ._timeline import ACTIVE, Timeline

# Layers are timed in so many first steps, and then in one of so many, at no fixed period.
FIRST_DETAILED, DETAIL_RARITY = 4, 8
# Ranks pass their steps on once in this long, for each rank.
SECONDS_PER_RANK = 0.125


class Profile:
    """A context manager, from `profile`. Its findings and its report outlast the block."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._modules, self._layers = modules, layers_of(modules)
        self._undo, self._undo_detail = ExitStack(), ExitStack()
        self._running: tuple[Timeline, Mailbox] | None = None
        self._recording: Recording | None = None
        self._ranks, self._steps, self._shared_at = 1, 0, 0.0
        self._failure: str | None = None
        # Each linear layer's, in the first step.
        self._rows: dict[str, int] = {}
        # The same on every rank.
        self._dice = random.Random(0)
        self._are_compiled = any(map(is_compiled, modules.values()))

    def __enter__(self) -> Self:
        if ACTIVE or self._steps:
            raise Error("a profile runs once, and one at a time; give one gw.profile all modules")
        owned = [(p, name) for name, it in self._layers.items() for p in it.parameters(False)]
        device = owned[0][0].device if owned else torch.device("cpu")
        timeline = Timeline(device, {id(parameter): name for parameter, name in reversed(owned)})
        self._running = timeline, Mailbox()
        with ExitStack() as undo:
            ACTIVE.append(timeline)
            undo.callback(ACTIVE.clear)
            undo.enter_context(self._undo_detail)
            Probes(timeline, undo).watch(
                list(self._modules.values()), are_compiled=self._are_compiled
            )
            self._start_step(timeline)
            self._undo = undo.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._undo.close()
        try:
            self._share(is_last=True, waits=kind is None)
        except RuntimeError:
            # The store may have gone with the rank whose loss is the error.
            if kind is None:
                raise
        finally:
            self._running = None
        if kind is not None:
            self._failure = f"The loop ended with {kind.__name__}: {error}"

    def step(self, loss: Tensor | float | None = None) -> None:
        """Ends a step. A `loss` is plotted in the report."""
        if self._running is None:
            raise Error("call profile.step() inside the block: with gw.profile(model) as profile:")
        timeline, mailbox = self._running
        if isinstance(loss, Tensor):
            # A GPU's is read once the step's last event has passed, so nothing waits for it.
            loss = loss.detach().float().mean().to("cpu", non_blocking=True)
        timeline.end_step(math.nan if loss is None else loss)
        self._steps += 1
        is_due = time.monotonic() - self._shared_at > SECONDS_PER_RANK * mailbox.ranks
        if is_due or self._steps.bit_count() == 1:
            self._share()
        self._start_step(timeline)

    @property
    def findings(self) -> list[dict[str, Any]]:
        """What slows the loop, largest first. Inside the block, the last steps may be missing."""
        return self._analysed().findings()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes report.html and trace.json, with all ranks' steps. Any rank may call it."""
        recording = self._analysed()
        title = ", ".join(self._modules)
        subtitle = f"PyTorch {torch.__version__}, {self._ranks} rank{'s' * (self._ranks > 1)}"
        Path(folder).mkdir(parents=True, exist_ok=True)
        _replace(Path(folder, "report.html"), recording.report(title, subtitle, self._failure))
        _replace(Path(folder, "trace.json"), recording.trace())

    def _start_step(self, timeline: Timeline) -> None:
        self._undo_detail.close()
        is_sampled = self._steps < FIRST_DETAILED or self._dice.randrange(DETAIL_RARITY) == 0
        if is_sampled and not self._are_compiled:
            rows = self._rows if self._steps == 0 else {}
            time_layers(timeline, self._layers, rows, self._undo_detail)
        timeline.start_step()

    def _share(self, *, is_last: bool = False, waits: bool = False) -> None:
        if self._running is None:
            return
        timeline, mailbox = self._running
        own = timeline.take_steps(waits=waits)
        for step in mailbox.exchange(own, is_last=is_last, waits=waits):
            if self._recording is None:
                self._ranks = ranks = mailbox.ranks
                named = self._layers.items()
                layers = [described(name, it, self._rows.get(name, 0), ranks) for name, it in named]
                self._recording = Recording(ranks, layers)
            self._recording.add(step)
        self._shared_at = time.monotonic()

    def _analysed(self) -> Recording:
        if self._running is None and not self._steps and self._failure is None:
            raise Error("this profile has no steps; call profile.step() at the end of each")
        self._share()
        return self._recording or Recording(self._ranks, [])


def _replace(path: Path, contents: bytes) -> None:
    """Atomically, since every rank may be writing the same."""
    temporary = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    try:
        temporary.write_bytes(contents)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def profile(
    *modules: nn.Module | Iterable[nn.Module] | Mapping[str, nn.Module], **named: nn.Module
) -> Profile:
    """Times a loop over these modules, plain or in any wrapper, and finds what slows it.

    Every rank opens one, and calls `step` at the end of each step. With several modules, layers'
    names start with their module's keyword, or else its class.
    """
    listed: list[Any] = []
    for it in modules:
        if isinstance(it, Mapping):
            named = {**it, **named}
        else:
            listed += it if isinstance(it, Iterable) and not isinstance(it, nn.Module) else [it]
    if not (listed or named) or not all(
        isinstance(it, nn.Module) for it in [*listed, *named.values()]
    ):
        raise InputError("gw.profile takes one or more modules, such as gw.profile(model)")
    return Profile(dict(zip(titles(listed), listed, strict=True)) | named)
