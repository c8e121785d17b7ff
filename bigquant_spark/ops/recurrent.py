"""Recurrent layers: RNN, GRU and LSTM."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.native import (
    Desc,
    LinearDataParams,
    LinearWeightParams,
    Precision,
    QuantParams,
    TensorBuffer,
    kernel_set,
)
from bigquant_spark.native.gemm_lowering import OutputStage, build_gemm_step, build_input_step
from bigquant_spark.native.steps import Extent, GemmStep, Pointer, QuantizeInputStep, Step
from bigquant_spark.ops.activations import apply_activation
from bigquant_spark.ops.base import REQUIRED, register_operator
from bigquant_spark.ops.dense import WeightedOperator
from bigquant_spark.ops.lowering import Lowering
from bigquant_spark.ops.validation import require_choice, require_condition, require_floats, require_integer

_GATE_COUNTS = {"rnn": 1, "gru": 3, "lstm": 4}
_FLOAT32_BYTES = 4


class RecurrentStep(Step):
    kernel = "recurrent"
    cell: int
    is_reversed: bool
    linear_before_reset: bool
    uses_relu: bool
    sequence_length: int
    hidden_size: int
    projected_input: Pointer
    initial_hidden_state: Pointer
    initial_cell_state: Pointer
    lengths: Pointer
    output_sequence: Pointer
    hidden_state: Pointer
    cell_state: Pointer
    quantize_input: QuantizeInputStep
    gemm: GemmStep

    def get_precision(self) -> Precision:
        return self.gemm.get_precision()


def _split_inputs[T](node: Node, inputs: Sequence[T]) -> tuple[T, list[T], T | None]:
    """Returns the projected input, the initial states and the lengths."""
    projected, *others = inputs
    lengths = others.pop() if node.attrs.get("has_lengths") else None
    return projected, others, lengths


@register_operator("recurrent")
class Recurrent(WeightedOperator):
    """One direction of an RNN, GRU or LSTM, with ONNX's equations and gate order.

    The first input is already projected: [time, gates * hidden]. The initial hidden state, and an LSTM's initial
    cell state, may follow. The weight [gates * hidden, hidden] and the optional bias apply to the hidden state.
    The outputs are the sequence of hidden states, the final hidden state, and an LSTM's final cell state.

    With the optional attribute `has_lengths`, the last input is each row's sequence length, as an int32 scalar.
    The time steps from that length on leave the state unchanged, and output zeros.
    """

    attrs: ClassVar[dict[str, Any]] = {
        "cell": REQUIRED,
        "reverse": False,
        "linear_before_reset": False,
        "cell_activation": "tanh",
        "row_bits": 8,
    }
    optional_attrs = frozenset({"has_lengths"})
    max_inputs = 4
    min_rows = 48  # a time step multiplies only one vector for each row
    outputs_features = True
    weight_rank = 2

    def get_weight_params(self, node: Node, quant: QuantParams) -> LinearWeightParams:
        gates_size, hidden_size = node.weights["weight"].shape
        return LinearWeightParams(gates_size, hidden_size, quant)

    def infer_output_types(self, node: Node, *inputs: TensorType) -> tuple[TensorType, ...]:
        x, initial_states, lengths = _split_inputs(node, inputs)
        require_condition(
            lengths is None or lengths == TensorType("int32", ()),
            node,
            f"with has_lengths, the last input must be an int32 scalar, not {lengths}",
        )
        require_floats(node, x)
        require_choice(node, "cell", _GATE_COUNTS)
        cell = node.attrs["cell"]
        require_choice(node, "cell_activation", ("tanh", "relu") if cell == "rnn" else ("tanh",))
        require_integer(node, "row_bits", 1, 8)
        weight_shape = self.require_weights(node)
        hidden_size = weight_shape[1]
        gates_size = _GATE_COUNTS[cell] * hidden_size
        require_condition(
            weight_shape[0] == gates_size,
            node,
            f"with cell={cell!r}, weight 'weight' must have shape {(gates_size, hidden_size)}, not {weight_shape}",
        )
        require_condition(
            len(x.shape) == 2 and not x.is_ragged and x.shape[1] == gates_size,
            node,
            f"the input must be [a fixed number of time steps, {gates_size}], not {x}",
        )
        states = [TensorType("float32", (hidden_size,))] * (2 if cell == "lstm" else 1)
        require_condition(
            initial_states == states[: len(initial_states)],
            node,
            f"with cell={cell!r}, the initial states must be at most {len(states)} of {states[0]}, "
            f"not {', '.join(map(str, initial_states))}",
        )
        return TensorType("float32", (x.shape[0], hidden_size)), *states

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> tuple[np.ndarray, ...]:
        projected, initial_states, lengths = _split_inputs(node, inputs)
        row_count, sequence_length, _ = projected.shape
        cell = node.attrs["cell"]
        weight = node.get_array("weight")
        bias = node.get_array("bias") if "bias" in node.weights else 0
        hidden_size = weight.shape[1]
        zeros = np.zeros((row_count, hidden_size), projected.dtype)
        hidden_state, cell_state = (*initial_states, zeros, zeros)[:2]
        sequence = np.empty((row_count, sequence_length, hidden_size), projected.dtype)

        def split_gates(values: np.ndarray) -> list[np.ndarray]:
            return np.split(values, _GATE_COUNTS[cell], axis=1)

        time_steps = range(sequence_length)
        for time in reversed(time_steps) if node.attrs["reverse"] else time_steps:
            x = projected[:, time]
            previous_states = (hidden_state, cell_state)
            recurrence = hidden_state @ weight.T + bias
            gates = split_gates(apply_activation(x + recurrence, ("sigmoid",)))
            if cell == "lstm":
                input_gate, output_gate, forget_gate, _ = gates
                cell_state = forget_gate * cell_state + input_gate * np.tanh(split_gates(x + recurrence)[3])
                hidden_state = output_gate * np.tanh(cell_state)
            elif cell == "gru":
                update_gate, reset_gate, _ = gates
                if node.attrs["linear_before_reset"]:
                    reset_recurrence = reset_gate * split_gates(recurrence)[2]
                else:
                    reset_recurrence = split_gates((reset_gate * hidden_state) @ weight.T + bias)[2]
                candidate = np.tanh(split_gates(x)[2] + reset_recurrence)
                hidden_state = (1 - update_gate) * candidate + update_gate * hidden_state
            else:
                hidden_state = apply_activation(x + recurrence, (node.attrs["cell_activation"],))
            sequence[:, time] = hidden_state
            if lengths is not None:
                is_padding = time >= lengths
                sequence[is_padding, time] = 0
                hidden_state, cell_state = np.where(
                    is_padding[:, None], previous_states, (hidden_state, cell_state)
                )
        return (sequence, hidden_state, cell_state)[: len(node.outputs)]

    def lower(self, node: Node, plan: Lowering) -> None:
        sequence_length, gates_size = plan.get_type(node.inputs[0]).shape
        hidden_size = plan.get_type(node.output).shape[1]
        row_count = plan.get_capacity(node.output)
        weight = self.get_packed_weight(node, plan)
        projected, initial_states, lengths = _split_inputs(node, list(map(plan.read_floats, node.inputs)))
        initial_hidden_state, initial_cell_state = (*initial_states, None, None)[:2]
        gemm_input, gemm_output, state_scratch = (
            plan.allocate_temporary(row_count * size * _FLOAT32_BYTES)
            for size in (hidden_size, gates_size, hidden_size)
        )
        sequence, hidden_state, *cell_states = map(plan.allocate_buffer, node.outputs)
        state_params = LinearDataParams(row_count, hidden_size, plan.quant_params, node.attrs["row_bits"])
        data = plan.own_resource(Desc.get(state_params, precision=weight.precision))
        # If the initial state is zero, every other state is in the output sequence, whose range thus covers it.
        qparams = None
        if weight.precision == "int8" and not initial_states:
            qparams = plan.get_static_qparams(node.output)
        stage = OutputStage(TensorBuffer(gemm_output), self.get_bias(node))
        plan.emit_step(
            RecurrentStep(
                extent=Extent(),
                cell=kernel_set().module.RECURRENT_CELLS[node.attrs["cell"]],
                is_reversed=node.attrs["reverse"],
                linear_before_reset=node.attrs["linear_before_reset"],
                uses_relu=node.attrs["cell_activation"] == "relu",
                sequence_length=sequence_length,
                hidden_size=hidden_size,
                projected_input=projected,
                initial_hidden_state=initial_hidden_state,
                initial_cell_state=initial_cell_state,
                lengths=lengths,
                output_sequence=sequence,
                hidden_state=hidden_state,
                cell_state=cell_states[0] if cell_states else state_scratch,
                quantize_input=build_input_step(data, TensorBuffer(gemm_input), Extent(), qparams),
                gemm=build_gemm_step(data, qparams, weight, stage, Extent(), plan.add_constant),
            )
        )
        if qparams:  # quantizing the output sequence runs the saturation check on every state
            sequence_params = LinearDataParams(row_count * sequence_length, hidden_size, plan.quant_params)
            plan.load_gemm_input(node.output, sequence_params, "int8")
