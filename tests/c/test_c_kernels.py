"""Each kernel's call, against PyTorch in f64. The kernels' own tests cover shapes and accuracy."""

import pytest
import torch
import torch.nn.functional as F

from arrays import ABSENT, DTYPES, Gpu
from header import CallError, ffi, lib, optimizer, tagged

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
PACKED = 2**64 - 1
LEAKY = (lib.GW_ACTIVATION_LEAKY_RELU, 0.25)


def values(*shape):
    """They are exact in bf16."""
    return torch.randn(shape).bfloat16().double().requires_grad_()


def assert_holds(array, expected, dtype):
    actual = array.get().double().reshape(expected.shape)
    error = (actual - expected).norm() / expected.norm()
    assert error < (1e-5 if dtype == torch.float32 else 2**-7)


def last(images):
    return images.permute(0, 2, 3, 1)


def test_gemm_with_strides_and_a_shared_operand(m, dtype):
    a, b, c = values(2, 5, 4), values(6, 5), values(2, 3, 6)
    desc = tagged(
        "gemm_desc", m=3, n=6, k=5, batch=2, transpose_a=1, transpose_b=7, alpha=0.5, beta=2
    )
    desc.row_strides, desc.batch_strides = [4, PACKED, PACKED], [PACKED, 0, PACKED]
    result = m.put(c.to(dtype))
    m.device.gemm(desc, m.put(a.to(dtype)), m.put(b.to(dtype)), result)
    assert_holds(result, 0.5 * a[..., :3].mT @ b.T + 2 * c, dtype)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_conv2d_in_the_callers_workspace(m, dtype, layout):
    x, weight, bias = values(2, 4, 7, 6), values(6, 2, 3, 2), values(6)
    settings = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2), "groups": 2}
    y = F.conv2d(x, weight, bias, **settings)
    y.backward(dy := values(*y.shape))
    desc = tagged(
        "conv2d_desc", input_shape=x.shape, out_channels=6, kernel_size=(3, 2), **settings
    )
    desc.layout, laid = (
        getattr(lib, f"GW_LAYOUT_{layout}"),
        last if layout == "NHWC" else torch.clone,
    )
    shape, size = ffi.new("size_t[4]"), ffi.new("size_t *")
    m.device.conv2d_output_shape(desc, shape)
    assert tuple(shape) == y.shape
    m.device.conv2d_workspace(desc, DTYPES[dtype], size)
    workspace = m.put(torch.zeros(size[0], dtype=torch.uint8))
    m.device.set_workspace(workspace[0], size[0])

    xs, dys, weights = (
        m.put(laid(x).to(dtype)),
        m.put(laid(dy).to(dtype)),
        m.put(laid(weight).float()),
    )
    ys, dxs, dw, db = m.like(dys.get()), m.like(xs.get()), m.put(weights.get()), m.put(bias.float())
    biases = m.put(bias.float())
    m.device.conv2d_forward(desc, xs, (weights, biases), ys)
    m.device.conv2d_input_gradient(desc, dys, weights, dxs)
    m.device.conv2d_weight_gradient(desc, xs, dys, (dw, db, 1))
    for array, expected in [(ys, y), (dxs, x.grad), (dw, weight.grad + weight)]:
        assert_holds(array, laid(expected), dtype)
    assert_holds(db, bias.grad + bias, dtype)
    if layout == "NCHW":
        m.device.set_workspace(None, 0)
        with pytest.raises(CallError, match="workspace"):
            m.device.conv2d_forward(desc, xs, (weights, ABSENT), ys)


def test_linear(m, dtype):
    x, weight, bias, dy = values(3, 8), values(5, 8), values(5), values(3, 5)
    y = F.leaky_relu(F.linear(x, weight, bias), 0.25)
    y.backward(dy)
    desc = tagged("linear_desc", rows=3, in_features=8, out_features=5, activation=LEAKY)
    xs, dys, parameters = (
        m.put(x.to(dtype)),
        m.put(dy.to(dtype)),
        (m.put(weight.float()), m.put(bias.float())),
    )
    ys, dx, dw, db = (m.like(it.get()) for it in (dys, xs, *parameters))
    m.device.linear_forward(desc, xs, parameters, ys)
    m.device.linear_backward(desc, xs, parameters, ys, dys, dx, (ABSENT, ABSENT, 0))
    m.device.linear_backward(desc, xs, parameters, ys, dys, ABSENT, (dw, db, 0))
    for array, expected in [(ys, y), (dx, x.grad), (dw, weight.grad), (db, bias.grad)]:
        assert_holds(array, expected, dtype)


