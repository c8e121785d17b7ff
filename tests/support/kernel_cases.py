"""Single-node graphs and their batches, which together cover every operator's kernel but the recurrent one."""

import numpy as np
from support.graphs import build_single_node_graph as build_case
from support.graphs import quantize_weights_to_int8, sample_normal

TOKEN_OFFSETS = [0, 1, 1, 8, 78, 95]
ACTIVATIONS = [
    ("relu",), ("clip", -1.0, 6.0), ("leaky_relu", 0.1), ("elu", 1.5), ("threshold", 0.5, -2.0), ("sigmoid",),
    ("tanh",), ("silu",), ("hard_sigmoid", 0.2, 0.5), ("hard_swish",), ("gelu",), ("gelu_tanh",),
]  # fmt: skip
UNARY_MATH_FUNCTIONS = [
    "abs", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctanh", "cos", "cosh", "erf", "exp", "expm1",
    "log", "log1p", "reciprocal", "sin", "sinh", "softplus", "sqrt", "tan",
]  # fmt: skip


def generate_kernel_cases():
    rng = np.random.default_rng(0)
    image, tokens = sample_normal(rng, 3, 9, 8, 37), sample_normal(rng, TOKEN_OFFSETS[-1], 3 * 2 * 20)
    sweep = np.float32([[*np.linspace(-12, 12, 997), -1e4, -90, -1e-6, 0, 1e-6, 90, 1e4]])
    for activation in ACTIVATIONS:
        yield build_case("activation", sweep, activation=activation)
        yield build_case(
            "linear", image, weights={"weight": sample_normal(rng, 21, 37) / 3}, activation=activation
        )
    for shape in [(), (37,), (8, 1), (9, 8, 37)]:
        yield build_case(
            "affine",
            image,
            weights={"scale": sample_normal(rng, *shape), "shift": sample_normal(rng, *shape)},
        )
    for kind in ("add", "sub", "mul", "div", "max", "min"):
        yield build_case("binary", image, image[::-1], kind=kind, activation=("relu",))
        yield build_case("binary", image[:, :1, :1], image, kind=kind)
        yield build_case("binary", tokens, tokens[:, :1], token_offsets=TOKEN_OFFSETS, kind=kind)
    for kind in ("max", "mean"):
        yield build_case("pool", image, kind=kind, kernel=(3, 2), stride=(2, 1), padding=(1, 0, 2, 1))
    yield build_case(
        "pool", image, kind="mean", kernel=(3, 3), padding=(1, 1, 2, 2), counted_padding=(1, 1, 1, 1)
    )
    for kind in ("mean", "sum", "sum_over_sqrt", "max", "first", "last"):
        yield build_case("global_pool", image, kind=kind)
        yield build_case("global_pool", tokens, token_offsets=TOKEN_OFFSETS, kind=kind)
    for width in (1, 7, 16, 100, 1000):
        x = sample_normal(rng, 5, width) * 4
        yield build_case("softmax", x)
        yield build_case("softmax", x * 30, log=True)
        yield build_case("unit_length", x)
        yield build_case("layer_norm", x, weights={"scale": x[0] / 4, "shift": x[1]}, epsilon=1e-5)
        yield build_case("lrn", x, size=1 + width % 6, alpha=0.1, beta=0.6, bias=2.0)
    for kernel, stride, dilation in [
        ((3, 3), (1, 1), (1, 1)),
        ((5, 2), (2, 3), (1, 2)),
        ((2, 1), (3, 1), (3, 1)),
    ]:
        weights = {"weight": sample_normal(rng, 37, *kernel, 1), "bias": sample_normal(rng, 37)}
        geometry = {"stride": stride, "dilation": dilation, "padding": (1, 2, 0, 1), "groups": 37}
        yield build_case("conv", image, weights=weights, activation=("silu",), **geometry)
    taps = {
        "rows_index": rng.integers(9, size=(13, 2), dtype=np.int32),
        "rows_weight": sample_normal(rng, 13, 2),
    }
    taps |= {
        "columns_index": rng.integers(8, size=(5, 4), dtype=np.int32),
        "columns_weight": sample_normal(rng, 5, 4),
    }
    yield build_case("resize", image, weights=taps)
    yield build_case("transpose", image, axes=(2, 0, 1))
    yield build_case("transpose", tokens.reshape(-1, 6, 20), token_offsets=TOKEN_OFFSETS, axes=(0, 2, 1))
    yield build_case("slice", image, ranges=((1, 8, 2), None, (30, None, -3)))
    yield build_case("take", image, weights={"indices": np.array([36, 0, 5, 5, 6, 7, 20])}, axis=-1)
    yield build_case(
        "take", tokens, token_offsets=TOKEN_OFFSETS, weights={"indices": np.arange(99)[::-1]}, axis=-1
    )
    table = {"keys": np.array([-1, 3, 4]), "values": image[0, :4, 0]}
    yield build_case("translate", np.int32([[3, 2], [-1, 4]]), weights=table)
    yield build_case("reshape", image, shape=(72, 37))
    yield build_case("inferred_reshape", image, shape=(0, 4, 37))
    waves = {"frequencies": np.float32([6, 6, 0.1]), "phases": np.float32([0, 1.5, 0])}
    yield build_case("pixel_positions", image, weights=waves)
    yield build_case("concat", image, image[:, :, :3], axis=-2)
    yield build_case("concat", tokens, tokens[:, :5], token_offsets=TOKEN_OFFSETS, axis=-1)
    yield build_case("pad", image, widths=((1, 0), (0, 2), (3, 1)), value=0.5)
    yield build_case("expand", image[:, :1, :, :1], shape=(4, 8, 3))
    yield build_case("constant", tokens, token_offsets=TOKEN_OFFSETS, weights={"value": image[0, 0]})
    ids = rng.integers(0, 11, TOKEN_OFFSETS[-1]).astype(np.int32)
    yield build_case(
        "embedding",
        ids,
        tokens[:, :19],
        token_offsets=TOKEN_OFFSETS,
        weights={"weight": sample_normal(rng, 11, 19)},
    )
    graph, batch = build_case(
        "embedding", np.int64([[0, 10], [11, -1]]), weights={"weight": sample_normal(rng, 11, 3)}
    )
    yield quantize_weights_to_int8(graph), batch
    yield build_case("positions", ids, token_offsets=TOKEN_OFFSETS)
    yield build_case("positions", ids, token_offsets=TOKEN_OFFSETS, padding_id=1)
    for first_only in (False, True):
        yield build_case("attention", tokens, token_offsets=TOKEN_OFFSETS, heads=2, first_only=first_only)
        yield build_case("attention", sample_normal(rng, 2, 21, 3 * 80), heads=1, first_only=first_only)
    yield build_case(
        "attention",
        tokens,
        token_offsets=TOKEN_OFFSETS,
        heads=5,
        weights={"relative_bias": sample_normal(rng, 5, 21)},
    )
    rotary = {"rotary": sample_normal(rng, 70, 2, 9)}
    for attrs in ({"keys_after": 0}, {"keys_before": 3, "keys_after": 18}, {"first_only": True}):
        yield build_case(
            "attention",
            tokens,
            token_offsets=TOKEN_OFFSETS,
            weights=rotary,
            heads=4,
            key_value_heads=1,
            **attrs,
        )
    windows = sample_normal(rng, 2, 3, 21, 3 * 2 * 8)
    for table_count in (2, 6):
        score_bias = {"score_bias": sample_normal(rng, table_count, 21, 21)}
        yield build_case("attention", windows, weights=score_bias, heads=2)
    weights = {"scale": sample_normal(rng, 37), "shift": sample_normal(rng, 37)}
    yield build_case("layer_norm", image + 1, weights=weights, epsilon=1e-5, rms=True)
    narrow_weights = {key: weight[:3] for key, weight in weights.items()}
    yield build_case("layer_norm", image[..., :3] + 1, weights=narrow_weights, epsilon=1e-5, rms=True)
    for function in ("gelu", "gelu_tanh", "silu"):
        yield build_case(
            "gated_activation", sample_normal(rng, 3, 5, 2 * 37), weights=weights, function=function
        )
    positions = {key: sample_normal(rng, 4, 45, 10) / 2 for key in ("position_keys", "position_queries")}
    positions["position_indices"] = np.arange(90, 1, -1, dtype=np.int32) // 2 - 1
    for first_only in (False, True):
        yield build_case(
            "attention",
            tokens,
            token_offsets=TOKEN_OFFSETS,
            weights=positions,
            heads=4,
            first_only=first_only,
        )
    yield from generate_math_cases()


