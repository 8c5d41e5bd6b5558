"""Small models that between them use every layer, loss and optimizer."""

import tomllib
from dataclasses import replace

from command import ROOT
from reference import Case

FLATTEN, RELU, SIGMOID = ({"type": kind} for kind in ("flatten", "relu", "sigmoid"))


def conv(out_channels, kernel_size, **keys):
    return {"type": "conv2d", "out_channels": out_channels, "kernel_size": kernel_size, **keys}


def linear(out_features, **keys):
    return {"type": "linear", "out_features": out_features, **keys}


def leaky(slope):
    return {"type": "leaky_relu", "negative_slope": slope}


def spec(shape, loss, *layers):
    return {"input": shape, "loss": loss, "layer": list(layers)}


def sgd(lr, **settings):
    return {"optimizer": "sgd", "lr": lr, **settings}


def adam(lr, **settings):
    return {"optimizer": "adam", "lr": lr, **settings}


def adamw(lr, **settings):
    return {"optimizer": "adamw", "lr": lr, **settings}


def classifier(*layers):
    """The layers on an image that is not square, and then five classes."""
    return spec([3, 9, 11], "cross_entropy", *layers, FLATTEN, linear(5))


def inner_conv(layer):
    """A conv in second place, so that its input gradient counts too."""
    return Case(classifier(conv(6, 1), layer, leaky(0.2)))


def head(loss, *layers):
    return spec([13], loss, linear(20), leaky(0.2), *layers)


