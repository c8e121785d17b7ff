"""Inputs, weights and graphs for the tests of the GEMM."""

import numpy as np
from support.graphs import build_single_node_graph, quantize_weights_to_int8, sample_normal

from bigquant_spark.native import QuantizedTensor, StaticQuantParams

# Together these take the acc16 backend through every segment length, form and kind of outlier.
DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "uniform": lambda rng, shape: rng.uniform(-1, 1, shape),
    "relu": lambda rng, shape: np.maximum(rng.standard_normal(shape), 0),
    "sparse": lambda rng, shape: rng.exponential(size=shape) ** 3 * (rng.random(shape) < 0.3),
    "student_t": lambda rng, shape: rng.standard_t(2, shape),
    "laplace": lambda rng, shape: rng.laplace(size=shape),
    "two_valued": lambda rng, shape: rng.choice([-1, 1], shape, p=[0.02, 0.98]),
    "constant": lambda rng, shape: np.full(shape, 3.5),
    "large_mean": lambda rng, shape: 1e4 + rng.standard_normal(shape),
}


def sample_inputs(rng, distribution, *shape):
    return DISTRIBUTIONS[distribution](rng, shape).astype(np.float32)


def sample_weights(rng, *shape):
    """Returns a weight and a bias. Some channels are random, and some are all at one extreme or zero."""
    weight = sample_normal(rng, *shape)
    weight[1::4] = 1
    weight[2::4] = -1
    weight[3::8] = 0
    return {"weight": weight, "bias": sample_normal(rng, len(weight))}


def sample_convolution(rng):
    """Returns a random NHWC input shape, with weights and attributes that are valid for it."""
    groups = int(rng.choice([1, 1, 2, 3]))
    kernel, stride, dilation = (tuple(rng.integers(1, end, 2).tolist()) for end in (5, 4, 3))
    size = [(k - 1) * d + 1 + rng.integers(9) for k, d in zip(kernel, dilation, strict=True)]
    geometry = {"stride": stride, "padding": rng.integers(3, size=4), "dilation": dilation, "groups": groups}
    group_inputs = rng.integers(1, 40)
    weights = sample_weights(rng, groups * rng.integers(1, 70), *kernel, group_inputs)
    return (rng.integers(1, 4), *size, groups * group_inputs), weights, geometry


def build_integer_layer(op, x, int8_weight, zero_point):
    """Returns a graph whose scales are 1, so that its output is the GEMM's accumulators, and the batch of `x`.

    `x` holds integers in [-zero_point, 255 - zero_point].
    """
    placeholder = np.full(int8_weight.shape, 127.0)
    graph, batch = build_single_node_graph(op, np.float32(x), weights={"weight": placeholder})
    weights = quantize_weights_to_int8(graph).nodes[0].weights
    tensor = weights["weight"]
    weights["weight"] = QuantizedTensor.from_bytes(np.int8(int8_weight), *tensor.stored[1:], tensor.params)
    graph.static_qparams["x0"] = StaticQuantParams(1.0, zero_point)
    return graph, batch
