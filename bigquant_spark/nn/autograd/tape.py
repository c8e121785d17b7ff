"""Evaluates a layer's nodes in NumPy as they are built, and records them for backpropagation."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.graph import Node
from bigquant_spark.importers.common.values import Tensor
from bigquant_spark.nn.activity import Activity, iterate_tensors, map_tensors
from bigquant_spark.nn.autograd.rules import GRADIENT_RULES, GradientRule, Gradients
from bigquant_spark.nn.builder import LayerBuilder
from bigquant_spark.ops import evaluate_node

if TYPE_CHECKING:
    from bigquant_spark.nn.module import Module


class _Record(NamedTuple):
    node: Node
    layer: Any  # the Module that built the node
    rule: GradientRule


class Tape(LayerBuilder):
    """One forward pass, in float64 if an input is float64, and otherwise in float32.

    Args:
        layer: The layer to run.
        x: Its input, with a batch axis.

    Raises:
        InputError: If an input is empty, the batch sizes differ, or an id is invalid.
    """

    def __init__(self, layer: Module, x: Activity) -> None:
        super().__init__()
        arrays = list(iterate_tensors(x))
        shapes = [array.shape for array in arrays]
        if not all(array.size for array in arrays):
            raise InputError(f"An input is empty: the shapes are {shapes}.")
        if len({len(array) for array in arrays}) > 1:
            raise InputError(f"The inputs differ in batch size: the shapes are {shapes}.")
        self._batch_size = len(arrays[0])
        self._dtype = np.float64 if any(array.dtype == np.float64 for array in arrays) else np.float32
        self._arrays: dict[str, np.ndarray] = {}
        self._records: list[_Record] = []
        self._input_activity = map_tensors(self._add_array_input, x)
        self._output_activity = self.add_layer(layer, self._input_activity)
        if not all(self._arrays[check.value].all() for check in self.validity_checks):
            raise InputError("An id is below the first_id of its LookupTable, and so outside the table.")
        for ids in self.id_tensors:
            fractions = self._arrays[ids.value][self._arrays[ids.value] % 1 != 0]
            if fractions.size:
                raise InputError(f"The id {fractions[0]} for a LookupTable is not an integer.")

    def get_output(self) -> Activity:
        return map_tensors(
            lambda y: self._arrays[y.value].reshape(self._get_batch_shape(y)), self._output_activity
        )

    def backward(self, grad_output: Activity) -> tuple[Activity, dict[tuple[int, str], np.ndarray]]:
        """Returns the gradient of the input, and that of each parameter by (id(layer), parameter name)."""
        actual_shape = map_tensors(np.shape, grad_output)
        expected_shape = map_tensors(self._get_batch_shape, self._output_activity)
        if actual_shape != expected_shape:
            raise InputError(f"grad_output has shape {actual_shape}, but the output has {expected_shape}.")
        value_gradients: dict[str, np.ndarray] = {}
        parameter_gradients: dict[tuple[int, str], np.ndarray] = {}

        def accumulate_gradient(totals: dict[Any, np.ndarray], key: Any, gradient: np.ndarray) -> None:
            totals[key] = np.asarray(totals.get(key, 0) + gradient, self._dtype)

        for y, gradient in zip(
            iterate_tensors(self._output_activity), iterate_tensors(grad_output), strict=True
        ):
            accumulate_gradient(value_gradients, y.value, gradient.reshape(self._arrays[y.value].shape))
        for node, layer, rule in reversed(self._records):
            if node.output not in value_gradients:
                continue
            arrays = [self._arrays[value] for value in (node.output, *node.inputs)]
            input_gradients, weight_gradients = rule(node, value_gradients.pop(node.output), *arrays)
            for value, gradient in zip(node.inputs, input_gradients, strict=True):
                accumulate_gradient(value_gradients, value, gradient)
            if not weight_gradients:
                continue
            for name, gradient in layer.map_gradients(node.op, weight_gradients).items():
                parameter = getattr(layer, name, None)
                if isinstance(parameter, np.ndarray):
                    accumulate_gradient(
                        parameter_gradients, (id(layer), name), gradient.reshape(parameter.shape)
                    )

        def get_input_gradient(x: Tensor) -> np.ndarray:
            shape = self._get_batch_shape(x)
            if x.value in value_gradients:
                return value_gradients[x.value].reshape(shape)
            return np.zeros(shape, self._dtype)

        return map_tensors(get_input_gradient, self._input_activity), parameter_gradients

    def apply_custom_function(
        self,
        x: Tensor,
        forward: Callable[[np.ndarray], np.ndarray],
        backward: Callable[[np.ndarray, np.ndarray], np.ndarray],
    ) -> Tensor:
        """Records an element-wise function that is not an operator.

        Args:
            x: The input.
            forward: Maps the input array to the output.
            backward: Maps the input array and the output's gradient to the input's gradient.
        """

        def backpropagate_custom(node: Node, dy: np.ndarray, y: np.ndarray, array: np.ndarray) -> Gradients:
            return [backward(array, dy)], {}

        name = f"custom {len(self._records)}"
        self.types[name] = self.types[x.value]
        self._arrays[name] = forward(self._arrays[x.value])
        node = Node("custom", name, (x.value,), (name,))
        self._records.append(_Record(node, self.current_layer, backpropagate_custom))
        return Tensor(name, x.shape, x.dtype)

    def _add_array_input(self, array: np.ndarray) -> Tensor:
        name = f"input {len(self._inputs)}"
        self._arrays[name] = array.astype(self._dtype, copy=False)
        return self.add_float_input(name, array.shape[1:])

    def _finalize_node(self, node: Node, source_weights: Mapping[str, Any]) -> None:
        """Evaluates the node, with its weights in the tape's precision."""
        node.weights |= {
            key: np.asarray(source_weights[key], self._dtype)
            for key, weight in node.weights.items()
            if isinstance(weight, np.ndarray) and weight.dtype.kind == "f"
        }
        inputs = [self._arrays[value] for value in node.inputs]
        if node.op == "embedding":
            ids = inputs[0]
            invalid_ids = ids[(ids < 0) | (ids >= len(source_weights["weight"]))]
            if invalid_ids.size:
                raise InputError(f"The id {invalid_ids[0]} is outside its LookupTable.")
        self._arrays.update(zip(node.outputs, evaluate_node(node, inputs), strict=True))
        self._records.append(_Record(node, self.current_layer, GRADIENT_RULES[node.op]))

    def _get_batch_shape(self, x: Tensor) -> tuple[int, ...]:
        return self._batch_size * x.shape[0], *x.shape[1:]