@pytest.mark.parametrize(
    ("kind", "settings", "moments"),
    [
        ("Adam", {"betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1}, 2),
        ("AdamW", {"weight_decay": 0.1}, 2),
        ("SGD", {"momentum": 0.5}, 1),
        ("SGD", {}, 0),
    ],
)
def test_plain_and_fused_updates(m, dtype, kind, settings, moments):
    weight, bias = values(5, 8), values(5)
    reference = getattr(torch.optim, kind)([weight, bias], **settings)

    def with_state(it):
        return m.put(it.float()), m.put(torch.zeros(moments * it.numel())) if moments else ABSENT

    plain, fused = ([*with_state(weight), *with_state(bias)] for _ in range(2))
    desc = tagged("linear_update_desc", rows=4, in_features=8, out_features=5, first_dx_row=1)
    for step in (1, 2, 3):
        x, dz, lr = values(4, 8).detach(), values(4, 5).detach(), 0.1 / step
        rule = optimizer(getattr(lib, f"GW_OPTIMIZER_{kind.upper()}"), step=step, lr=lr, **settings)
        weight.grad, bias.grad, reference.param_groups[0]["lr"] = dz.T @ x, dz.sum(0), lr
        dw, db, dx = m.put(weight.grad.float()), m.put(bias.grad.float()), m.like(x[:2].to(dtype))
        m.device.update(rule, [(plain[0], dw, plain[1]), (plain[2], db, plain[3])], 2)
        m.device.linear_update(desc, rule, m.put(x.to(dtype)), m.put(dz.to(dtype)), fused, dx)
        assert_holds(dx, dz[1:3] @ weight, dtype)
        reference.step()
        for arrays in (plain, fused):
            assert_holds(arrays[0], weight, torch.float32)
            assert_holds(arrays[2], bias, torch.float32)
    with pytest.raises(CallError, match="tensor 1 has 5 weights"):
        m.device.update(rule, [(plain[0], dw, plain[1]), (plain[2], dw, plain[3])], 2)
    assert_holds(plain[0], weight, torch.float32)
    with pytest.raises(CallError, match="from 1"):
        m.device.update(optimizer(lib.GW_OPTIMIZER_SGD, step=0), [(plain[0], dw, ABSENT)], 1)


@pytest.mark.parametrize(
    ("kind", "function"),
    [("RELU", F.relu), ("LEAKY_RELU", lambda x: F.leaky_relu(x, 0.25)), ("SIGMOID", F.sigmoid)],
)
def test_activations_and_sums(m, dtype, kind, function):
    x, dy, activation = values(33), values(33), (getattr(lib, f"GW_ACTIVATION_{kind}"), 0.25)
    function(x).backward(dy)
    xs, dys = m.put(x.to(dtype)), m.put(dy.to(dtype))
    y, dx, both = (m.like(xs.get()) for _ in range(3))
    m.device.activation_forward(activation, xs, y)
    m.device.activation_backward(activation, xs, dys, dx)
    m.device.add(activation, xs, dys, both)
    m.device.add_to(xs, dys)
    for array, expected in [
        (y, function(x)),
        (dx, x.grad),
        (both, function(x + dy)),
        (dys, x + dy),
    ]:
        assert_holds(array, expected, dtype)


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("BCE_WITH_LOGITS", F.binary_cross_entropy_with_logits),
        ("BCE", F.binary_cross_entropy),
        ("MSE", F.mse_loss),
        ("CROSS_ENTROPY", F.cross_entropy),
    ],
)
def test_losses_add_to_a_tally(m, dtype, kind, function):
    outputs = values(6, 4).sigmoid().bfloat16().double().detach().requires_grad_()
    has_classes = kind == "CROSS_ENTROPY"
    targets = torch.randint(4, [6]) if has_classes else torch.rand(6, 4).round().double()
    (loss := function(outputs, targets) / 2).backward()
    desc = tagged(
        "loss_desc", kind=getattr(lib, f"GW_LOSS_{kind}"), samples=6, outputs=4, total_samples=12
    )
    given, wanted = (
        m.put(outputs.to(dtype)),
        m.put(targets.to(torch.uint32 if has_classes else torch.float32)),
    )
    gradient, tally = m.like(given.get()), m.put(torch.tensor([1.0, 10.0]).double())
    m.device.loss(desc, given, wanted, gradient, tally)
    assert_holds(gradient, outputs.grad, dtype)
    assert tally.get()[0].item() == pytest.approx(1 + loss.item(), rel=1e-6)
    assert not has_classes or tally.get()[1] == 10 + (outputs.argmax(1) == targets).sum()


