"""Tensor types, nodes and graphs.

A shape describes one row and has no batch axis, so no graph can mix the rows of a batch. Feature maps are
channels-last. A value is a named tensor that one node produces.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bigquant_spark.native import Precision, QuantizedTensor, QuantParams, StaticQuantParams

# The length of a ragged first axis: each row has its own token count, and a batch is concatenated unpadded.
TOKENS = -1
_TYPICAL_TOKEN_COUNT = 64
# The attribute that makes a node without weights int8, for the rows that have at least that many tokens.
MIN_INT8_TOKENS = "min_int8_tokens"

Weight = np.ndarray | QuantizedTensor


@dataclass(frozen=True)
class TensorType:
    """The type of one row of a value.

    At run time a value is an array [items, *item_shape]. An item is a token if the type is ragged, and
    otherwise a row.

    Attributes:
        dtype: A NumPy dtype name.
        shape: The axis lengths. Only the first may be `TOKENS`.
    """

    dtype: str
    shape: tuple[int, ...]

    @property
    def is_ragged(self) -> bool:
        return self.shape[:1] == (TOKENS,)

    @property
    def item_shape(self) -> tuple[int, ...]:
        """The shape without the token axis."""
        return self.shape[1:] if self.is_ragged else self.shape

    @property
    def item_size(self) -> int:
        """The number of elements in an item."""
        return math.prod(self.item_shape)

    def replace_item_shape(self, item_shape: tuple[int, ...]) -> TensorType:
        """The type with the same dtype and token axis, if any, whose items have `item_shape`."""
        return TensorType(self.dtype, (TOKENS, *item_shape) if self.is_ragged else item_shape)

    def get_max_row_size(self, max_tokens: int) -> int:
        """The number of elements in a row of at most `max_tokens` tokens."""
        return self.item_size * (max_tokens if self.is_ragged else 1)

    def get_max_row_bytes(self, max_tokens: int) -> int:
        """The size in bytes of a row of at most `max_tokens` tokens."""
        return self.get_max_row_size(max_tokens) * np.dtype(self.dtype).itemsize

    def __str__(self) -> str:
        lengths = ("tokens" if length == TOKENS else str(length) for length in self.shape)
        return f"{self.dtype}[{', '.join(lengths)}]"


@dataclass(eq=False)
class Node:
    """One application of an operator, which user-facing text calls a layer. Nodes compare by identity.

    Attributes:
        op: The operator's key in `ops.OPERATORS`.
        name: Unique among the graph's nodes.
        inputs: The names of the values that it consumes.
        outputs: The names of the values that it produces.
        attrs: The operator's attributes: JSON values, with tuples for lists.
        weights: Its constant tensors.
        precision_reason: Why the quantizer chose its precision.
    """

    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Weight] = field(default_factory=dict)
    precision_reason: str = ""

    @property
    def output(self) -> str:
        """The first output."""
        return self.outputs[0]

    @property
    def precision(self) -> Precision:
        """The precision of the weight named "weight". Without one, float32 unless it has `MIN_INT8_TOKENS`."""
        if MIN_INT8_TOKENS in self.attrs:
            return "int8"
        weight = self.weights.get("weight")
        return weight.precision if isinstance(weight, QuantizedTensor) else "float32"

    def get_array(self, key: str) -> np.ndarray:
        """The weight `key` as an array, dequantized if it is quantized."""
        weight = self.weights[key]
        return weight.dequantize() if isinstance(weight, QuantizedTensor) else weight


@dataclass(eq=False)
class Graph:
    """A model's computation.

    Attributes:
        inputs: The type of each input, by name.
        nodes: The nodes in execution order.
        outputs: Maps each user-visible output name to a value.
        max_tokens: The maximum token count of a row, or 0 if no value is ragged. All ragged values have the
            same token count in a row.
        static_qparams: The statically quantized float values. Such a value is stored as u8 if its producer
            can write u8, and is otherwise quantized by the int8 layers that consume it. Those layers quantize
            every other value dynamically.
        quant_params: The largest quantized weight and activation.
    """

    inputs: dict[str, TensorType]
    nodes: list[Node]
    outputs: dict[str, str]
    max_tokens: int = 0
    static_qparams: dict[str, StaticQuantParams] = field(default_factory=dict)
    quant_params: QuantParams = field(default_factory=QuantParams)

    @property
    def has_saturation_checks(self) -> bool:
        return any(qparams.has_saturation_check for qparams in self.static_qparams.values())

    @property
    def typical_token_count(self) -> int:
        """The token count to assume for a row whose length is not known."""
        return min(self.max_tokens, _TYPICAL_TOKEN_COUNT)

    def estimate_item_bytes(self, value: str, tensor_type: TensorType) -> int:
        """The run-time size of one item of `value`, of type `tensor_type`, assuming u8 or float32 storage."""
        element_bytes = 1 if value in self.static_qparams else 4
        return tensor_type.item_size * element_bytes

    def find_producers(self) -> dict[str, Node]:
        """Maps each value, other than the graph's inputs, to the node that produces it."""
        return {value: node for node in self.nodes for value in node.outputs}

    def find_consumers(self) -> defaultdict[str, list[Node]]:
        """Maps each value to the nodes that consume it, in execution order and once for each use."""
        consumers: defaultdict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                consumers[value].append(node)
        return consumers


def freeze_attr(value: Any) -> Any:
    """Converts an attribute to its canonical form, Python scalars and tuples, which JSON round trips keep."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(freeze_attr, value)) if isinstance(value, list | tuple) else value
