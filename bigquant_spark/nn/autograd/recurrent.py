"""Backpropagation through time for the `recurrent` operator, whose gates are in ONNX's order.

Arrays are [batch, time, features]. `d<name>` is the gradient of `<name>`, and `gates` are pre-activations.
"""

import numpy as np

from bigquant_spark.graph import Node
from bigquant_spark.ops.activations import ACTIVATION_FUNCTIONS

type Array = np.ndarray

_sigmoid = ACTIVATION_FUNCTIONS["sigmoid"]


def backpropagate_recurrent(
    node: Node, dy: Array, y: Array, x: Array
) -> tuple[list[Array], dict[str, Array]]:
    """The gradient rule. `x` is the projected input, and `y` holds the hidden state after each step."""
    weight = node.get_array("weight")
    gate_count = len(weight) // y.shape[2]
    previous_states = np.concatenate([np.zeros_like(y[:, :1]), y[:, :-1]], axis=1)
    gates = x + previous_states @ weight.T + node.weights.get("bias", 0)
    gate_inputs = [previous_states] * gate_count
    if node.attrs["cell"] == "gru":
        # The candidate reads the state after the reset gate.
        _, reset, candidate = np.split(gates, 3, axis=2)
        gate_inputs[2] = _sigmoid(reset) * previous_states
        candidate += (gate_inputs[2] - previous_states) @ np.split(weight, 3)[2].T  # a view of `gates`
        dgates = _backpropagate_gru(dy, gates, previous_states, weight)
    elif node.attrs["cell"] == "lstm":
        dgates = _backpropagate_lstm(dy, gates, weight)
    else:
        derivative = y > 0 if node.attrs["cell_activation"] == "relu" else 1 - y * y
        dgates = _backpropagate_rnn(dy, derivative, weight)
    dweight = np.concatenate(
        [
            np.tensordot(dgate, gate_input, ((0, 1), (0, 1)))
            for dgate, gate_input in zip(np.split(dgates, gate_count, axis=2), gate_inputs, strict=True)
        ]
    )
    return [dgates], {"weight": dweight, "bias": dgates.sum(axis=(0, 1))}


def _backpropagate_rnn(dy: Array, activation_derivative: Array, weight: Array) -> Array:
    dgates = np.empty_like(dy)
    dh_next = 0
    for t in reversed(range(dy.shape[1])):
        dgates[:, t] = (dy[:, t] + dh_next) * activation_derivative[:, t]
        dh_next = dgates[:, t] @ weight
    return dgates


def _backpropagate_lstm(dy: Array, gates: Array, weight: Array) -> Array:
    input_gate, output_gate, forget_gate, _ = np.split(_sigmoid(gates), 4, axis=2)
    candidate = np.tanh(np.split(gates, 4, axis=2)[3])
    cell_states = [np.zeros_like(dy[:, 0])]
    for t in range(dy.shape[1]):
        cell_states.append(forget_gate[:, t] * cell_states[t] + input_gate[:, t] * candidate[:, t])
    dgates = np.empty_like(gates)
    dh_next = 0
    dc = 0
    for t in reversed(range(dy.shape[1])):
        i, o, f, g = (gate[:, t] for gate in (input_gate, output_gate, forget_gate, candidate))
        tanh_c = np.tanh(cell_states[t + 1])
        dh = dy[:, t] + dh_next
        dc = dc + dh * o * (1 - tanh_c * tanh_c)
        dgates[:, t] = np.hstack(
            [
                dc * g * i * (1 - i),
                dh * tanh_c * o * (1 - o),
                dc * cell_states[t] * f * (1 - f),
                dc * i * (1 - g * g),
            ]
        )
        dh_next = dgates[:, t] @ weight
        dc = dc * f
    return dgates


def _backpropagate_gru(dy: Array, gates: Array, previous_states: Array, weight: Array) -> Array:
    update_gate, reset_gate, _ = np.split(_sigmoid(gates), 3, axis=2)
    candidate = np.tanh(np.split(gates, 3, axis=2)[2])
    update_reset_weight, candidate_weight = np.split(weight, [2 * dy.shape[2]])
    dgates = np.empty_like(gates)
    dh_next = 0
    for t in reversed(range(dy.shape[1])):
        z, r, n, h = (array[:, t] for array in (update_gate, reset_gate, candidate, previous_states))
        dh = dy[:, t] + dh_next
        dcandidate = dh * (1 - z) * (1 - n * n)
        dreset_state = dcandidate @ candidate_weight
        dupdate_reset = np.hstack([dh * (h - n) * z * (1 - z), dreset_state * h * r * (1 - r)])
        dgates[:, t] = np.hstack([dupdate_reset, dcandidate])
        dh_next = dh * z + dreset_state * r + dupdate_reset @ update_reset_weight
    return dgates
