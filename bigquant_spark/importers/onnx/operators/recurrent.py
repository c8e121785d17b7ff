"""RNN, GRU and LSTM."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_binary, apply_elementwise, cast_tensor
from bigquant_spark.importers.common.tensor_ops.indexing import concat_tensors, slice_axis
from bigquant_spark.importers.common.tensor_ops.linear import apply_linear
from bigquant_spark.importers.common.tensor_ops.shapes import reshape_tensor, transpose_tensor
from bigquant_spark.importers.common.values import (
    Tensor,
    UnsupportedError,
    Value,
    format_shape,
    require_constant,
    require_ints,
)
from bigquant_spark.importers.onnx.builder import OnnxBuilder
from bigquant_spark.importers.onnx.registry import register_converter

MAX_SEQUENCES_PER_ROW = 256  # each sequence gets its own node
_DEFAULT_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _select_index(builder: OnnxBuilder, x: Value, axis: int, index: int) -> Value:
    return slice_axis(builder, x, axis, range(index, index + 1))


def _add_recurrence(
    builder: OnnxBuilder,
    projected: Value,
    initial_states: list[Value],
    length: Value | None,
    weights: dict[str, Any],
    attrs: dict[str, Any],
) -> list[Tensor]:
    """Adds one direction of one sequence, and returns its hidden states and its final states.

    `projected` has shape [time, 1, gates * hidden], each initial state [1, 1, hidden], and `length` [1].
    """
    inputs = (
        builder.to_graph_value(projected, (0, 2)),
        *(builder.to_graph_value(state, (2,)) for state in initial_states),
    )
    if length is not None:
        inputs += (builder.to_graph_value(length, ()),)
        attrs = attrs | {"has_lengths": True}
    output_count = 3 if attrs["cell"] == "lstm" else 2
    hidden_states, *final_states = builder.add_multi_output_node(
        "recurrent", inputs, output_count, f"{builder.source_name}/steps", weights, attrs
    )
    return [
        builder.from_graph_value(hidden_states, (0, 3), 4),
        *(builder.from_graph_value(state, (2,), 3) for state in final_states),
    ]


def _parse_cell_activations(op: str, activations: Sequence[str], direction_count: int) -> list[str]:
    """Returns the cell activation of each direction. Only an RNN may differ from the default, with a ReLU."""
    defaults = _DEFAULT_ACTIVATIONS[op]
    names = [name.lower() for name in activations] or defaults * direction_count
    by_direction = [
        names[index * len(defaults) : (index + 1) * len(defaults)] for index in range(direction_count)
    ]
    allowed = [defaults, ["relu"]] if op == "RNN" else [defaults]
    if any(functions not in allowed for functions in by_direction):
        raise UnsupportedError(f"activations={list(activations)} is not supported")
    return [functions[-1] for functions in by_direction]


def _convert_lengths(
    builder: OnnxBuilder, sequence_lens: Value | None, step_count: int, sequence_count: int
) -> Value | None:
    """Returns int32 lengths, or None if every sequence is full. A length out of range makes its row invalid."""
    if sequence_lens is None:
        return None
    if isinstance(sequence_lens, Tensor):
        builder.validity_checks.append(apply_elementwise(builder, "greater_equal", sequence_lens, 0))
        builder.validity_checks.append(apply_elementwise(builder, "less_equal", sequence_lens, step_count))
    else:
        lengths = require_ints(sequence_lens)
        if set(lengths) == {step_count}:
            return None
        if not all(0 <= length <= step_count for length in lengths):
            raise ValueError(f"sequence_lens={lengths} must be from 0 to {step_count}")
    return reshape_tensor(cast_tensor(builder, sequence_lens, np.int32), (sequence_count,))


def _clear_empty_sequences(builder: OnnxBuilder, state: Value, lengths: Value) -> Value:
    """In ONNX Runtime, the final `state` of a sequence of length 0 is zeros, not its initial state."""
    is_nonempty = cast_tensor(builder, apply_elementwise(builder, "greater", lengths, 0), np.float32)
    return apply_binary(builder, "mul", state, reshape_tensor(is_nonempty, (*lengths.shape, 1)))


def _is_zero_state(state: Value | None) -> bool:
    return state is None or (isinstance(state, np.ndarray) and not state.any())


@register_converter(*_DEFAULT_ACTIVATIONS)
def convert_recurrent(
    builder: OnnxBuilder,
    x: Value,
    input_weights: Value,
    recurrent_weights: Value,
    biases: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    input_forget: int = 0,
    linear_before_reset: int = 0,
    layout: int = 0,
) -> tuple[Value, ...]:
    def swap_leading_axes(tensor: Value) -> Value:
        return transpose_tensor(builder, tensor, (1, 0, 2))

    op = builder.node.op
    if direction not in _IS_REVERSED:
        raise ValueError(f"direction={direction!r} must be one of {list(_IS_REVERSED)}")
    if input_forget:
        raise UnsupportedError(f"input_forget={input_forget} must be 0")
    if peepholes is not None and require_constant(peepholes).any():
        raise UnsupportedError("its peephole weights, input P, must be zero")
    direction_count = len(_IS_REVERSED[direction])
    cell_activations = _parse_cell_activations(op, activations, direction_count)

    states = [initial_h, initial_c] if op == "LSTM" else [initial_h]
    if layout:  # batch first
        x = swap_leading_axes(x)
        states = [None if state is None else swap_leading_axes(state) for state in states]
    step_count, sequence_count, _ = x.shape
    if not 0 < sequence_count <= MAX_SEQUENCES_PER_ROW:
        raise UnsupportedError(
            f"its input of shape {format_shape(x.shape)} must have 1 to {MAX_SEQUENCES_PER_ROW} sequences"
        )
    lengths = _convert_lengths(builder, sequence_lens, step_count, sequence_count)
    initial_states: list[Value] = []  # without any, the operator starts from zeros
    if not all(map(_is_zero_state, states)):
        zeros = np.zeros((direction_count, sequence_count, recurrent_weights.shape[-1]), np.float32)
        initial_states = [zeros if state is None else state for state in states]

    outputs_by_direction = []
    for direction_index, is_reversed in enumerate(_IS_REVERSED[direction]):
        input_bias = recurrent_bias = None
        if biases is not None:
            input_bias, recurrent_bias = np.split(require_constant(biases)[direction_index], 2)
        projected = apply_linear(builder, x, 2, require_constant(input_weights)[direction_index], input_bias)
        weights = {"weight": require_constant(recurrent_weights)[direction_index], "bias": recurrent_bias}
        attrs = {
            "cell": op.lower(),
            "reverse": is_reversed,
            "linear_before_reset": bool(linear_before_reset),
            "cell_activation": cell_activations[direction_index],
        }
        outputs_by_sequence = []
        for sequence_index in range(sequence_count):
            sequence = _select_index(builder, projected, 1, sequence_index)
            sequence_states = [
                _select_index(builder, _select_index(builder, state, 0, direction_index), 1, sequence_index)
                for state in initial_states
            ]
            length = None if lengths is None else _select_index(builder, lengths, 0, sequence_index)
            outputs_by_sequence.append(
                _add_recurrence(builder, sequence, sequence_states, length, weights, attrs)
            )
        outputs_by_direction.append(
            [concat_tensors(builder, *parts, axis=-2) for parts in zip(*outputs_by_sequence, strict=True)]
        )
    hidden_states, *final_states = (
        concat_tensors(builder, *parts, axis=-3) for parts in zip(*outputs_by_direction, strict=True)
    )
    if lengths is not None and initial_states:
        final_states = [_clear_empty_sequences(builder, state, lengths) for state in final_states]
    if layout:
        return transpose_tensor(builder, hidden_states, (2, 0, 1, 3)), *map(swap_leading_axes, final_states)
    return hidden_states, *final_states
