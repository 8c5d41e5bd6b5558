"""The back end "gradwire" beside gloo, on every rank."""

import copy
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import gradwire
from twins import DEVICE, assert_close, gloo, inputs, mlp, rank

NUMBERS = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int8, torch.uint8]
NUMBERS += [torch.int32, torch.int64, torch.bool]


def size():
    return dist.get_world_size()


def small(seed, *shape, dtype=torch.float32):
    """Whole numbers, whose sums and products are exact in every type."""
    return inputs(seed, *shape).clamp(0, 3).round().to(dtype)


def beside_gloo(call):
    """`call(group)` gives tensors."""
    torch.testing.assert_close(call(None), call(gloo()), rtol=0, atol=0)


def case_all_reduce():
    for dtype in NUMBERS:
        for op in (ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT):

            def call(group, dtype=dtype, op=op):
                tensor = small(1, 5, 7, dtype=dtype)
                dist.all_reduce(tensor, op, group)
                return tensor.to(torch.float64).clamp(max=1) if dtype == torch.bool else tensor

            beside_gloo(call)
    mean = torch.full([3], 6.0 * rank(), device=DEVICE)
    dist.all_reduce(mean, ReduceOp.AVG)
    assert mean.tolist() == [3 * (size() - 1)] * 3


def case_views_scalars_and_nothing():
    whole = torch.arange(12.0, device=DEVICE).view(3, 4)
    expected = whole.clone()
    expected[:, 1] *= size()
    dist.all_reduce(whole[:, 1])
    assert torch.equal(whole, expected)
    turned = whole.T if rank() else whole.T.contiguous()
    dist.all_reduce(turned)
    assert torch.equal(turned, size() * expected.T)
    scalar, weight = torch.tensor(1j, device=DEVICE), nn.Parameter(torch.ones(2, device=DEVICE))
    for tensor in (scalar, weight, torch.empty(0, 3, device=DEVICE)):
        dist.all_reduce(tensor)
    assert (scalar.item(), weight.tolist()) == (size() * 1j, [size()] * 2)
    with torch.inference_mode():
        made = torch.ones(2, 2, device=DEVICE).T[0]
        dist.all_reduce(made, async_op=True).wait()
    assert made.tolist() == [size()] * 2


def case_copies():
    for dtype in [*NUMBERS, torch.int16]:

        def call(group, dtype=dtype):
            dtype = torch.int32 if group and dtype == torch.int16 else dtype
            own, shared = small(2, 2 * size(), 3, dtype=dtype), small(3, 4, dtype=dtype)
            pieces = [torch.empty_like(own) for _ in range(size())]
            joined, swapped = own.new_empty(size() * len(own), 3), torch.empty_like(own)
            dist.broadcast(shared, size() - 1, group)
            dist.all_gather(pieces, own, group)
            dist.all_gather_single(joined, own, group)
            dist.all_to_all_single(swapped, own, group=group)
            return [it.double() for it in (shared, *pieces, joined, swapped)]

        beside_gloo(call)


def case_uneven_shares():
    own = torch.full([rank(), 2], float(rank()), device=DEVICE)
    pieces = [own.new_empty(other, 2) for other in range(size())]
    dist.all_gather(pieces, own)
    assert [it.tolist() for it in pieces] == [[[other] * 2] * other for other in range(size())]
    share = torch.empty_like(own)
    dist.reduce_scatter(share, pieces)
    assert torch.equal(share, size() * own)
    swapped = own.new_empty(sum(range(size())), 2)
    dist.all_to_all_single(swapped, own.repeat(size(), 1), list(range(size())), [rank()] * size())
    assert torch.equal(swapped, torch.cat(pieces))


def case_in_place():
    whole = torch.zeros(size(), 2, device=DEVICE)
    whole[rank()] = rank() + 1
    dist.all_gather_single(whole, whole[rank() :][:1])
    assert whole[:, 1].tolist() == list(range(1, size() + 1))
    dist.reduce_scatter_single(whole[rank() :][:1], whole)
    assert whole[rank()].tolist() == [size() * (rank() + 1)] * 2


def case_objects():
    own, every = {"rank": "é" * 100 * rank()}, [{"rank": "é" * 100 * it} for it in range(size())]
    gathered, shared, at_root, dealt = [None] * size(), [own], [None] * size(), [None]
    dist.all_gather_object(gathered, own)
    dist.broadcast_object_list(shared, 1)
    dist.gather_object(own, at_root if rank() == 1 else None, 1)
    dist.scatter_object_list(dealt, every if rank() == 1 else None, 1)
    assert (gathered, shared, dealt) == (every, [every[1]], [own])
    assert at_root == (every if rank() == 1 else [None] * size())


