"""Recurrent layers. Each maps [batch, time, features] to the hidden state after every step, starting from zeros."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import numpy as np

from bigquant_spark.importers.common.tensor_ops.indexing import concat_tensors, slice_axis
from bigquant_spark.native.descriptors import StoredWeights
from bigquant_spark.nn.activity import (
    Activity,
    PartialShape,
    require_tensor,
)
from bigquant_spark.nn.builder import LayerBuilder
from bigquant_spark.nn.layers.linear import Linear
from bigquant_spark.nn.layers.parameters import (
    convert_to_matrix_weight,
    initialize_parameter,
    validate_parameter,
)
from bigquant_spark.nn.layers.shapes import Reverse
from bigquant_spark.nn.layers.tables import CAddTable
from bigquant_spark.nn.module import Module


@dataclass(eq=False, repr=False)
class _Recurrent(Module):
    _cell: ClassVar[str]
    # For each gate of the `recurrent` operator, its index in BigDL's order. Each permutation is its own inverse.
    _gate_order: ClassVar[tuple[int, ...]]

    input_size: int
    hidden_size: int
    _: KW_ONLY
    input_weight: Any = None
    hidden_weight: Any = None
    bias: Any = None
    hidden_bias: Any = None

    def __post_init__(self) -> None:
        fan_in = self.hidden_size
        if self.input_weight is None:
            self.bias = initialize_parameter(self.bias, (self._gates_size,), fan_in)
        self.input_weight = initialize_parameter(
            self.input_weight, (self._gates_size, self.input_size), fan_in
        )
        self.hidden_weight = initialize_parameter(
            self.hidden_weight, (self._gates_size, self.hidden_size), fan_in
        )

    @property
    def _gates_size(self) -> int:
        return len(self._gate_order) * self.hidden_size

    @property
    def _cell_activation(self) -> str:
        return "tanh"

    def _permute_gates(self, parameter: Any) -> Any:
        """Converts between BigDL's gate order and the operator's, in either direction."""
        if isinstance(parameter, StoredWeights):
            return StoredWeights(*map(self._permute_gates, parameter))
        return parameter.reshape(len(self._gate_order), -1)[list(self._gate_order)].reshape(parameter.shape)

    def _convert_parameter(self, name: str, *row_shape: int) -> Any:
        parameter = validate_parameter(name, getattr(self, name), (self._gates_size, *row_shape))
        return None if parameter is None else self._permute_gates(parameter)

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        weight = self._convert_parameter("input_weight", self.input_size)
        bias = self._convert_parameter("bias")
        projection = Linear(self.input_size, self._gates_size, bias is not None, weight=weight, bias=bias)
        projected = projection.build(builder, require_tensor(x, rank=3))
        weights = {
            "weight": convert_to_matrix_weight(self._convert_parameter("hidden_weight", self.hidden_size)),
            "bias": self._convert_parameter("hidden_bias"),
        }
        attrs = {"cell": self._cell, "cell_activation": self._cell_activation}
        # All hidden states, the last one, the last cell state.
        output_count = 3 if self._cell == "lstm" else 2
        name = f"{builder.source_name}/steps"
        sequences = []
        for index in range(x.shape[0]):  # several, if an outer time axis is folded into the batch axis
            steps = builder.to_graph_value(slice_axis(builder, projected, 0, range(index, index + 1)), (1, 2))
            states, *_ = builder.add_multi_output_node(
                "recurrent", (steps,), output_count, name, weights, attrs
            )
            sequences.append(builder.from_graph_value(states, (1, 2), 3))
        return concat_tensors(builder, *sequences, axis=0)

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        return [("time", self.input_size)]

    def map_gradients(self, op: str, weight_gradients: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        dweight = self._permute_gates(weight_gradients["weight"])
        dbias = self._permute_gates(weight_gradients["bias"])
        if op == "linear":
            return {"input_weight": dweight, "bias": dbias}
        return {"hidden_weight": dweight, "hidden_bias": dbias}


@dataclass(eq=False, repr=False)
class RNN(_Recurrent):
    """An Elman RNN: `h = activation(input_weight @ x + bias + hidden_weight @ h + hidden_bias)`.

    Args:
        input_size: The number of features in a step.
        hidden_size: The size of the hidden state.
        activation: "tanh" or "relu".
        input_weight: An array of shape [hidden_size, input_size]. Random by default.
        hidden_weight: An array of shape [hidden_size, hidden_size]. Random by default.
        bias: An array of shape [hidden_size]. By default, random if `input_weight` is, and otherwise absent.
        hidden_bias: An array of shape [hidden_size]. Absent by default.
    """

    _cell = "rnn"
    _gate_order = (0,)

    activation: str = "tanh"

    @property
    def _cell_activation(self) -> str:
        return self.activation


class LSTM(_Recurrent):
    """A long short-term memory layer. The gates are in BigDL's order: input, candidate, forget, output.

    Args:
        input_size: The number of features in a step.
        hidden_size: The size of the hidden state.
        input_weight: An array of shape [4 * hidden_size, input_size]. Random by default.
        hidden_weight: An array of shape [4 * hidden_size, hidden_size]. Random by default.
        bias: An array of shape [4 * hidden_size]. By default, random if `input_weight` is, and otherwise absent.
        hidden_bias: An array of shape [4 * hidden_size]. Absent by default.
    """

    _cell = "lstm"
    _gate_order = (0, 3, 2, 1)


class GRU(_Recurrent):
    """A gated recurrent unit. The gates are in BigDL's order: reset, update, candidate.

    The reset gate applies to the state before the candidate's weights.

    Args:
        input_size: The number of features in a step.
        hidden_size: The size of the hidden state.
        input_weight: An array of shape [3 * hidden_size, input_size]. Random by default.
        hidden_weight: An array of shape [3 * hidden_size, hidden_size]. Random by default.
        bias: An array of shape [3 * hidden_size]. By default, random if `input_weight` is, and otherwise absent.
        hidden_bias: An array of shape [3 * hidden_size]. Absent by default.
    """

    _cell = "gru"
    _gate_order = (1, 0, 2)


@dataclass(eq=False, repr=False)
class BiRecurrent(Module):
    """A bidirectional recurrent layer.

    Args:
        forwards: The layer that reads the steps from first to last.
        backwards: The layer that reads them from last to first.
        merge: The layer that combines the table of their outputs. The default adds them.
    """

    forwards: Module
    backwards: Module
    merge: Module = field(default_factory=CAddTable)

    @property
    def children(self) -> Sequence[Module]:
        return self.forwards, self.backwards, self.merge

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        reverse_time = Reverse(axis=1)
        reversed_states = builder.add_layer(self.backwards, reverse_time.build(builder, x))
        backward_states = reverse_time.build(builder, reversed_states)
        forward_states = builder.add_layer(self.forwards, x)
        return builder.add_layer(self.merge, [forward_states, backward_states])

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        return self.forwards.infer_input_shapes([])
