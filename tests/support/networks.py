"""Seeded float models with the properties that make int8 quantization difficult, and inputs for them."""

from itertools import pairwise

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.model import FloatModel
from bigquant_spark.ops import GraphBuilder

RELU = ("relu",)


def make_dense_weights(rng, *shape):
    """A He-initialized weight, which preserves the magnitude of activations, and a small bias."""
    weight = rng.normal(size=shape) * np.sqrt(2 / np.prod(shape[1:]))
    return {"weight": weight, "bias": rng.normal(size=shape[0]) / 10}


def build_mlp(widths=(48, 96, 64, 10), edit_weights=None, activation=RELU, names=None):
    """`edit_weights` receives the list of each layer's weights, and may change it in place."""
    rng = np.random.default_rng(0)
    layer_weights = [make_dense_weights(rng, outputs, inputs) for inputs, outputs in pairwise(widths)]
    if edit_weights:
        edit_weights(layer_weights)
    builder = GraphBuilder()
    x = builder.add_input("x", "float32", widths[:1])
    for index, weights in enumerate(layer_weights):
        name = names[index] if names else f"layer{index}"
        is_last = index == len(layer_weights) - 1
        x = builder.add_node(
            "linear", x, name=name, weights=weights, activation=None if is_last else activation
        )
    return FloatModel(builder.build_graph({"y": x}))


def make_features(count, width=48, seed=1):
    return np.random.default_rng(seed).standard_normal((count, width), np.float32)


def build_cnn(has_uint8_input=True, is_classifier=True):
    """A stem, two concatenated branches, a max pool, a residual block and a linear head."""
    rng = np.random.default_rng(0)
    builder = GraphBuilder()

    def add_conv(name, x, out_channels, kernel_size, *residual):
        weights = make_dense_weights(rng, out_channels, kernel_size, kernel_size, builder.types[x].shape[-1])
        padding = (kernel_size // 2,) * 4
        return builder.add_node(
            "conv", x, *residual, name=name, weights=weights, padding=padding, activation=RELU
        )

    x = builder.add_input("image", "uint8" if has_uint8_input else "float32", (16, 16, 3))
    if has_uint8_input:
        normalization = {"scale": 1 / np.array([58.0, 57, 60]), "shift": -np.array([2.1, 2, 1.8])}
        x = builder.add_node("affine", builder.add_node("cast", x, dtype="float32"), weights=normalization)
    x = add_conv("stem", x, 16, 3)
    branches = [add_conv("left", x, 8, 1), add_conv("right", x, 16, 3)]
    x = builder.add_node("concat", *branches, name="joined", axis=-1)
    x = builder.add_node("pool", x, name="pooled", kind="max", kernel=(2, 2), stride=(2, 2))
    x = add_conv("last", add_conv("inner", x, 16, 1), 24, 3, x)
    x = builder.add_node("global_pool", x, kind="mean")
    y = builder.add_node("linear", x, name="head", weights=make_dense_weights(rng, 10, 24))
    return FloatModel(builder.build_graph({"y": y}), labels=list("0123456789") if is_classifier else None)


def make_images(count, seed=1):
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 200, (count, 4, 4, 3)).repeat(4, axis=1).repeat(4, axis=2)
    return (blocks + rng.integers(0, 56, blocks.shape)).astype(np.uint8)


def build_mobile_block(channel_scale_ratio):
    """Expansion, depthwise convolution, squeeze-and-excitation and projection.

    The expansion's channel scales span `channel_scale_ratio`, and the depthwise layer cancels them.
    """
    rng = np.random.default_rng(0)
    width = 128
    channel_scales = np.geomspace(1, channel_scale_ratio, width)
    expand = make_dense_weights(rng, width, 1, 1, 3)
    expand = {key: (weight.T * channel_scales).T for key, weight in expand.items()}
    depthwise = make_dense_weights(rng, width, 3, 3, 1)
    depthwise["weight"] = (depthwise["weight"].T / channel_scales).T
    builder = GraphBuilder()
    x = builder.add_input("image", "float32", (16, 16, 3))
    x = builder.add_node("conv", x, name="expand", weights=expand, activation=RELU)
    x = builder.add_node("conv", x, name="depthwise", weights=depthwise, groups=width, activation=("silu",))
    gate = builder.add_node("global_pool", x, kind="mean")
    gate_weights = make_dense_weights(rng, width, width)
    gate = builder.add_node("linear", gate, weights=gate_weights, activation=("sigmoid",))
    gate = builder.add_node("reshape", gate, shape=(1, 1, width))
    x = builder.add_node("binary", x, gate, name="gated", kind="mul")
    y = builder.add_node("conv", x, name="project", weights=make_dense_weights(rng, 8, 1, 1, width))
    return FloatModel(builder.build_graph({"y": y}))


def build_encoder(outlier=1.0, width=64):
    """A transformer layer. One channel of its layer norm, which is also its residual, is scaled by `outlier`."""
    rng = np.random.default_rng(0)
    channel_scales = np.r_[outlier, np.ones(width - 1)]
    builder = GraphBuilder()
    x = builder.add_input("ids", "int32", (TOKENS,))
    x = builder.add_node("embedding", x, name="words", weights={"weight": rng.normal(size=(500, width))})
    norm_weights = {"scale": channel_scales, "shift": channel_scales / 2}
    x = builder.add_node("layer_norm", x, name="norm", weights=norm_weights, epsilon=1e-5)
    qkv = make_dense_weights(rng, 3 * width, width)
    head = make_dense_weights(rng, 32, width)
    for weights in (qkv, head):
        weights["weight"] /= channel_scales * np.sqrt(2)
    context = builder.add_node("attention", builder.add_node("linear", x, name="qkv", weights=qkv), heads=2)
    x = builder.add_node("linear", context, x, name="mix", weights=make_dense_weights(rng, width, width))
    x = builder.add_node("global_pool", builder.add_node("linear", x, name="head", weights=head), kind="mean")
    return FloatModel(builder.build_graph({"y": x}, max_tokens=32))


def make_token_rows(count, seed=1):
    rng = np.random.default_rng(seed)
    return {"ids": [rng.integers(0, 500, rng.integers(1, 33)).tolist() for _ in range(count)]}


def get_node(model, name):
    return next(node for node in model.graph.nodes if node.name == name)