def test_batch_norm(m, dtype):
    x, addend, dy, weight, bias = values(9, 4), values(9, 4), values(9, 4), values(4), values(4)
    running = torch.cat([torch.zeros(4), torch.ones(4)]).double()
    before = [m.put(running.float()) for _ in range(2)]
    y = F.relu(F.batch_norm(x, running[:4], running[4:], weight, bias, True, 0.3, 0.01) + addend)
    y.backward(dy)
    desc = tagged("batch_norm_desc", pixels=9, channels=4, has_addend=1, eps=0.01, momentum=0.3)
    desc.activation.kind = lib.GW_ACTIVATION_RELU
    xs, addends, dys = (m.put(it.to(dtype)) for it in (x, addend, dy))
    parameters, moments = (
        (m.put(weight.float()), m.put(bias.float())),
        m.like(torch.zeros(9).double()),
    )
    statistics, local, kept, sums = (m.like(torch.zeros(size)) for size in (9, 9, 9, 8))
    ys, dx, d_addend, dw, db = (m.like(it.get()) for it in (xs, xs, xs, *parameters))
    m.device.batch_norm_moments(desc, xs, moments)
    m.device.batch_norm_statistics(desc, moments, before[0], statistics)
    m.device.batch_norm_local_statistics(desc, xs, before[1], local)
    m.device.batch_norm_running_statistics(desc, before[0], kept)
    saved = xs, parameters, statistics, ys
    m.device.batch_norm_forward(desc, saved, addends, ys)
    m.device.batch_norm_sums(desc, saved, dys, sums, (dw, db, 0))
    m.device.batch_norm_backward(desc, saved, dys, sums, dx, d_addend)
    evaluated = torch.cat([running[:4], (running[4:] + 0.01).rsqrt(), torch.zeros(1)])
    pairs = [(ys, y), (dx, x.grad), (d_addend, addend.grad), (dw, weight.grad), (db, bias.grad)]
    pairs += [
        (before[0], running),
        (before[1], running),
        (kept, evaluated),
        (local, statistics.get()),
    ]
    for array, expected in pairs:
        assert_holds(array, expected, dtype)


@pytest.mark.parametrize("kind", ["MAX", "AVERAGE", "ADAPTIVE_AVERAGE"])
def test_pools(m, dtype, kind):
    x, window = values(2, 3, 7, 6), {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 0)}
    pool = {"MAX": F.max_pool2d, "AVERAGE": F.avg_pool2d}.get(kind)
    y = pool(x, **window) if pool else F.adaptive_avg_pool2d(x, (2, 4))
    y.backward(dy := values(*y.shape))
    desc = tagged("pool2d_desc", input_shape=x.shape, output_size=(2, 4), **window)
    desc.kind, shape = getattr(lib, f"GW_POOL_{kind}"), ffi.new("size_t[4]")
    xs, dys = m.put(last(x).to(dtype)), m.put(last(dy).to(dtype))
    ys, dx = m.like(dys.get()), m.like(xs.get())
    m.device.pool2d_output_shape(desc, shape)
    m.device.pool2d_forward(desc, xs, ys)
    m.device.pool2d_backward(desc, xs, dys, dx)
    assert tuple(shape) == y.shape
    assert_holds(ys, last(y), dtype)
    assert_holds(dx, last(x.grad), dtype)


def test_convert_and_transpose(m, dtype):
    x = torch.randn(2, 19, 5).to(dtype)
    xs, halves, turned = m.put(x), m.like(x.half()), m.like(x.mT)
    m.device.convert(xs, halves)
    m.device.transpose(19, 5, xs, turned)
    assert torch.equal(halves.get(), x.half())
    assert torch.equal(turned.get(), x.mT)
    with pytest.raises(CallError):
        m.device.transpose(19, 3, xs, turned)


def test_a_device_moves_between_streams(m, dtype):
    if not isinstance(m, Gpu):
        with pytest.raises(CallError, match="no streams"):
            m.device.set_stream(ffi.cast("void *", 16))
        return
    with pytest.raises(CallError, match="per-thread"):
        m.device.set_stream(ffi.cast("void *", 2))
    # Both calls keep the rate in the same memory, so the second stream must wait for the first.
    other, rule = Gpu(), optimizer(lib.GW_OPTIMIZER_SGD, lr=1)
    weights, ones = [m.put(torch.zeros(9)), other.put(torch.zeros(9))], m.put(torch.ones(9))
    m.device.update(rule, [(weights[0], ones, ABSENT)], 1)
    m.device.set_stream(ffi.cast("void *", other.stream.value))
    rule.lr = 2
    m.device.update(rule, [(weights[1], ones, ABSENT)], 1)
    assert [it.get()[8].item() for it in weights] == [-1, -2]
    m.device.set_tf32(1)
    m.device.synchronize()
