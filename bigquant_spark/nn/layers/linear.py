"""The fully connected layer and the embedding table."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_elementwise, cast_tensor
from bigquant_spark.importers.common.tensor_ops.linear import apply_linear
from bigquant_spark.importers.common.values import Tensor, get_layout
from bigquant_spark.nn.activity import (
    Activity,
    PartialShape,
    require_tensor,
)
from bigquant_spark.nn.builder import LayerBuilder
from bigquant_spark.nn.layers.parameters import (
    convert_to_matrix_weight,
    initialize_bias,
    initialize_parameter,
    validate_parameter,
)
from bigquant_spark.nn.module import Module


@dataclass(eq=False, repr=False)
class Linear(Module):
    """Computes `x @ weight.T + bias` over the last axis.

    Args:
        input_size: The number of input features.
        output_size: The number of output features.
        with_bias: Whether the layer has a bias.
        weight: An array of shape [output_size, input_size]. Random by default.
        bias: An array of shape [output_size]. Random by default.
    """

    input_size: int
    output_size: int
    with_bias: bool = True
    _: KW_ONLY
    weight: Any = None
    bias: Any = None

    def __post_init__(self) -> None:
        self.weight = initialize_parameter(self.weight, (self.output_size, self.input_size), self.input_size)
        self.bias = initialize_bias(self.bias, self.with_bias, self.output_size, self.input_size)

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        weight = validate_parameter("weight", self.weight, (self.output_size, self.input_size))
        bias = validate_parameter("bias", self.bias, (self.output_size,))
        row_shape = require_tensor(x).shape[1:]
        if not row_shape or row_shape[-1] != self.input_size:
            raise ValueError(f"expected input_size={self.input_size} features")
        return apply_linear(builder, x, -1, convert_to_matrix_weight(weight), bias)

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        return [(self.input_size,)]


@dataclass(eq=False, repr=False)
class LookupTable(Module):
    """Maps each id to a row of `weight`. An id outside the table makes its input row invalid.

    Args:
        count: The number of ids.
        width: The embedding size.
        first_id: The id of the first row of `weight`. BigDL's ids start at 1.
        weight: An array of shape [count, width]. Random by default.
    """

    count: int
    width: int
    first_id: int = 0
    _: KW_ONLY
    weight: Any = None

    def __post_init__(self) -> None:
        self.weight = initialize_parameter(self.weight, (self.count, self.width), fan_in=1)

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        ids = cast_tensor(builder, require_tensor(x), np.int32)
        table = validate_parameter("weight", self.weight, (self.count, self.width))
        if builder.find_source_inputs(x):  # a computed id is truncated instead, as in BigDL
            builder.id_tensors.append(x)
        if self.first_id:
            builder.validity_checks.append(apply_elementwise(builder, "greater_equal", ids, self.first_id))
            table = np.pad(table, ((self.first_id, 0), (0, 0)))  # so that the ids index the table directly
        id_value = builder.to_graph_value(ids, get_layout(ids.shape))
        embeddings = builder.add_node("embedding", id_value, weights={"weight": table})
        return Tensor(embeddings, (*ids.shape, self.width), np.dtype(np.float32))

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        match output_shapes:
            case [(*id_shape, width)] if width == self.width:
                return [tuple(id_shape)]
            case [(int(flattened_size),)] if self.width:
                return [(flattened_size // self.width,)]
        return [("ids",)]

    def map_gradients(self, op: str, weight_gradients: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"weight": weight_gradients["weight"][self.first_id :]}
