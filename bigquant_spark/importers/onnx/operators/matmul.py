"""Matrix products."""

import math

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_affine, apply_binary
from bigquant_spark.importers.common.tensor_ops.linear import apply_linear
from bigquant_spark.importers.common.tensor_ops.reductions import reduce_axes
from bigquant_spark.importers.common.tensor_ops.shapes import (
    reshape_tensor,
    squeeze_axes,
    transpose_matrices,
    transpose_tensor,
    unsqueeze_axes,
)
from bigquant_spark.importers.common.values import (
    Tensor,
    UnsupportedError,
    Value,
    broadcast_shapes,
    format_shape,
    get_layout,
)
from bigquant_spark.importers.onnx.builder import OnnxBuilder
from bigquant_spark.importers.onnx.operators.attention import match_attention
from bigquant_spark.importers.onnx.operators.indexing import apply_lookup_table, gather_table_rows
from bigquant_spark.importers.onnx.registry import register_converter

_ELLIPSIS_LABELS = "01234567"  # for the axes that "..." stands for; an equation uses only letters


def _get_constant_matrix(x: Value) -> np.ndarray | None:
    """Returns `x` as a 2-D array, if it is a constant whose leading axes all have size 1."""
    if isinstance(x, np.ndarray) and x.size == math.prod(x.shape[-2:]):
        return x.reshape(x.shape[-2:])
    return None


def _match_one_hot_product(builder: OnnxBuilder, x: Value, table: np.ndarray) -> Tensor | None:
    """Converts `Cast(Equal(ids, keys)) @ table` to an embedding lookup, with zeros for an unknown id."""
    cast = builder.get_source_node(x)
    if not cast or cast.op != "Cast":
        return None
    comparison = builder.get_source_node(cast.inputs[0])
    if not comparison or comparison.op != "Equal":
        return None
    ids, keys = comparison.inputs
    if not (isinstance(ids, Tensor) and ids.shape[-1:] == (1,) and isinstance(keys, np.ndarray)):
        return None
    row_count = len(table)
    if keys.shape[-1:] != (row_count,) or not keys.size == len(np.unique(keys)) == row_count:
        return None
    indices = apply_lookup_table(builder, ids, keys.ravel(), np.arange(row_count, dtype=np.int32), row_count)
    return gather_table_rows(builder, np.pad(table, ((0, 1), (0, 0))), indices)


@register_converter("MatMul")
def convert_matmul(builder: OnnxBuilder, a: Value, b: Value) -> Value:
    if len(b.shape) == 1:
        return squeeze_axes(builder, convert_matmul(builder, a, unsqueeze_axes(builder, b, 1)), -1)
    if len(a.shape) == 1:
        return squeeze_axes(builder, convert_matmul(builder, unsqueeze_axes(builder, a, 0), b), -2)
    if a.dtype != np.float32 or a.shape[-1] != b.shape[-2]:
        raise UnsupportedError(
            f"it multiplies {a.dtype} inputs of shapes {format_shape(a.shape)} and {format_shape(b.shape)}"
        )
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    rank = len(shape)
    if (weight := _get_constant_matrix(b)) is not None:
        y = _match_one_hot_product(builder, a, weight) or apply_linear(builder, a, -1, weight.T)
        return reshape_tensor(y, shape)
    if (weight := _get_constant_matrix(a)) is not None:
        return reshape_tensor(apply_linear(builder, b, -2, weight), shape)
    if attention := match_attention(builder, a, b):
        return attention
    is_position_product = (
        shape[-2] == TOKENS and isinstance(b, np.ndarray) and builder.node.consumer_ops == {"GatherElements"}
    )
    if shape[-2:] == (TOKENS, TOKENS) or is_position_product:
        return Tensor(
            "", shape, a.dtype
        )  # a part of attention scores, which a later `match_attention` consumes
    if shape[-2:] == (1, 1):
        b_as_row = reshape_tensor(b, (*b.shape[:-2], 1, b.shape[-2]))
        return reduce_axes(builder, "sum", apply_binary(builder, "mul", a, b_as_row), [rank - 1])
    axes = [*get_layout(shape[:-2]), rank - 2, rank - 1]
    operands = [builder.to_graph_value(x, axes, rank) for x in (a, b)]
    return builder.from_graph_value(builder.add_node("matmul", *operands), axes, rank)


@register_converter("Gemm", "com.microsoft.FusedMatMul")
def convert_gemm(
    builder: OnnxBuilder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if transA:
        a = transpose_matrices(builder, a)
    if transB:
        b = transpose_matrices(builder, b)
    y = apply_affine(builder, convert_matmul(builder, a, b), alpha)
    if c is None or beta == 0:
        return y
    return apply_binary(builder, "add", y, apply_affine(builder, c, beta))


@register_converter("Einsum")
def convert_einsum(builder: OnnxBuilder, *inputs: Value, equation: str) -> Value:
    """Converts an explicit equation with two operands to one batched matrix product."""
    unsupported = UnsupportedError(f"equation={equation!r} is not a float32 matrix product of static shape")
    input_terms, arrow, output_term = equation.replace(" ", "").partition("->")
    terms = input_terms.split(",")
    if len(terms) != 2 or not arrow or any(x.dtype != np.float32 or TOKENS in x.shape for x in inputs):
        raise unsupported
    ellipsis_rank = max(
        len(x.shape) - len(term.replace(".", "")) for x, term in zip(inputs, terms, strict=True)
    )
    left_term, right_term, output_term = (
        term.replace("...", _ELLIPSIS_LABELS[:ellipsis_rank]) for term in (*terms, output_term)
    )
    left, right = inputs
    if isinstance(left, np.ndarray):  # a constant goes on the right, where it becomes a layer's weight
        left, right = right, left
        left_term, right_term = right_term, left_term

    sizes: dict[str, int] = {}
    for x, term in (left, left_term), (right, right_term):
        if not len(set(term)) == len(term) == len(x.shape):
            raise unsupported
        for label, size in zip(term, x.shape, strict=True):
            if sizes.setdefault(label, size) != size:
                raise unsupported
    batch_labels = [label for label in left_term if label in right_term and label in output_term]
    summed_labels = [label for label in left_term if label in right_term and label not in output_term]
    row_labels = [label for label in left_term if label not in right_term]
    column_labels = [label for label in right_term if label not in left_term]
    if not set(output_term).issuperset(row_labels + column_labels):
        raise unsupported

    def merge_axes(x: Value, term: str, *groups: list[str]) -> Value:
        transposed = transpose_tensor(builder, x, [term.index(label) for group in groups for label in group])
        return reshape_tensor(transposed, [math.prod(sizes[label] for label in group) for group in groups])

    a = merge_axes(left, left_term, batch_labels, row_labels, summed_labels)
    b = merge_axes(right, right_term, batch_labels, summed_labels, column_labels)
    product_labels = [*batch_labels, *row_labels, *column_labels]
    product = reshape_tensor(convert_matmul(builder, a, b), [sizes[label] for label in product_labels])
    return transpose_tensor(builder, product, [product_labels.index(label) for label in output_term])
