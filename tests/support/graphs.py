"""Builds small graphs, and runs them."""

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.native import QuantizedTensor, QuantParams
from bigquant_spark.ops import GraphBuilder, get_operator
from bigquant_spark.passes import verify_graph
from bigquant_spark.runtime import Batch, Session, evaluate


def build_single_node_graph(op, *inputs, weights=None, token_offsets=None, **attrs):
    """Returns a graph of one node with the output "y", and the batch of `inputs`."""
    builder = GraphBuilder()
    arrays = {f"x{index}": x for index, x in enumerate(inputs)}
    token_axis, max_tokens = (), 0
    if token_offsets is not None:
        token_offsets = np.array(token_offsets)
        token_axis, max_tokens = (TOKENS,), int(np.diff(token_offsets).max())
    for name, x in arrays.items():
        builder.add_input(name, x.dtype.name, (*token_axis, *x.shape[1:]))
    y = builder.add_node(op, *arrays, weights=weights, **attrs)
    return builder.build_graph({"y": y}, max_tokens), Batch(arrays, token_offsets)


class RandomWeightBuilder(GraphBuilder):
    """Builds a graph with the float32 input "x" and random weights, to test a pass on."""

    def __init__(self, input_shape, seed=0):
        super().__init__()
        self.rng = np.random.default_rng(seed)
        self.add_input("x", "float32", input_shape)

    def add_affine(self, x, shape, **attrs):
        weights = {key: self.rng.normal(size=shape) for key in ("scale", "shift")}
        return self.add_node("affine", x, weights=weights, **attrs)

    def add_linear(self, x, width, *residual, **attrs):
        weight = self.rng.normal(size=(width, self.types[x].shape[-1]))
        weights = {"weight": weight, "bias": self.rng.normal(size=width)}
        return self.add_node("linear", x, *residual, weights=weights, **attrs)

    def add_convolution(self, x, channels, kernel_size=3, padding=1):
        weight = self.rng.normal(size=(channels, kernel_size, kernel_size, self.types[x].shape[-1])) / 4
        return self.add_node("conv", x, weights={"weight": weight}, padding=(padding,) * 4)

    def add_channels_first_convolution(self, x, *args):
        y = self.add_convolution(self.add_node("transpose", x, axes=(1, 2, 0)), *args)
        return self.add_node("transpose", y, axes=(2, 0, 1))

    def add_relu(self, x):
        return self.add_node("activation", x, activation=("relu",))

    def apply_pass(self, transform, *outputs):
        """Returns the transformed graph, after asserting that it is valid and computes the same `outputs`."""
        graph = self.build_graph({f"y{index}": value for index, value in enumerate(outputs)})
        transformed = transform(graph)
        verify_graph(transformed)
        batch = Batch({"x": sample_normal(self.rng, 3, *self.types["x"].shape)})
        actual = evaluate(transformed, batch)
        for name, expected in evaluate(graph, batch).items():
            assert actual[name].shape == expected.shape
            np.testing.assert_allclose(actual[name], expected, atol=1e-5 * np.abs(expected).max())
        return transformed


def list_node_ops(graph):
    return [node.op for node in graph.nodes]


def quantize_weights_to_int8(graph, params=None):
    return quantize_weights(graph, "int8", params)


def quantize_weights(graph, precision, params=None):
    """Quantizes every float weight of `graph` in place, with none of the quantizer's heuristics."""
    graph.quant_params = params or QuantParams()
    for node in graph.nodes:
        operator = get_operator(node)
        if operator.is_quantizable and node.precision == "float32":
            weight_params = operator.get_weight_params(node, graph.quant_params)
            node.weights["weight"] = QuantizedTensor.from_floats(
                node.weights["weight"], weight_params, precision=precision
            )
    return graph


def run_graph(graph, batch, threads=1):
    with Session(graph) as session:
        return session.run(batch, threads)["y"]


def sample_normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
