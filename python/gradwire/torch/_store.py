"""Keys in PyTorch's store."""

import os

import torch.distributed as dist


def fresh_keys(store: dist.Store, purpose: str, rank: int) -> dist.Store:
    """Keys that no earlier use has left anything in, and that every rank's same call gets.

    torchrun's store outlives both a group and an attempt.
    """
    return dist.PrefixStore(f"{_prefix(purpose)}/{count_use(store, purpose, rank)}", store)


def count_use(store: dist.Store, purpose: str, rank: int) -> int:
    return int(store.add(f"{_prefix(purpose)}/uses/{rank}", 1))


def _prefix(purpose: str) -> str:
    return f"gradwire/{purpose}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