def discriminator(shrink=1, side=256):
    """The built-in model, with its widths divided by `shrink`."""
    model = tomllib.loads((ROOT / "models/discriminator.toml").read_text())
    for layer in model["layer"]:
        for key in layer.keys() & {"out_channels", "out_features"}:
            layer[key] = max(1, layer[key] // shrink)
    return spec([3, side, side], model["loss"], *model["layer"])


CONVNET = classifier(conv(8, 3, padding=1), leaky(0.2), conv(5, 3, stride=2), RELU)

OPTIMIZERS = {
    "sgd": sgd(0.1),
    "sgd-momentum": sgd(0.05, momentum=0.9),
    "sgd-decay": sgd(0.1, weight_decay=0.1),
    "sgd-momentum-decay": sgd(0.05, momentum=0.8, weight_decay=0.1),
    "adam": adam(0.01),
    "adam-decay": adam(0.01, weight_decay=0.1),
    "adam-betas-eps": adam(0.01, betas=(0.5, 0.9), eps=1e-3),
    "adam-no-first-moment": adam(0.01, betas=(0.0, 0.99)),
    "adamw-default-decay": adamw(0.02),
    "adamw": adamw(0.005, weight_decay=0.5),
}

LOSSES = {
    "cross-entropy": Case(head("cross_entropy", linear(7))),
    "cross-entropy-targets": Case(head("cross_entropy", linear(7)), classes=False),
    "logits": Case(head("bce_with_logits", linear(1))),
    "logits-targets": Case(head("bce_with_logits", linear(3)), classes=False),
    "bce": Case(head("bce", linear(1), SIGMOID)),
    "bce-targets": Case(head("bce", linear(3), SIGMOID), classes=False),
    "mse": Case(head("mse", linear(1))),
    "mse-one-target": Case(head("mse", linear(1)), classes=False),
    "mse-targets": Case(head("mse", linear(3)), classes=False),
    "mse-image": Case(spec([2, 5, 7], "mse", conv(4, 3), RELU, conv(3, 2)), classes=False),
    "mse-flattened-image": Case(spec([2, 5, 7], "mse", conv(3, 2), FLATTEN), classes=False),
    "bce-image": Case(spec([2, 5, 7], "bce", conv(3, 2), SIGMOID, FLATTEN), classes=False),
}

LAYERS = {
    "conv-kernel": inner_conv(conv(7, [2, 5])),
    "conv-stride-remainder": inner_conv(conv(7, 3, stride=[4, 3])),
    "conv-stride-past-kernel": inner_conv(conv(7, 1, stride=2)),
    "conv-padding": inner_conv(conv(7, 3, padding=[0, 4])),
    "conv-same": inner_conv(conv(7, [3, 5], padding="same", dilation=[2, 1])),
    "conv-dilation": inner_conv(conv(7, 3, dilation=[3, 2])),
    "conv-groups": inner_conv(conv(9, 3, groups=3)),
    "conv-depthwise": inner_conv(conv(6, 3, groups=6, padding=1)),
    "conv-depthwise-multiplier": inner_conv(conv(12, 3, groups=6, stride=2)),
    "conv-no-bias": inner_conv(conv(7, 3, bias=False)),
    "conv-all-keys": inner_conv(
        conv(10, [3, 2], stride=[2, 3], padding=[2, 1], dilation=[2, 3], groups=2, bias=False)
    ),
    "conv-wide": Case(
        spec([2, 5, 6], "mse", conv(37, 3), conv(70, 2), FLATTEN, linear(1)), sgd(0.01)
    ),
    "linear-no-bias": Case(head("cross_entropy", linear(9, bias=False), linear(4, bias=False))),
    "negative-slope": Case(classifier(conv(4, 3), leaky(-0.5), FLATTEN, linear(9), leaky(-2))),
    "steep-slope": Case(
        classifier(conv(4, 3), leaky(1.5), FLATTEN, linear(9), leaky(3)), sgd(0.01)
    ),
    "default-slope": Case(classifier(conv(4, 3), {"type": "leaky_relu"})),
    "relu": Case(classifier(conv(4, 3), RELU, FLATTEN, linear(9), RELU)),
    "sigmoid": Case(classifier(conv(4, 3), SIGMOID, FLATTEN, linear(9), SIGMOID), sgd(1.0)),
    "activation-first": Case(classifier(leaky(-0.5), conv(4, 3)), sgd(0.02)),
    "activations-in-a-row": Case(classifier(conv(4, 3), leaky(0.3), leaky(-0.5), SIGMOID)),
    "activation-after-flatten": Case(classifier(conv(4, 3), FLATTEN, leaky(0.2))),
    "activation-last": Case(head("mse", linear(3), leaky(-0.5)), classes=False),
    "flatten-first": Case(classifier(), sgd(0.01)),
    "discriminator-sgd": Case(discriminator(shrink=16, side=32), sgd(1.0), batch=2),
    # Some gradients here are near the default eps, where Adam magnifies their rounding.
    "discriminator-adam": Case(discriminator(shrink=16, side=32), adam(1e-3, eps=1e-6), batch=2),
}

# Batches of 7, 7 and 2: uneven on 2, 3 and 5 ranks, and the last leaves some of them no sample.
UNEVEN = Case(CONVNET, sgd(0.05, momentum=0.9), samples=16, batch=7)

SHARES = {
    "uneven-sgd": UNEVEN,
    "uneven-adam": replace(UNEVEN, settings=adam(0.01)),
    "uneven-mse": replace(LOSSES["mse-image"], samples=16, batch=7),
    "one-sample": Case(CONVNET, sgd(0.02), samples=5, batch=1),
    "batch-past-the-data": Case(CONVNET, samples=5, batch=8),
}

# Large enough that threads share each kernel, and that no width is a whole number of vectors.
WIDE = Case(
    spec(
        [3, 20, 18],
        "cross_entropy",
        *[conv(35, 3, padding=1), SIGMOID, conv(50, 3, stride=2, padding=1), SIGMOID],
        *[FLATTEN, linear(150), leaky(0.2), linear(11)],
    ),
    sgd(0.3),
    samples=22,
    batch=11,
)

SINGLE = {name: Case(CONVNET, settings) for name, settings in OPTIMIZERS.items()} | LOSSES | LAYERS
ALL = SINGLE | SHARES | {"wide": WIDE}
