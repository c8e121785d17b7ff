"""Sinks transposes and reshapes towards the outputs, until they cancel or a layer absorbs them.

An importer wraps each channels-first layer in two transposes. After these rules the network is channels-last.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bigquant_spark.graph import Node
from bigquant_spark.ops import OPERATORS
from bigquant_spark.passes.rewriter import Replacement, Rewriter, copy_node, define_rule, fuse_into_producer

_TO_CHANNELS_FIRST = (2, 0, 1)
_TO_CHANNELS_LAST = (1, 2, 0)
# Their weights, if any, have one shape, which broadcasts to the input's. Only those of a formula do not.
_ELEMENTWISE_OPS = (
    "round_to_steps",
    *(op for op, operator in OPERATORS.items() if operator.is_elementwise_math),
)


def _apply_inverse_permutation(entries: Sequence[Any], axes: Sequence[int]) -> list[Any]:
    """Reorders per-axis `entries` from a transpose's output axes to its input axes."""
    return [entries[axes.index(axis)] for axis in range(len(axes))]


def _preserves_element_order(shape: Sequence[int], axes: Sequence[int]) -> bool:
    """Whether transposing `shape` by `axes` moves only axes of length 1."""
    long_axes = [axis for axis in axes if shape[axis] != 1]
    return long_axes == sorted(long_axes)


