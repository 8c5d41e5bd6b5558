import copy
import io

import pytest
import torch
from torch import nn

import gradwire
import gradwire.torch as gw

PAIRS = [(gw.Adam, torch.optim.Adam), (gw.AdamW, torch.optim.AdamW)]


def network(dtype=torch.float32):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 5), nn.Linear(5, 1))
    return net.to(dtype=dtype, memory_format=torch.channels_last)


def train(net, optimizer, steps, scheduler=None):
    for step in steps:
        x = torch.randn(4, 2, 3, 3, generator=torch.Generator().manual_seed(step))

        def closure(x=x, step=step):
            optimizer.zero_grad()
            # The last layer misses some steps, so its count of them falls behind.
            loss = net[: 3 + step % 2](x.to(net[0].weight.dtype)).square().mean()
            loss.backward()
            return loss

        assert optimizer.step(closure) > 0
        if scheduler:
            scheduler.step()


def assert_alike(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("kinds", PAIRS)
@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.float32, {}),
        (torch.float32, {"weight_decay": 0.1, "eps": 1e-4, "lr": torch.tensor(0.01)}),
        (torch.float32, {"fused": True}),
        (torch.float32, {"amsgrad": True}),
        (torch.float32, {"maximize": True}),
        (torch.float64, {}),
    ],
)
def test_steps_with_groups_and_a_scheduler_match_pytorchs(kinds, dtype, settings):
    nets = [network(dtype), network(dtype)]
    for net, kind in zip(nets, kinds, strict=True):
        groups = [{"params": net[0].parameters(), "lr": 0.02}, {"params": net[2].parameters()}]
        optimizer = kind(groups, **copy.deepcopy(settings))
        optimizer.add_param_group({"params": net[3].parameters(), "betas": (0.5, 0.9)})
        train(net, optimizer, range(6), torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, 7))
    assert_alike(*nets)


@pytest.mark.parametrize("kinds", [*PAIRS, *(pair[::-1] for pair in PAIRS), (gw.Adam, gw.Adam)])
def test_a_state_dict_moves_either_way(kinds):
    whole, net = network(), network()
    plain = torch.optim.AdamW if issubclass(kinds[0], torch.optim.AdamW) else torch.optim.Adam
    reference, first, file = (
        plain(whole.parameters(), 0.01),
        kinds[0](net.parameters(), 0.01),
        io.BytesIO(),
    )
    train(whole, reference, range(6))
    train(net, first, range(3))
    torch.save(first.state_dict(), file)
    second = kinds[1](net.parameters(), 0.5)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    train(net, second, range(3, 6))
    assert_alike(net, whole)
    ours, theirs = second.state_dict(), reference.state_dict()
    assert ours["param_groups"] == theirs["param_groups"]
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=1e-4, atol=1e-7)


def test_whole_numbers_do_as_betas():
    nets = [network(), network()]
    train(nets[0], gw.Adam(nets[0].parameters(), 0.01, [0, 0.99]), range(3))
    train(nets[1], torch.optim.Adam(nets[1].parameters(), 0.01, (0.0, 0.99)), range(3))
    assert_alike(*nets)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_and_a_rate_just_below_zero():
    nets = [network(), network()]
    for net, kind in zip(nets, PAIRS[0], strict=True):
        optimizer = kind([*net.parameters(), net[2].weight], 0.01)
        train(net, optimizer, range(3))
        optimizer.param_groups[0]["lr"] = -1e-19
        train(net, optimizer, [3])
    assert_alike(*nets)


def test_a_graph_from_before_a_step_is_refused():
    net = network()
    stale = net(torch.ones(1, 2, 3, 3)).sum()
    train(net, gw.Adam(net.parameters()), [1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_another_models_state_is_refused():
    old, new = nn.Linear(1, 1), nn.Linear(3, 1)
    optimizers = [gw.Adam(it.parameters()) for it in (old, new)]
    for layer in (old, new):
        layer(torch.ones(layer.in_features)).backward()
    optimizers[0].step()
    optimizers[1].load_state_dict(optimizers[0].state_dict())
    with pytest.raises(gradwire.InputError, match=r"\[1, 1\] for a parameter of \[1, 3\]"):
        optimizers[1].step()
