"""Keys in PyTorch's store."""

import os

import torch.distributed as dist


def fresh_keys(store: dist.Store, purpose: str, rank: int) -> dist.Store:
    """Keys that no earlier use has left anything in, and that every rank's same call gets.

    torchrun's store outlives both a group and an attempt.
    """
    prefix = f"gradwire/{purpose}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    return dist.PrefixStore(f"{prefix}/{store.add(f'{prefix}/uses/{rank}', 1)}", store)