def _compact_weights(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Shrinks the axes along which all of an affine's weights are constant, and drops leading unit axes."""
    stacked = np.stack(list(weights.values()))
    for axis in range(1, stacked.ndim):
        first = stacked.take([0], axis)
        if (stacked == first).all():
            stacked = first
    shape = itertools.dropwhile(lambda length: length == 1, stacked.shape[1:])
    stacked = stacked.reshape(len(weights), *shape)
    return {key: stacked[index, ...].copy() for index, key in enumerate(weights)}


@define_rule(*_ELEMENTWISE_OPS, "cast", "pad", "slice")
def _sink_transpose(rewriter: Rewriter, node: Node) -> Replacement:
    """f(transpose(x)) = transpose(g(x)), where g is f with its per-axis attributes and weights permuted."""
    transpose = rewriter.get_producer(node.inputs[0], "transpose")
    if not transpose or len(node.inputs) > 1 or (node.op == "formula" and node.weights):
        return None
    axes = transpose.attrs["axes"]
    attrs = {
        key: _apply_inverse_permutation(node.attrs[key], axes)
        for key in ("widths", "ranges")
        if key in node.attrs
    }
    weights = {
        key: np.array(node.get_array(key), ndmin=len(axes)).transpose(np.argsort(axes))
        for key in node.weights
    }
    if weights:
        weights = _compact_weights(weights)
    value = rewriter.insert_node(copy_node(node, transpose.inputs, weights, **attrs))
    return rewriter.create_replacement(node, "transpose", value, axes=axes)


@define_rule("binary", "concat")
def _sink_shared_transpose(rewriter: Rewriter, node: Node) -> Replacement:
    """Sinks the largest input's transpose, and applies its inverse to every input."""
    transposes = [rewriter.get_producer(value, "transpose") for value in node.inputs]
    if not any(transposes):
        return None
    largest = max(filter(None, transposes), key=lambda transpose: rewriter.types[transpose.output].item_size)
    axes = largest.attrs["axes"]
    inverse_axes = np.argsort(axes).tolist()
    needs_no_copy = all(
        (transpose and transpose.attrs["axes"] == axes)
        or _preserves_element_order(rewriter.types[value].shape, inverse_axes)
        for value, transpose in zip(node.inputs, transposes, strict=True)
    )
    # A feature map justifies a new transpose, since the next convolution cancels the sunk one.
    if axes != _TO_CHANNELS_FIRST and not needs_no_copy:
        return None
    inputs = [rewriter.insert_op("transpose", value, axes=inverse_axes) for value in node.inputs]
    attrs = {"axis": axes[node.attrs["axis"]] - len(axes)} if node.op == "concat" else {}
    # Without `skip_rules`, the inverse transposes would sink in turn.
    value = rewriter.insert_node(copy_node(node, inputs, **attrs), skip_rules=True)
    return rewriter.create_replacement(node, "transpose", value, axes=axes)


class _AxisGroup(NamedTuple):
    """Consecutive input axes and consecutive output axes of a reshape that hold the same elements."""

    input_axes: list[int]
    output_axes: list[int]


def _group_reshape_axes(input_shape: Sequence[int], output_shape: Sequence[int]) -> list[_AxisGroup]:
    """Factors a reshape into independent groups. Input axes of length 1 belong to none."""
    input_axes = (axis for axis, length in enumerate(input_shape) if length != 1)
    groups: list[_AxisGroup] = []
    input_size = output_size = 1
    for output_axis, length in enumerate(output_shape):
        if input_size == output_size:
            groups.append(_AxisGroup([], []))
        groups[-1].output_axes.append(output_axis)
        output_size *= length
        while input_size < output_size:
            input_axis = next(input_axes)
            groups[-1].input_axes.append(input_axis)
            input_size *= input_shape[input_axis]
    return groups


@define_rule("reshape")
def _sink_transpose_through_reshape(rewriter: Rewriter, node: Node) -> Replacement:
    """Applies if the reshape splits axes, or merges axes that were adjacent before the transpose."""
    transpose = rewriter.get_producer(node.inputs[0], "transpose")
    if not transpose or rewriter.types[node.output].is_ragged:
        return None
    axes, shape = transpose.attrs["axes"], node.attrs["shape"]
    groups = _group_reshape_axes(rewriter.types[node.inputs[0]].shape, shape)
    groups.sort(key=lambda group: axes[group.input_axes[0]] if group.input_axes else -1)
    source_order = [axes[axis] for group in groups for axis in group.input_axes]
    output_order = [axis for group in groups for axis in group.output_axes]
    source = transpose.inputs[0]
    is_shuffle = source_order != sorted(source_order)
    if is_shuffle:
        # Only a channel shuffle qualifies: it permutes the channels, and the map stays channels-last.
        keeps_pixel_axes = len(source_order) == len(axes) and source_order[:2] == [0, 1]
        if output_order != list(_TO_CHANNELS_LAST) or not keeps_pixel_axes:
            return None
        source = rewriter.insert_op("transpose", source, axes=source_order)
    reshape = copy_node(node, [source], shape=[shape[axis] for axis in output_order])
    value = rewriter.insert_node(reshape, skip_rules=is_shuffle)
    return rewriter.create_replacement(node, "transpose", value, axes=np.argsort(output_order))


@define_rule(*(op for op in _ELEMENTWISE_OPS if op != "formula"))
def _sink_reshape(rewriter: Rewriter, node: Node) -> Replacement:
    """f(reshape(x)) = reshape(f(x)), for an element-wise f whose weights do not grow."""
    reshapes = [rewriter.get_producer(value, "reshape") for value in node.inputs]
    sources = [reshape.inputs[0] for reshape in reshapes if reshape]
    if len(sources) < len(node.inputs) or len({rewriter.types[value] for value in sources}) > 1:
        return None
    output_type = rewriter.types[node.output]
    if any(rewriter.types[value] != output_type for value in node.inputs):
        return None
    weights = None
    if any(weight.ndim for weight in node.weights.values()):
        source_shape = rewriter.types[sources[0]].item_shape
        expanded = {key: np.broadcast_to(node.get_array(key), output_type.item_shape) for key in node.weights}
        weights = _compact_weights({key: weight.reshape(source_shape) for key, weight in expanded.items()})
        if any(weight.size > node.weights[key].size for key, weight in weights.items()):
            return None
    value = rewriter.insert_node(copy_node(node, sources, weights))
    return rewriter.create_replacement(node, "reshape", value, shape=output_type.shape)


@define_rule("pool")
def _sink_affine_through_max_pool(rewriter: Rewriter, node: Node) -> Replacement:
    """Lets the dequantization before a max pool cancel the quantization after it."""
    affine = rewriter.get_single_use_producer(node.inputs[0], "affine")
    if not affine or node.attrs["kind"] != "max" or affine.attrs["activation"]:
        return None
    if affine.weights["scale"].size > 1 or affine.get_array("scale").item() <= 0:
        return None
    return fuse_into_producer(node, affine, [rewriter.insert_node(copy_node(node, affine.inputs))])


@define_rule("transpose")
def _convert_transpose_to_reshape(rewriter: Rewriter, node: Node) -> Replacement:
    source = node.inputs[0]
    if not _preserves_element_order(rewriter.types[source].shape, node.attrs["axes"]):
        return None
    return rewriter.create_replacement(node, "reshape", source, shape=rewriter.types[node.output].shape)


@define_rule("conv")
def _absorb_transpose_into_convolution(rewriter: Rewriter, node: Node) -> Replacement:
    transpose = rewriter.get_single_use_producer(node.inputs[0], "transpose")
    if not transpose or transpose.attrs["axes"] != _TO_CHANNELS_LAST:
        return None
    if node.attrs["input_layout"] != "NHWC" or node.attrs["groups"] != 1 or node.precision != "float32":
        return None
    return copy_node(node, (*transpose.inputs, *node.inputs[1:]), input_layout="NCHW")


@define_rule("linear")
def _absorb_transpose_into_linear(rewriter: Rewriter, node: Node) -> Replacement:
    """linear(flatten(transpose(x))) becomes linear(flatten(x)), with permuted weight columns."""
    flatten = rewriter.get_producer(node.inputs[0], "reshape")
    if not flatten or node.precision != "float32":
        return None
    transpose = rewriter.get_producer(flatten.inputs[0], "transpose")
    if not transpose:
        return None
    weight = node.get_array("weight")
    source_shape = rewriter.types[transpose.inputs[0]].shape
    if math.prod(source_shape) != weight.shape[1]:
        return None
    columns = np.arange(weight.shape[1]).reshape(source_shape).transpose(transpose.attrs["axes"]).ravel()
    value = rewriter.insert_op("reshape", transpose.inputs[0], **flatten.attrs)
    return copy_node(node, (value, *node.inputs[1:]), {"weight": weight.take(np.argsort(columns), axis=1)})


SINKING_RULES = (_sink_transpose, _sink_shared_transpose, _sink_transpose_through_reshape, _sink_reshape)
ABSORPTION_RULES = (
    _sink_affine_through_max_pool,
    _convert_transpose_to_reshape,
    _sink_reshape,
    _absorb_transpose_into_convolution,
    _absorb_transpose_into_linear,
)
