"""What needs a real GPU. scripts/gpu-check runs these, and the other cases on CUDA tensors."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import gradwire.torch as gw
from twins import DEVICE, Twins, assert_close, gloo, inputs, mlp, rank


def case_a_stream_of_the_callers():
    module = torch.get_device_module(DEVICE)
    stream, slow = (
        module.Stream(),
        torch.zeros([4096 if DEVICE.type == "cuda" else 4] * 2).to(DEVICE),
    )
    module.synchronize()

    def backward(model, step):
        model(twins.x(step, 4, 24)).square().sum().backward()
        # Work on any other stream would overtake this.
        late = (slow @ slow)[0, 0] + 1
        for parameter in model.parameters():
            parameter.grad.mul_(2 * late)

    with module.stream(stream):
        twins = Twins(mlp(24, 40, 3))
        twins.train(backward, factored=["0", "2"])
    module.synchronize()


def case_sync_batch_norm():
    ranks = dist.get_world_size()
    whole = nn.Sequential(nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6), mlp(6, 2)).to(DEVICE)
    model = gw.DistributedDataParallel(
        nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole))
    )
    x, shares = inputs(0, 3 + rank(), 5), [None] * ranks
    dist.all_gather_object(shares, x.cpu(), gloo())
    model(x).square().sum().backward()
    (whole(torch.cat(shares).to(DEVICE)).square().sum() / ranks).backward()
    for (name, ours), theirs in zip(model.named_parameters(), whole.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, 1e-4, name)
    assert_close(model.module[1].running_var, whole[1].running_var, 1e-5, "the running variance")


def case_data_parallel():
    """A lone GPU holds both replicas."""
    own = torch.cuda.current_device()
    devices = [own, (own + 1) % torch.cuda.device_count()]
    model = nn.DataParallel(nn.Linear(1000, 250).to(DEVICE), devices)
    with gw.profile(model) as profile:
        for step in range(6):
            model(inputs(step, 4, 1000)).sum().backward()
            profile.step()
    assert [it["bytes"] for it in profile.findings if it["kind"] == "replication"] == [
        4 * 1001 * 250
    ]
