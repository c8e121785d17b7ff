"""Operators that index along the token axis. They only copy or compare, so NumPy gives the same bits everywhere."""

from typing import Any, ClassVar

import numpy as np

from bigquant_spark.graph import TOKENS, Node, TensorType
from bigquant_spark.ops.base import REQUIRED, NumpyOperator, register_operator
from bigquant_spark.ops.validation import require_condition, require_floats, require_integer

MAX_TOKEN_WINDOW = 255


def _get_token_positions(token_offsets: np.ndarray) -> np.ndarray:
    """Each token's index in its row."""
    return np.arange(token_offsets[-1]) - np.repeat(token_offsets[:-1], np.diff(token_offsets))


@register_operator("token_argmax")
class TokenArgMax(NumpyOperator):
    """The index of a row's first largest element, from [tokens] to an int64 scalar. It is 0 without tokens."""

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_condition(x.shape == (TOKENS,), node, f"the input must be [tokens], not {x}")
        return TensorType("int64", ())

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        (x,) = inputs
        lengths = np.diff(token_offsets)
        has_tokens = lengths > 0
        starts = token_offsets[:-1][has_tokens]
        is_smaller = x < np.repeat(np.maximum.reduceat(x, starts), lengths[has_tokens])
        candidates = np.where(is_smaller, len(x), _get_token_positions(token_offsets))
        indices = np.zeros(len(lengths), np.int64)
        indices[has_tokens] = np.minimum.reduceat(candidates, starts)
        return indices


@register_operator("gather_tokens")
class GatherTokens(NumpyOperator):
    """Selects tokens of [tokens, ...] by the second input, which has integer indices of any fixed shape.

    A negative index counts from the row's end. An index outside the row gives NaN, which fails the row.
    """

    min_inputs = max_inputs = 2
    outputs_features = True

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        x, indices = inputs
        require_floats(node, x)
        require_condition(x.is_ragged, node, f"input 0 must have a token axis, not {x}")
        require_condition(
            indices.dtype in ("int32", "int64") and not indices.is_ragged,
            node,
            f"the indices must be int32 or int64, without a token axis, not {indices}",
        )
        return TensorType("float32", (*indices.shape, *x.item_shape))

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        x, indices = inputs
        flat_indices = indices.reshape(len(indices), -1).astype(np.int64)
        lengths = np.diff(token_offsets)[:, None]
        positions = np.where(flat_indices < 0, flat_indices + lengths, flat_indices)
        is_in_range = (positions >= 0) & (positions < lengths)
        selected = np.full((*positions.shape, *x.shape[1:]), np.nan, x.dtype)
        selected[is_in_range] = x[(token_offsets[:-1, None] + positions)[is_in_range]]
        return selected.reshape(*indices.shape, *x.shape[1:])

    def may_fail(self, node: Node) -> bool:
        return True


@register_operator("token_windows")
class TokenWindows(NumpyOperator):
    """Concatenates `size` consecutive tokens for each token, from [tokens, width] to [tokens, size * width].

    A window starts `first_offset` tokens from its own, and has zeros outside the row. So a linear layer on the
    result is a convolution along the tokens.
    """

    attrs: ClassVar[dict[str, Any]] = {"first_offset": REQUIRED, "size": REQUIRED}

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_condition(
            x.is_ragged and len(x.shape) == 2, node, f"the input must be [tokens, width], not {x}"
        )
        require_integer(node, "first_offset", -MAX_TOKEN_WINDOW, MAX_TOKEN_WINDOW)
        require_integer(node, "size", 1, MAX_TOKEN_WINDOW)
        return TensorType(x.dtype, (TOKENS, node.attrs["size"] * x.shape[1]))

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        (x,) = inputs
        lengths = np.diff(token_offsets)
        offsets = node.attrs["first_offset"] + np.arange(node.attrs["size"])
        positions = _get_token_positions(token_offsets)[:, None] + offsets
        windows = x.take(np.arange(len(x))[:, None] + offsets, axis=0, mode="clip")
        windows[(positions < 0) | (positions >= np.repeat(lengths, lengths)[:, None])] = 0
        return windows.reshape(len(x), len(offsets) * x.shape[1])
