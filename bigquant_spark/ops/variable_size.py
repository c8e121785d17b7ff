"""Operators whose nodes do not depend on an image's size, so that one graph runs at many sizes."""

import dataclasses
import math
from typing import Any, ClassVar

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.ops.base import OPERATORS, REQUIRED, Operator, register_operator
from bigquant_spark.ops.data_movement import Reshape
from bigquant_spark.ops.lowering import Lowering
from bigquant_spark.ops.validation import require_array, require_condition, require_weight

INFERRED_LENGTH = 0

# The Taylor series of sin(x) / x in powers of x * x, highest first. It reaches float64's precision up to 2 pi.
_SINE_COEFFICIENTS = [(-1) ** index / math.factorial(2 * index + 1) for index in reversed(range(20))]


@register_operator("inferred_reshape")
class InferredReshape(Reshape):
    """A reshape whose `shape` has one `INFERRED_LENGTH`, which stands for the length that keeps the size."""

    attrs: ClassVar[dict[str, Any]] = {"shape": REQUIRED}

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        shape = node.attrs["shape"]
        known_size = math.prod(length for length in shape if length != INFERRED_LENGTH)
        require_condition(
            shape.count(INFERRED_LENGTH) == 1 and not x.is_ragged and x.item_size % known_size == 0,
            node,
            f"shape must have one 0, and lengths whose product divides the size of the input {x}, not {shape}",
        )
        return TensorType(x.dtype, tuple(length or x.item_size // known_size for length in shape))

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        (x,) = inputs
        return x.reshape(len(x), *self.infer_output_types(node, TensorType(x.dtype.name, x.shape[1:])).shape)


@register_operator("pixel_positions")
class PixelPositions(Operator):
    """DETR's position embeddings for a feature map [height, width, channels], whose elements it ignores.

    The output is [height * width, 2 * len(frequencies)]. Its first half is sin(y * frequencies + phases), where y
    is (row + 1) / height, and its second half is the same function of (column + 1) / width.
    """

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_condition(
            len(x.shape) == 3 and not x.is_ragged,
            node,
            f"the input must be [height, width, channels], not {x}",
        )
        frequency_count = require_array(node, "frequencies").size
        for key in ("frequencies", "phases"):
            require_weight(node, key, (frequency_count,))
        return TensorType("float32", (x.shape[0] * x.shape[1], 2 * frequency_count))

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        row_count, height, width, _ = inputs[0].shape
        return np.repeat(_build_embeddings(node, height, width)[None], row_count, axis=0)

    def lower(self, node: Node, plan: Lowering) -> None:
        height, width, _ = plan.get_type(node.inputs[0]).shape
        constant = dataclasses.replace(node, weights={"value": _build_embeddings(node, height, width)})
        OPERATORS["constant"].lower(constant, plan)


def _build_embeddings(node: Node, height: int, width: int) -> np.ndarray:
    rows = np.repeat(_embed_axis(node, height), width, axis=0)
    columns = np.tile(_embed_axis(node, width), (height, 1))
    return np.concatenate([rows, columns], axis=1)


def _embed_axis(node: Node, length: int) -> np.ndarray:
    positions = np.arange(1, length + 1)[:, None] / length
    angles = np.fmod(positions * node.get_array("frequencies") + node.get_array("phases"), math.tau)
    # NumPy's sin differs between CPUs; products and sums do not.
    return (angles * np.polyval(_SINE_COEFFICIENTS, angles * angles)).astype(np.float32)
