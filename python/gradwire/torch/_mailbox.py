"""Passing each rank's steps to all the others, through PyTorch's store.

It makes no collective, so it never waits for a rank within the loop, and cannot upset their order.
"""

import json
import time
import warnings
from collections import deque
from typing import Any

import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store

from ._store import count_use, fresh_keys
from ._timeline import Label, Span, Step

# How long after this rank's first step the others have to start their profiles.
GRACE_SECONDS = 10.0


def _decode(step: list[Any], labels: list[Label]) -> Step:
    start, end, loss, rows = step
    spans = [Span(a, b, phase, labels[label], sent) for a, b, phase, label, sent in rows]
    return Step(start, end, loss, spans)


class Mailbox:
    def __init__(self) -> None:
        is_group = dist.is_initialized() and dist.get_world_size() > 1
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if is_group else (0, 1)
        self._store = fresh_keys(_get_default_store(), "profile", self.rank) if is_group else None
        if self._store:
            self._store.set(f"here/{self.rank}", "")
        self._deadline: float | None = None
        self._is_whole = not is_group
        self._steps: list[deque[Step]] = [deque() for _ in range(self.ranks)]
        # How many letters each rank has sent that have been read, and who has sent its last.
        self._letters = [0] * self.ranks
        self._ended: set[int] = set()

    def exchange(self, steps: list[Step], *, is_last: bool, waits: bool) -> list[list[Step]]:
        """Sends this rank's steps, and gives those that are now known for all ranks.

        If some rank turns out to have no profile, `ranks` becomes 1 before any are given.
        """
        self._steps[self.rank].extend(steps)
        if self._store:
            self._send(self._store, steps, is_last=is_last)
            self._count_heads(self._store, is_last=is_last, waits=waits)
        if self._store and self._is_whole:
            self._receive(self._store, waits=waits)
        ready = min(map(len, self._steps))
        given = [[queue.popleft() for queue in self._steps] for _ in range(ready)]
        # No more steps can be whole once a rank has ended.
        if any(not self._steps[rank] for rank in self._ended):
            for queue in self._steps:
                queue.clear()
        return given

    def _send(self, store: dist.Store, steps: list[Step], *, is_last: bool) -> None:
        labels = {span.label: 0 for step in steps for span in step.spans}
        labels = {label: at for at, label in enumerate(labels)}
        rows = [
            [*step[:3], [[*span[:3], labels[span.label], span.sent] for span in step.spans]]
            for step in steps
        ]
        letter = json.dumps({"labels": list(labels), "steps": rows, "is_last": is_last})
        store.set(f"letter/{self.rank}/{self._letters[self.rank]}", letter)
        self._letters[self.rank] += 1

    def _count_heads(self, store: dist.Store, *, is_last: bool, waits: bool) -> None:
        self._deadline = self._deadline or time.monotonic() + GRACE_SECONDS
        while not self._is_whole:
            absent = [rank for rank in range(self.ranks) if not store.check([f"here/{rank}"])]
            self._is_whole = not absent
            if absent and (time.monotonic() > self._deadline or (is_last and not waits)):
                self._go_alone(store, absent)
            elif not waits:
                return
            elif absent:
                time.sleep(0.05)

    def _go_alone(self, store: dist.Store, absent: list[int]) -> None:
        warnings.warn(
            f"rank {absent[0]} has no gw.profile, so waiting cannot be told from communication; "
            "open it on every rank",
            stacklevel=1,
        )
        # One rank counts this profile for the absent ones, so that the next pairs up again.
        if self.rank == min(set(range(self.ranks)) - set(absent)):
            for rank in absent:
                count_use(_get_default_store(), "profile", rank)
        self._send(store, [], is_last=True)
        store.set(f"done/{self.rank}", "")
        self._steps = [self._steps[self.rank]]
        self._store, self.rank, self.ranks, self._is_whole = None, 0, 1, True

    def _receive(self, store: dist.Store, *, waits: bool) -> None:
        for rank in range(self.ranks):
            while rank != self.rank and rank not in self._ended:
                key = f"letter/{rank}/{self._letters[rank]}"
                if not waits and not store.check([key]):
                    break
                letter = json.loads(store.get(key))
                self._letters[rank] += 1
                labels = [tuple(map(tuple, label)) for label in letter["labels"]]
                self._steps[rank].extend(_decode(step, labels) for step in letter["steps"])
                if letter["is_last"]:
                    self._ended.add(rank)
                if self.ranks == 2 or store.add(f"read/{key}", 1) == self.ranks - 1:
                    store.delete_key(key)
                    store.delete_key(f"read/{key}")
        if waits:
            store.set(f"done/{self.rank}", "")
            # The store may end with rank 0's process.
            if self.rank == 0:
                store.wait([f"done/{rank}" for rank in range(self.ranks)])
