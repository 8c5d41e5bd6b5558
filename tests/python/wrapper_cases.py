"""gw.DistributedDataParallel beside PyTorch's wrapper over gloo, on every rank."""

import contextlib
import copy
import gc
import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwire
import gradwire.torch as gw
from twins import (
    DEVICE,
    Twins,
    assert_close,
    assert_same_on_all_ranks,
    choices,
    gloo,
    inputs,
    is_factors,
    mlp,
    rank,
    variants,
)


class Net(nn.Module):
    """Layers by name, and a function for their forward pass."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args):
        return self.function(self, *args)


def squares(twins, *shape):
    return lambda model, step: model(twins.x(step, *shape)).square().mean().backward()


def case_plain():
    for twins in variants(lambda: mlp(24, 40, 3)):
        twins.train(squares(twins, 4, 24), factored=["0", "2"])
    for twins in variants(lambda: mlp(24, 40, 3), sync="dense", bucket_cap_mb=0.001):
        twins.train(squares(twins, 4, 24), factored=[])


def case_any_shape_of_input_and_writes_to_the_output():
    def make():
        return nn.Sequential(nn.Linear(9, 7), nn.ReLU(inplace=True), nn.Linear(7, 2, bias=False))

    for shape in [(9,), (2, 3, 9), (5, 2, 4, 9)]:
        for twins in variants(make):
            twins.train(squares(twins, *shape), 2, factored=["0", "2"])


def case_different_row_counts():
    for twins in variants(lambda: mlp(24, 40, 3)):

        def backward(model, step, twins=twins):
            # Each rank has none in some step.
            model(twins.x(step, (rank() + step) % 3, 2 + rank(), 24)).square().sum().backward()

        twins.train(backward, factored=["0", "2"])


def case_frozen():
    def make():
        net = mlp(8, 16, 12, 3)
        net[0].requires_grad_(False)
        net[2].bias.requires_grad_(False)
        net[4].weight.requires_grad_(False)
        return net

    for twins in variants(make):
        twins.train(squares(twins, 4, 8), factored=["2"])
        assert twins.ours.plan[0] == {
            "layer": "0",
            "sync": "dense",
            "bytes": 0,
            "reason": "it is frozen, so nothing is sent",
        }


def case_unfrozen_later():
    net = mlp(8, 16, 3).to(DEVICE)
    net[0].requires_grad_(False)
    model = gw.DistributedDataParallel(net, sync="factors")
    model(inputs(0, 2, 8)).sum().backward()
    twins = Twins(copy.deepcopy(net).requires_grad_(True))
    net.requires_grad_(True).zero_grad()
    for it in (model, twins.theirs):
        it.zero_grad()
        it(inputs(1, 2, 8)).sum().backward()
    assert_close(net[0].weight.grad, twins.theirs.module[0].weight.grad, 1e-5, "dW")
    assert_close(net[0].bias.grad, twins.theirs.module[0].bias.grad, 1e-5, "db")


def branches():
    def forward(net, x, names):
        return sum((net.get_submodule(name)(x) for name in names), net.always(x))

    return Net(forward, **{name: nn.Linear(6, 5) for name in ["always", "a", "b", "never"]})


def case_unused():
    for sync in ("factors", "dense"):
        for twins in variants(branches, find_unused_parameters=True, sync=sync):

            def backward(model, step, twins=twins):
                names = [["a"], ["b"], []][(rank() + step) % 3] if step != 1 else []
                model(twins.x(step, 3, 6), names).square().sum().backward()

            twins.train(backward, 4)
            assert twins.ours.module.never.weight.grad is None


def case_unused_with_no_flag():
    twins = Twins(branches(), find_unused_parameters=True)
    twins.ours = gw.DistributedDataParallel(twins.ours.module, sync="dense", bucket_cap_mb=1e-4)
    twins.optimizers = dict(zip([twins.theirs, twins.ours], twins.optimizers.values(), strict=True))
    names = ["a"] if rank() == 0 else []
    twins.train(lambda model, step: model(twins.x(step, 3, 6), names).sum().backward())


def case_tied_linear_layers():
    def make():
        net = mlp(10, 10, 10)
        net[2].weight = net[0].weight
        return net

    for twins in variants(make):
        twins.train(squares(twins, 3, 10), factored=["0"])


def case_a_layer_tied_to_an_embedding():
    def make(first):
        layers = {"embed": nn.Embedding(11, 6), "out": nn.Linear(6, 11)}
        layers["out"].weight = layers["embed"].weight
        layers = {first: layers[first]} | layers
        return Net(lambda net, x: net.out(net.embed(x).tanh()), **layers)

    tokens = torch.tensor([rank(), 7, 7], device=DEVICE)
    for first in ("embed", "out"):
        for twins in variants(lambda first=first: make(first)):
            twins.train(lambda model, _: model(tokens).square().sum().backward(), factored=[])


def case_a_layer_called_twice():
    def make():
        return Net(lambda net, x: net.twice(net.twice(x).tanh()), twice=nn.Linear(7, 7))

    for twins in variants(make):
        twins.train(squares(twins, 3, 7), factored=["twice"])


def case_a_weight_used_outside_its_layer():
    def forward(net, x, is_used):
        return net.last(net.first(x)).square().sum() + (
            net.first.weight.sin().sum() if is_used else 0
        )

    def make():
        return Net(forward, first=nn.Linear(7, 6), last=nn.Linear(6, 2))

    for twins in variants(make):
        twins.train(
            lambda it, step, t=twins: it(t.x(step, 3, 7), True).backward(), factored=["last"]
        )
        assert "used outside" in twins.ours.plan[0]["reason"]
    for twins in variants(make):
        # On one rank alone, and in some steps.
        twins.train(lambda it, at, t=twins: it(t.x(at, 3, 7), rank() == at % 2 == 1).backward(), 5)
        twins.assert_factored(["first", "last"])
    for twins in variants(lambda: mlp(7, 6)):

        def decayed(model, step, twins=twins):
            (model(twins.x(step, 3, 7)).sum() + model.module[0].weight.norm()).backward()

        twins.train(decayed, factored=[])


def case_scaled_weights():
    def make():
        def forward(net, x):
            return gw.linear(x, net.layer.weight, net.layer.bias * 0.5, scale=0.3).tanh()

        return Net(forward, layer=nn.Linear(12, 5))

    for rows in (3, 40):
        for twins in variants(make):
            twins.theirs.module.function = lambda net, x: F.linear(
                x, net.layer.weight * 0.3, net.layer.bias * 0.5
            ).tanh()
            twins.train(penalised(twins, rows, 12), factored=["layer"])


def penalised(twins, *shape):
    def backward(model, step):
        x = twins.x(step, *shape).requires_grad_()
        scores = model(x)
        [slope] = torch.autograd.grad(scores.sum(), x, create_graph=True)
        (scores.mean() + slope.square().sum()).backward()

    return backward


def case_a_double_backward():
    for twins in variants(lambda: mlp(8, 16, 1)):
        twins.train(penalised(twins, 3, 8), factored=["0", "2"])


def case_gradients_that_are_returned():
    for twins in variants(lambda: mlp(8, 16, 1)):

        def backward(model, step, twins=twins):
            loss = model(twins.x(step, 3, 8)).square().sum()
            slopes = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
            assert all(type(slope) is torch.Tensor for slope in slopes)
            (loss + sum(slope.square().sum() for slope in slopes)).backward()

        twins.train(backward)


def accumulating(twins, *, under_no_sync):
    def backward(model, step):
        for part in range(3):
            with model.no_sync() if under_no_sync and part < 2 else contextlib.nullcontext():
                x = twins.x(3 * step + part, 1 + (rank() + part) % 2, 8)
                model(x).square().sum().backward()
                # The factors are copies.
                x.zero_()

    return backward


def case_accumulation():
    for under_no_sync in (True, False):
        for set_to_none in (True, False):
            for twins in variants(lambda: mlp(8, 16, 3)):
                backward = accumulating(twins, under_no_sync=under_no_sync)
                twins.train(backward, factored=["0", "2"], set_to_none=set_to_none)


def case_no_sync_leaves_gradients_local():
    twins = Twins(mlp(8, 5))
    for model in twins.optimizers:
        with model.no_sync():
            model(twins.x(0, 2, 8)).sum().backward()
    for name, ours, theirs in twins.pairs():
        assert_close(ours.grad, theirs.grad, 1e-6, name)


def case_gradients_that_ranks_change_between_exchanges():
    changes = [
        lambda gradient: gradient.mul_(1 + rank()),
        lambda gradient: gradient.add_(rank()),
        lambda gradient: gradient.data.add_(rank()),
        lambda gradient: rank() == 1 and gradient.zero_(),
    ]
    for change in changes:
        for twins in variants(lambda: mlp(8, 5)):

            def backward(model, step, twins=twins, change=change):
                model(twins.x(step, 2, 8)).sum().backward()
                change(model.module[0].weight.grad)
                model(twins.x(step + 9, 2, 8)).sum().backward()

            twins.train(backward, 2)


def case_clipping():
    for foreach in (None, True, False):
        for twins in variants(lambda: mlp(8, 16, 3)):
            norms = []

            def backward(model, step, twins=twins, norms=norms, foreach=foreach):
                squares(twins, 4, 8)(model, step)
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=foreach))

            twins.train(backward, factored=["0", "2"])
            assert norms[0] > 0.01
            assert_close(torch.stack(norms[1::2]), torch.stack(norms[::2]), twins.tolerance, "norm")
    clips = [
        lambda parameters: nn.utils.clip_grad_value_(parameters, 0.01),
        lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.01, float("inf")),
    ]
    for clip in clips:
        for twins in variants(lambda: mlp(8, 16, 3)):
            twins.train(
                lambda it, at, t=twins, f=clip: (squares(t, 4, 8)(it, at), f(it.parameters()))
            )


def case_autocast():
    for dtype, factored in [(torch.bfloat16, ["0", "2"]), (torch.float16, [])]:
        twins = Twins(mlp(24, 40, 3))
        # PyTorch rounds each rank's weight gradient to this type, but a product of factors is not.
        twins.tolerance = torch.finfo(dtype).eps

        def backward(model, step, twins=twins, dtype=dtype):
            with torch.autocast(DEVICE.type, dtype):
                y = model(twins.x(step, 4, 24))
            assert y.dtype == dtype
            y.float().square().sum().backward()

        twins.train(backward, 1, factored=factored)


def case_grad_scaler():
    for dtype in (None, torch.float16):
        twins = Twins(mlp(8, 16, 3))
        scalers = {
            it: torch.amp.GradScaler(DEVICE.type, 256.0, growth_interval=2)
            for it in twins.optimizers
        }
        for step in range(5):
            for model, scaler in scalers.items():
                twins.optimizers[model].zero_grad()
                with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
                    loss = model(twins.x(step, 4, 8)).float().square().mean()
                scaler.scale(loss * (torch.inf if step == rank() == 1 else 1)).backward()
                scaler.step(twins.optimizers[model])
                scaler.update()
            scales = [scaler.get_scale() for scaler in scalers.values()]
            assert scales == [[256, 128, 128, 256, 256][step]] * 2
            for name, ours, theirs in twins.pairs():
                assert_close(ours, theirs, 1e-3 if dtype else twins.tolerance, name)


def case_buffers_and_channels_last():
    def make():
        layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(36, 2)
        net = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        net[1].running_mean += rank()
        net[3].weight.data += rank() / 100
        return net

    for options in [{}, {"forward_sync_buffers": False}, {"bucket_cap_mb": 1e-5}]:
        for twins in variants(make, **options):
            twins.train(squares(twins, 4, 3, 5, 5), factored=["3"])
            ours, theirs = twins.ours.state_dict(), twins.theirs.state_dict()
            assert list(ours) == list(theirs)
            for name in theirs:
                assert_close(ours[name], theirs[name], twins.tolerance, name)


def case_sparse_embeddings():
    net = Net(
        lambda net, x: net.out(net.embed(x)),
        embed=nn.Embedding(9, 4, sparse=True),
        out=nn.Linear(4, 2),
    )
    twins = Twins(net)
    for step in range(2):
        for model in twins.optimizers:
            model(
                torch.tensor([step, 5, 5, rank()][rank() :], device=DEVICE)
            ).square().sum().backward()
        for name, ours, theirs in twins.pairs():
            assert ours.grad.is_sparse == theirs.grad.is_sparse
            assert_close(ours.grad, theirs.grad, 1e-5, name)


def case_checkpointing():
    for reentrant in (False, True):

        def make(reentrant=reentrant):
            def forward(net, x):
                return net.c(checkpoint(net.b, net.a(x), use_reentrant=reentrant))

            return Net(forward, a=nn.Linear(6, 8), b=mlp(8, 8), c=nn.Linear(8, 2))

        for twins in variants(make):
            twins.train(squares(twins, 3, 6), factored=["a", "b.0", "c"])


def case_a_checkpoint_whose_layer_changes_its_route_before_it_runs_again():
    def forward(net, x):
        return checkpoint(net.square, net.first(x), use_reentrant=False)

    twins = Twins(Net(forward, first=nn.Linear(6, 6), square=mlp(6, 6)))
    for route in twins.ours._reducer().routes:
        route.limit = min(route.limit, 3)

    def backward(model, step):
        losses = (model(twins.x(2 * step + part, 3, 6)).sum() for part in range(2))
        for loss in list(losses) if model is twins.ours else losses:
            loss.backward()

    twins.train(backward, 1, factored=[])


def case_reentrant_checkpoints_that_hide_the_output():
    for twins in variants(lambda: mlp(6, 8, 2)):

        def backward(model, step, twins=twins):
            x = twins.x(step, 3, 6).requires_grad_()
            checkpoint(model, x, use_reentrant=True).sum().backward()

        twins.train(backward, factored=["0", "2"])

    def forward(net, x):
        net.loss = checkpoint(net.b, net.a(x), use_reentrant=True).square().mean()
        return x

    for twins in variants(lambda: Net(forward, a=nn.Linear(6, 8), b=nn.Linear(8, 2))):
        twins.train(lambda it, at, t=twins: (it(t.x(at, 3, 6)), it.module.loss.backward()))


def case_freezing_that_changes():
    def for_one_forward(model, x, step):
        first = model(x).sum()
        model.module[2].requires_grad_(False)
        second = model(2 * x).sum()
        model.module[2].requires_grad_(True)
        (first + second).backward()

    def after_accumulating(model, x, step):
        with model.no_sync():
            model(x).sum().backward()
        model.module[2].requires_grad_(False)
        model(2 * x).sum().backward()
        model.module[2].requires_grad_(True)

    def by_rank(model, x, step):
        model.module[2 * (rank() % 2)].requires_grad_(False)
        model(x).sum().backward()
        model.requires_grad_(True)

    def for_a_while(model, x, step):
        model.module[0].requires_grad_(not 5 < step < 17)
        model(x).sum().backward()

    for sync in ("dense", "factors"):
        for change in (for_one_forward, after_accumulating, by_rank, for_a_while):
            finds = change is not for_one_forward
            twins = Twins(mlp(6, 6, 6), torch.float64, sync=sync, find_unused_parameters=finds)
            steps = 19 if change is for_a_while else 2
            twins.train(lambda it, at, t=twins, f=change: f(it, t.x(at, 3, 6), at), steps)


def case_a_double_backward_through_abs():
    for twins in variants(lambda: Net(lambda net, x: net.layer(x).abs(), layer=nn.Linear(6, 4))):

        def backward(model, step, twins=twins):
            x = twins.x(step, 3, 6).requires_grad_()
            [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            slope.square().sum().backward()

        twins.train(backward)


def case_a_model_is_cast_with_its_gradients():
    twins = Twins(mlp(4, 3))
    for model in twins.optimizers:
        squares(twins, 2, 4)(model, 0)
        model.double()
    _, ours, theirs = twins.pairs()[0]
    assert ours.grad.dtype == torch.float64
    assert_close(ours.grad, theirs.grad, 1e-5, "dW")


def case_forward_alone_and_zero_grad_before_backward():
    for twins in variants(lambda: mlp(8, 16, 3)):

        def backward(model, step, twins=twins):
            model(twins.x(step + 50, 5, 8))
            with torch.no_grad():
                model(twins.x(step + 70, 5, 8))
            loss = model(twins.x(step, 2, 8)).square().sum()
            twins.optimizers[model].zero_grad()
            loss.backward()

        twins.train(backward, factored=["0", "2"])


def case_two_forwards_and_then_two_backwards():
    twins = Twins(mlp(8, 16, 3))

    def backward(model, step):
        losses = (model(twins.x(2 * step + part, 2, 8)).sum() for part in range(2))
        # PyTorch's wrapper needs them in turn.
        for loss in list(losses) if model is twins.ours else losses:
            loss.backward()

    twins.train(backward, factored=["0", "2"])


def case_a_backward_through_a_network_that_is_not_updated():
    for freezes in (True, False):
        maker, judge = Twins(mlp(4, 8, 6)), Twins(mlp(6, 8, 1))
        judges = {maker.ours: judge.ours, maker.theirs: judge.theirs}

        def fool(model, step, judges=judges, freezes=freezes):
            judges[model].requires_grad_(not freezes)
            judges[model](model(inputs(step, 3, 4))).sum().backward()
            judges[model].requires_grad_(True)

        for _ in range(2):
            maker.train(fool, 1, factored=["0", "2"])
            judge.train(squares(judge, 3, 6), 1, factored=["0", "2"])


def case_a_backward_that_raises_is_forgotten():
    twins = Twins(mlp(8, 16, 3))
    x = twins.x(0, 2, 8).requires_grad_()
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        twins.ours(x).sum().backward()
    twins.train(squares(twins, 4, 8), factored=["0", "2"])


def case_the_plan_counts_rows_as_batch_times_length():
    layers = {"wide": nn.Linear(4096, 1024), "small": nn.Linear(1024, 4)}
    twins = Twins(Net(lambda net, x: net.small(net.wide(x)), **layers), torch.float64, sync="auto")
    twins.train(squares(twins, 1, 4096), 1, factored=["wide"])
    wide, small = twins.ours.plan
    others, size = dist.get_world_size() - 1, dist.get_world_size()
    assert wide["bytes"] == 8 * (4096 + 1024) * others + 2 * 8 * 1024 * others // size
    assert wide["reason"].endswith(f"and it had {size}")
    assert "too small" in small["reason"]
    # Past 819 rows the factors are larger than the gradient, whatever the machine.
    twins.train(squares(twins, 1, 820, 4096), 1, factored=[])
    assert twins.ours.plan[0]["reason"].endswith(f"and it had {820 * size}")
    twins.train(squares(twins, 1, 4096), 1, factored=["wide"])


def case_a_layer_in_a_bucket_returns_to_factors():
    twins = Twins(mlp(8, 16))
    twins.ours._reducer().routes[0].limit = 12
    twins.train(squares(twins, 13, 8), 2, factored=[])
    twins.train(squares(twins, 2, 8), 14, factored=[])
    twins.train(squares(twins, 2, 8), 1, factored=["0"])


def case_a_lazy_gradient_reads_as_a_tensor():
    uses = [
        lambda it: torch.tensor(it.tolist()),
        lambda it: torch.from_numpy(it.cpu().numpy()),
        lambda it: it.view(-1)[3:],
        lambda it: it.data.abs().max(),
        lambda it: it.data.norm(2),
        lambda it: (it + it) * 2 - it.T.T,
        lambda it: copy.deepcopy(it),
        lambda it: pickle.loads(pickle.dumps(it)),
        lambda it: it.double(),
        lambda it: torch.nan_to_num(it, out=it),
        lambda it: (dist.all_reduce(it, group=gloo()), it)[1],
        lambda it: torch.tensor(len(repr(it).splitlines())),
    ]
    twins = Twins(mlp(4, 3))
    for use in uses:
        for model in twins.optimizers:
            model.zero_grad()
            squares(twins, 2, 4)(model, 0)
        _, ours, theirs = twins.pairs()[0]
        assert is_factors(ours)
        assert_close(use(ours.grad), use(theirs.grad), 1e-5, "a use")
        assert_close(ours.grad, theirs.grad, 1e-5, "the gradient after it")


def case_an_optimizer_built_first():
    net = mlp(8, 5).to(DEVICE)
    optimizer = gw.AdamW(net.parameters())
    model = gw.DistributedDataParallel(net, sync="factors")
    before = net[0].weight.clone()

    def closure():
        loss = model(inputs(0, 2, 8)).sum()
        loss.backward()
        return loss

    assert optimizer.step(closure).shape == ()
    assert is_factors(net[0].weight)
    assert not torch.equal(net[0].weight, before)
    assert_same_on_all_ranks(net[0].weight, "the weight")


def case_it_stands_in_for_pytorchs():
    net = mlp(8, 5).to(DEVICE)
    ids = [DEVICE] if DEVICE.type == "cuda" else None
    model = gw.DistributedDataParallel(net, ids, gradient_as_bucket_view=True, sync="factors")
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    assert model.module is net
    assert list(model.state_dict()) == ["module.0.weight", "module.0.bias"]
    assert not model.eval().module.training
    x = inputs(0, 2, 8)
    torch.testing.assert_close(model(x.cpu()), net(x))
    # A whole module, saved, needs no gradwire.
    assert b"gradwire" not in pickle.dumps(net)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        twin(x).sum().backward()
        assert choices(twin) == {"0": "factors"}
        assert_same_on_all_ranks(twin.module[0].weight.grad, "a copy's gradient")
    assert net[0].weight.grad is None
    del model
    gc.collect()
    if rank() == 0:
        net(x).sum().backward()
        assert type(net[0].weight.grad) is torch.Tensor


def case_what_it_lacks_is_refused_by_name():
    model = gw.DistributedDataParallel(mlp(2, 2).to(DEVICE))
    for name, call in {
        "join": model.join,
        "register_comm_hook": lambda: model.register_comm_hook(None, print),
        "mixed_precision": lambda: gw.DistributedDataParallel(mlp(2, 2), mixed_precision=True),
    }.items():
        with pytest.raises(NotImplementedError, match=f"has no {name};"):
            call()
    for words, options in {
        "device_ids": {"device_ids": [0]},
        "sync is 'shard'": {"sync": "shard"},
    }.items():
        with pytest.raises(gradwire.InputError, match=words):
            gw.DistributedDataParallel(mlp(2, 2), **options)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        gw.DistributedDataParallel(mlp(2, 2).to(DEVICE), sync="factors")(inputs(0, 1, 3))
