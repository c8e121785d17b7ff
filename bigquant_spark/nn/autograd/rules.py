"""The gradient rule (vector-Jacobian product) of each operator that layers build.

A rule takes the node, the output's gradient `dy`, the output `y` and the inputs.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bigquant_spark.graph import Node
from bigquant_spark.nn.autograd.recurrent import backpropagate_recurrent
from bigquant_spark.ops import evaluate_node
from bigquant_spark.ops.activations import ACTIVATION_FUNCTIONS
from bigquant_spark.ops.windows import view_windows

type Array = np.ndarray
# The gradient of each input, and of each weight by key.
type Gradients = tuple[list[Array], dict[str, Array]]
type GradientRule = Callable[..., Gradients]

# Each takes the input, the output and the function's own parameters.
_UNARY_DERIVATIVES: dict[str, Callable[..., Any]] = {
    "relu": lambda x, y: x > 0,
    "clip": lambda x, y, low, high: (x > low) & (x < high),
    "leaky_relu": lambda x, y, slope: np.where(x > 0, 1, slope),
    "elu": lambda x, y, alpha: np.where(x > 0, 1, y + alpha),
    "threshold": lambda x, y, threshold, value: x > threshold,
    "sigmoid": lambda x, y: y * (1 - y),
    "tanh": lambda x, y: 1 - y * y,
    "hard_sigmoid": lambda x, y, slope, offset: np.where((y > 0) & (y < 1), slope, 0.0),
    "abs": lambda x, y: np.sign(x),
    "sign": lambda x, y: 0,
    "exp": lambda x, y: y,
    "log": lambda x, y: 1 / x,
    "sqrt": lambda x, y: 0.5 / y,
    "softplus": lambda x, y: ACTIVATION_FUNCTIONS["sigmoid"](x),
    "power": lambda x, y, power: power * x ** (power - 1),
}
_BINARY_DERIVATIVES: dict[str, Callable[[Array, Array], tuple[Any, Any]]] = {
    "add": lambda a, b: (1, 1),
    "sub": lambda a, b: (1, -1),
    "mul": lambda a, b: (b, a),
    "div": lambda a, b: (1 / b, -a / (b * b)),
    "max": lambda a, b: (a >= b, a < b),
    "min": lambda a, b: (a <= b, a > b),
}


def _sum_to_shape(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Sums over the axes along which an array of `shape` was broadcast."""
    gradient = gradient.sum(axis=tuple(range(gradient.ndim - len(shape))))
    return gradient.sum(axis=tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def _backpropagate_activation(node: Node, dy: Array, y: Array, x: Array) -> Gradients:
    kind, *parameters = node.attrs["activation"]
    return [dy * _UNARY_DERIVATIVES[kind](x, y, *parameters)], {}


def _backpropagate_math_function(node: Node, dy: Array, y: Array, x: Array) -> Gradients:
    return [dy * _UNARY_DERIVATIVES[node.attrs["function"]](x, y, *node.weights.values())], {}


def _backpropagate_affine(node: Node, dy: Array, y: Array, x: Array) -> Gradients:
    scale = node.get_array("scale")
    return [dy * scale], {
        "scale": _sum_to_shape(dy * x, scale.shape),
        "shift": _sum_to_shape(dy, scale.shape),
    }


def _backpropagate_binary(node: Node, dy: Array, y: Array, a: Array, b: Array) -> Gradients:
    derivative_a, derivative_b = _BINARY_DERIVATIVES[node.attrs["kind"]](a, b)
    return [_sum_to_shape(dy * derivative_a, a.shape), _sum_to_shape(dy * derivative_b, b.shape)], {}


def _backpropagate_linear(node: Node, dy: Array, y: Array, x: Array) -> Gradients:
    dy_rows = dy.reshape(-1, dy.shape[-1])
    weight_gradients = {"weight": dy_rows.T @ x.reshape(-1, x.shape[-1]), "bias": dy_rows.sum(axis=0)}
    return [dy @ node.get_array("weight")], weight_gradients


def _pad_images(node: Node, x: Array, pad_value: float = 0) -> Array:
    top, left, bottom, right = node.attrs["padding"]
    return np.pad(x, ((0, 0), (top, bottom), (left, right), (0, 0)), constant_values=pad_value)


def _remove_padding(node: Node, padded: Array) -> Array:
    top, left, bottom, right = node.attrs["padding"]
    _, height, width, _ = padded.shape
    return padded[:, top : height - bottom, left : width - right]


def _iterate_taps(node: Node, kernel: tuple[int, ...], y: Array) -> Iterator[tuple[Any, Any]]:
    """Yields each kernel position, with the index of the padded pixels that it reads."""
    dilations = node.attrs.get("dilation", (1, 1))
    for tap in np.ndindex(kernel):
        slices = [
            slice(offset * dilation, offset * dilation + size * stride, stride)
            for offset, dilation, stride, size in zip(
                tap, dilations, node.attrs["stride"], y.shape[1:3], strict=True
            )
        ]
        yield tap, (slice(None), *slices)


def _backpropagate_convolution(node: Node, dy: Array, y: Array, x: Array) -> Gradients:
    weight = node.get_array("weight")
    output_channels, _, _, channels_per_group = weight.shape
    groups = node.attrs["groups"]
    padded = _pad_images(node, x)
    dx = np.zeros_like(padded)
    dweight = np.empty(weight.shape, dy.dtype)
    grouped_dy = dy.reshape(-1, groups, output_channels // groups).transpose(1, 0, 2)
    for (i, j), pixels in _iterate_taps(node, weight.shape[1:3], y):
        grouped_x = padded[pixels].reshape(-1, groups, channels_per_group).transpose(1, 0, 2)
        dweight[:, i, j] = (grouped_dy.transpose(0, 2, 1) @ grouped_x).reshape(output_channels, -1)
        grouped_dx = grouped_dy @ weight[:, i, j].reshape(groups, -1, channels_per_group)
        dx[pixels] += grouped_dx.transpose(1, 0, 2).reshape(*y.shape[:3], -1)
    return [_remove_padding(node, dx)], {"weight": dweight, "bias": dy.sum(axis=(0, 1, 2))}


def _backpropagate_pool(node: Node, dy: Array, y: Array, x: Array) -> Gradients:
    kernel = node.attrs["kernel"]
    padded = _pad_images(node, x, -np.inf)
    dx = np.zeros_like(padded)
    if node.attrs["kind"] == "max":
        for _, pixels in _iterate_taps(node, kernel, y):
            routed = np.where(padded[pixels] == y, dy, 0)
            dx[pixels] += routed
            dy = dy - routed  # of equal maxima, only the first receives the gradient
    else:
        # Pooling an image of ones gives each window's count of unpadded pixels over its divisor.
        ones = np.ones_like(x[:1, ..., :1])
        pixel_counts = view_windows(_pad_images(node, ones), kernel, node.attrs["stride"]).sum(axis=(3, 4))
        dy = dy * evaluate_node(node, [ones])[0] / np.maximum(pixel_counts, 1)
        for _, pixels in _iterate_taps(node, kernel, y):
            dx[pixels] += dy
    return [_remove_padding(node, dx)], {}


def _backpropagate_global_pool(node: Node, dy: Array, y: Array, x: Array) -> Gradients:
    pixels = x.reshape(len(x), -1, x.shape[-1])
    pixel_count = pixels.shape[1]
    if node.attrs["kind"] == "max":
        derivative = np.arange(pixel_count)[:, None] == pixels.argmax(axis=1, keepdims=True)
    else:
        derivative = np.full((pixel_count, 1), 1 / pixel_count if node.attrs["kind"] == "mean" else 1)
    return [(dy[:, None] * derivative).reshape(x.shape)], {}


def _backpropagate_softmax(node: Node, dy: Array, y: Array, x: Array) -> Gradients:
    if node.attrs["log"]:
        return [dy - np.exp(y) * dy.sum(axis=-1, keepdims=True)], {}
    return [y * (dy - (dy * y).sum(axis=-1, keepdims=True))], {}


def _backpropagate_lrn(node: Node, dy: Array, y: Array, x: Array) -> Gradients:
    size, alpha, beta = (node.attrs[key] for key in ("size", "alpha", "beta"))

    def average_channels(values: Array, padding_before: int) -> Array:
        padded = np.pad(values, [(0, 0)] * (x.ndim - 1) + [(padding_before, size - 1 - padding_before)])
        return np.lib.stride_tricks.sliding_window_view(padded, size, axis=-1).mean(axis=-1)

    base = node.attrs["bias"] + alpha * average_channels(x * x, (size - 1) // 2)
    return [dy * base**-beta - 2 * alpha * beta * x * average_channels(dy * y / base, size // 2)], {}


def _backpropagate_embedding(node: Node, dy: Array, y: Array, ids: Array) -> Gradients:
    dweight = np.zeros(node.weights["weight"].shape, dy.dtype)
    np.add.at(dweight, ids, dy)
    return [np.zeros(ids.shape, dy.dtype)], {"weight": dweight}


def _backpropagate_view(node: Node, dy: Array, y: Array, x: Array) -> Gradients:
    """The operator returns a view of its input, so `dy` is written through the same view of `dx`."""
    dx = np.zeros(x.shape, dy.dtype)
    np.copyto(evaluate_node(node, [dx])[0], dy)
    return [dx], {}


def _backpropagate_reshape(node: Node, dy: Array, y: Array, x: Array) -> Gradients:
    return [dy.reshape(x.shape)], {}


def _backpropagate_concat(node: Node, dy: Array, y: Array, *inputs: Array) -> Gradients:
    axis = node.attrs["axis"]
    return np.split(dy, np.cumsum([x.shape[axis] for x in inputs[:-1]], dtype=int), axis), {}


def _backpropagate_pad(node: Node, dy: Array, y: Array, x: Array) -> Gradients:
    widths = node.attrs["widths"]
    interior = [slice(before, before + size) for (before, _), size in zip(widths, x.shape[1:], strict=True)]
    return [dy[:, *interior]], {}


def _stop_gradient(node: Node, dy: Array, y: Array, x: Array) -> Gradients:
    return [np.zeros(x.shape, dy.dtype)], {}


GRADIENT_RULES: dict[str, GradientRule] = {
    "activation": _backpropagate_activation,
    "affine": _backpropagate_affine,
    "binary": _backpropagate_binary,
    "cast": _stop_gradient,
    "concat": _backpropagate_concat,
    "constant": _stop_gradient,
    "conv": _backpropagate_convolution,
    "embedding": _backpropagate_embedding,
    "formula": _backpropagate_math_function,
    "global_pool": _backpropagate_global_pool,
    "linear": _backpropagate_linear,
    "lrn": _backpropagate_lrn,
    "pad": _backpropagate_pad,
    "pool": _backpropagate_pool,
    "recurrent": backpropagate_recurrent,
    "reshape": _backpropagate_reshape,
    "slice": _backpropagate_view,
    "softmax": _backpropagate_softmax,
    "transpose": _backpropagate_view,
}