def generate_math_cases():
    """The cases of `formula`, `reduce`, `running_sum`, `matmul` and broadcast operands. Every result is finite."""
    rng = np.random.default_rng(1)
    image, tokens = sample_normal(rng, 3, 4, 5, 37), sample_normal(rng, TOKEN_OFFSETS[-1], 3, 7)
    fractions = rng.uniform(0.05, 0.95, image.shape).astype(np.float32)
    for function in UNARY_MATH_FUNCTIONS:
        x = fractions + 1 if function == "arccosh" else fractions
        yield build_case("formula", x, function=function)
    yield build_case("formula", tokens, token_offsets=TOKEN_OFFSETS, function="exp")
    for function in ("divide", "maximum", "minimum", "power"):
        yield build_case("formula", image, weights={"0": np.float32(1.5)}, function=function)
        yield build_case("formula", fractions, weights={"1": sample_normal(rng, 5, 1)}, function=function)
    for exponent in (np.float32(-1), np.float32(0.5), np.int64(2), np.int64(-3)):
        yield build_case("formula", fractions, weights={"1": exponent}, function="power")
    yield build_case("formula", fractions[:, :1], image[:, :, :, :1], function="power")
    yield build_case(
        "formula", np.abs(tokens[:, :1]) + 1, tokens, token_offsets=TOKEN_OFFSETS, function="power"
    )
    yield build_case("binary", image[:, :, :1], image[:, :1], kind="sub", activation=("sigmoid",))
    for kind in ("sum", "mean", "prod", "max", "min"):
        yield build_case("reduce", tokens, token_offsets=TOKEN_OFFSETS, kind=kind)
        for width in (1, 16, 45):
            yield build_case("reduce", sample_normal(rng, 3, 2, width), kind=kind)
    for x in (image, image[:, 0, 0], image[:, :, 0, :3]):
        yield build_case("running_sum", x)
    for x in (tokens / 8, tokens[:, 0, 0] / 8):
        yield build_case("running_sum", x, token_offsets=TOKEN_OFFSETS, over_tokens=True)
    for rows, depth, columns in [(1, 9, 70), (7, 5, 3), (9, 20, 83), (5, 37, 1), (2, 32, 1), (29, 7, 77)]:
        yield build_case(
            "matmul", sample_normal(rng, 3, rows, depth) / 4, sample_normal(rng, 3, depth, columns)
        )
    yield build_case("matmul", sample_normal(rng, 2, 3, 1, 5, 6), sample_normal(rng, 2, 1, 4, 6, 7))
    yield build_case(
        "matmul", tokens, sample_normal(rng, TOKEN_OFFSETS[-1], 7, 2), token_offsets=TOKEN_OFFSETS
    )