def case_async_calls_return_before_the_others_come():
    tensors = [torch.full([1000], float(at), device=DEVICE) for at in range(5)]
    # Rank 0 passes this barrier only if its calls have returned.
    is_early = rank() == 0
    if not is_early:
        dist.barrier(gloo())
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    if is_early:
        assert not works[0].is_completed()
        with pytest.raises(gradwire.Error, match="has not ended"):
            works[0].wait(timedelta(milliseconds=1))
        dist.barrier(gloo())
    doubled = works[4].get_future().then(lambda done: 2 * done.value()[0])
    last = torch.ones(1, device=DEVICE)
    dist.all_reduce(last)
    assert all(work.wait() for work in works)
    assert [tensor[-1].item() for tensor in tensors] == [at * size() for at in range(5)]
    assert (doubled.wait()[0].item(), last.item()) == (8 * size(), size())
    assert dist.barrier(async_op=True).wait()


def case_new_group():
    members = [0, size() - 1]
    group = dist.new_group(members)
    if rank() in members:
        assert dist.get_backend(group) == "gradwire"
        tensor = torch.tensor([rank() + 1.0], device=DEVICE)
        dist.all_reduce(tensor, group=group)
        dist.broadcast(tensor, members[1], group)
        assert tensor.item() == size() + 1
        dist.destroy_process_group(group)


def case_a_timeout_names_the_late_rank():
    group = dist.new_group(timeout=timedelta(seconds=5))
    if rank() != 1:
        with pytest.raises(RuntimeError, match=r"rank 1"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()
    dist.destroy_process_group(group)


def case_calls_that_differ_fail_on_every_rank():
    for async_op in (False, True):
        group = dist.new_group()

        def call(group=group, async_op=async_op):
            work = dist.all_reduce(torch.ones(3 + rank()), group=group, async_op=async_op)
            work.get_future().wait()

        with pytest.raises(RuntimeError, match=r"rank \d"):
            call()
        dist.destroy_process_group(group)


def case_anything_else_raises_by_name():
    one, other = torch.ones(1), (rank() + 1) % size()
    for name, call in {
        "send": lambda: dist.send(one, other),
        "recv": lambda: dist.recv(one, other),
        "irecv": lambda: dist.irecv(one),
        "reduce": lambda: dist.reduce(one, 0),
        "all_to_all": lambda: dist.all_to_all([one] * size(), [one] * size()),
        "ReduceOp.BXOR": lambda: dist.all_reduce(one.int(), ReduceOp.BXOR),
        "ReduceOp.AVG": lambda: dist.all_reduce(one.int(), ReduceOp.AVG),
        "sparse": lambda: dist.all_reduce(one.to_sparse()),
        "monitored_barrier": dist.monitored_barrier,
    }.items():
        with pytest.raises(RuntimeError, match=rf"\b{name}"):
            call()
    dist.barrier()


def case_the_calls_of_sync_batch_norm():
    """As PyTorch's function makes them, for a batch that ranks share unevenly."""
    x = inputs(5, 2 + rank(), 3)
    own = torch.cat([x.mean(0), x.var(0, correction=0), x.new_tensor([len(x)])])
    table = own.new_empty(1, size() * len(own))
    dist.all_gather_single(table, own, dist.group.WORLD, async_op=False)
    means, _, counts = table.view(size(), -1).split(3, 1)
    assert counts.flatten().tolist() == [2 + other for other in range(size())]
    sums = torch.cat([x.sum(0), x.square().sum(0)])
    expected = sums.clone()
    dist.all_reduce(sums, ReduceOp.SUM, dist.group.WORLD, async_op=False)
    dist.all_reduce(expected, group=gloo())
    torch.testing.assert_close([sums, (means * counts).sum(0)], [expected, expected[:3]])


def case_pytorchs_own_wrapper():
    for options, hook in [
        ({}, None),
        ({"find_unused_parameters": True}, default_hooks.allreduce_hook),
    ]:
        net = nn.Sequential(mlp(6, 9), nn.BatchNorm1d(9), mlp(9, 2)).to(DEVICE, torch.float64)
        wrap = nn.parallel.DistributedDataParallel
        ours, theirs = wrap(copy.deepcopy(net), **options), wrap(net, process_group=gloo())
        if hook:
            ours.register_comm_hook(None, hook)
        for step in range(3):
            for model in (ours, theirs):
                model(inputs(step, 4, 6, dtype=torch.float64)).square().sum().backward()
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert_close(one.grad, other.grad, 1e-12, "a gradient")


def case_a_forked_child_leaves_the_group_alone():
    child = os.fork()
    if not child:
        try:
            dist.barrier()
        except gradwire.Error as error:
            os._exit("fork" not in str(error))
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier()
