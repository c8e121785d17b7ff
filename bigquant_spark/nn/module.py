"""The base class of all layers."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Self

import numpy as np

from bigquant_spark.importers.common.runner import run_importer
from bigquant_spark.model import QuantizedModel
from bigquant_spark.native import QuantParams
from bigquant_spark.nn.activity import (
    Activity,
    PartialShape,
    convert_to_activity,
    iterate_tensors,
    map_tensors,
)
from bigquant_spark.nn.autograd.tape import Tape
from bigquant_spark.nn.builder import LayerBuilder
from bigquant_spark.nn.conversion import import_layer
from bigquant_spark.quantization.config import DEFAULT_TOLERANCE

_PARAMETER_NAMES = ("weight", "bias", "input_weight", "hidden_weight", "hidden_bias")
_STATE_NAMES = ("output", "grad_input", *(f"grad_{name}" for name in _PARAMETER_NAMES))


@dataclass(eq=False, repr=False)
class Module:
    """A layer. `forward` and `backward` run it in NumPy, and `quantize` converts it to a model.

    A subclass defines its computation once, as the graph nodes that `build` adds. Axis 0 of a tensor is the
    batch. A table is a list of tensors.

    Args:
        name: The layer's name in error messages and in a model's graph.

    Attributes:
        output: The result of the last `forward`.
        grad_input: The result of the last `backward`.
        known_shapes: The row shape of each input, from the last `forward` or from a BigDL file.
    """

    _: KW_ONLY
    name: str = ""
    output: Any = field(default=None, init=False)
    grad_input: Any = field(default=None, init=False)
    known_shapes: list[PartialShape] | None = field(default=None, init=False)

    def __call__(self, *inputs: Any) -> Any:
        """On Nodes, returns this layer's Node for a Graph. On arrays, calls `forward`."""
        if all(isinstance(x, Node) for x in inputs):
            return Node(self, inputs)
        return self.forward(inputs[0] if len(inputs) == 1 else list(inputs))

    def __repr__(self) -> str:
        names = [attribute.name for attribute in fields(self) if not attribute.kw_only]
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def forward(self, x: Any) -> Any:
        """Computes the output.

        Args:
            x: An array or a table of arrays. A single vector or image may omit the batch axis.

        Returns:
            The output, in float64 if an input is float64, and otherwise in float32.
        """
        x = convert_to_activity(x)
        is_unbatched = self._is_unbatched(x)
        if is_unbatched:
            x = _add_batch_axis(x)
        y = Tape(self, x).get_output()
        self.known_shapes = [array.shape[1:] for array in iterate_tensors(x)]
        self.output = _remove_batch_axis(y) if is_unbatched else y
        return self.output

    def backward(self, x: Any, grad_output: Any) -> Any:
        """Computes the gradients.

        The gradient of each parameter, summed over the batch, is stored in the layer that owns the parameter:
        that of `weight` in `grad_weight`, and so on.

        Args:
            x: The input, as for `forward`.
            grad_output: The gradient of the output, in the output's shape.

        Returns:
            The gradient of `x`.
        """
        x = convert_to_activity(x)
        grad_output = convert_to_activity(grad_output)
        is_unbatched = self._is_unbatched(x)
        if is_unbatched:
            x = _add_batch_axis(x)
            grad_output = _add_batch_axis(grad_output)
        grad_input, parameter_gradients = Tape(self, x).backward(grad_output)
        for layer in self.walk():
            for name in _PARAMETER_NAMES:
                parameter = getattr(layer, name, None)
                if isinstance(parameter, np.ndarray):
                    gradient = parameter_gradients.get((id(layer), name))
                    setattr(layer, f"grad_{name}", np.zeros_like(parameter) if gradient is None else gradient)
        self.grad_input = _remove_batch_axis(grad_input) if is_unbatched else grad_input
        return self.grad_input

    def output_shape(self, input_shape: Any) -> Any:
        """Returns the output's shape, or a list of shapes for a table.

        Args:
            input_shape: The input's shape with its batch axis, or a list of such shapes.
        """
        is_table = isinstance(input_shape[0], list | tuple)
        shapes = input_shape if is_table else [input_shape]
        builder = LayerBuilder()
        inputs = [builder.add_float_input(f"input {index}", shape[1:]) for index, shape in enumerate(shapes)]
        y = builder.add_layer(self, inputs if is_table else inputs[0])
        batch_size = shapes[0][0]
        return map_tensors(lambda tensor: (batch_size * tensor.shape[0], *tensor.shape[1:]), y)

    def quantize(
        self,
        calibration: Any = None,
        *,
        tolerance: float = DEFAULT_TOLERANCE,
        params: QuantParams = QuantParams(),  # noqa: B008
        **options: Any,
    ) -> QuantizedModel:
        """Converts the layer to a quantized model, as `bigquant_spark.quantize` does.

        Args:
            calibration: Sample input rows, or None.
            tolerance: The maximum error against the float model.
            params: The quantization parameters.
            **options: The import options in docs/bigdl.md. `input_shape` defaults to `known_shapes`.
        """
        from bigquant_spark.quantization.quantizer import quantize_model  # slow, and only needed here

        with run_importer(import_layer, self, options, calibration) as float_model:
            return quantize_model(float_model, calibration, tolerance=tolerance, params=params)

    def walk(self) -> Iterator[Module]:
        """Yields this layer and all the layers within it, depth first."""
        yield self
        for child in self.children:
            yield from child.walk()

    def clear_state(self) -> Self:
        """Deletes the outputs and gradients that this layer and the layers within it store."""
        for layer in self.walk():
            for name in _STATE_NAMES:
                vars(layer).pop(name, None)
        return self

    def _is_unbatched(self, x: Activity) -> bool:
        shapes = self.infer_input_shapes([])
        if () in shapes or ("ids",) in shapes:  # a vector of ids is a batch
            return False
        is_image = len(shapes) == 1 and "height" in shapes[0]
        row_rank = len(shapes[0]) if is_image else 1
        return all(array.ndim == row_rank for array in iterate_tensors(x))

    # Subclasses override the members below.

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        """Adds the layer's nodes to `builder`, and returns its output for the symbolic input `x`.

        Raises:
            ValueError: If the layer cannot take `x`. The builder adds the layer's name to the message.
        """
        raise NotImplementedError

    @property
    def children(self) -> Sequence[Module]:
        return ()

    @property
    def default_node_name(self) -> str:
        """The name of an unnamed layer's nodes. It is saved, so it is part of a model's `content_hash`."""
        return type(self).__name__

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        """Returns what is known of each input's row shape, from what is known of the outputs'.

        An empty list means that nothing is known.
        """
        return []

    def get_input_names(self) -> list[str]:
        """Returns the names of the entries of the input table, if the layer declares any."""
        return []

    def get_output_names(self) -> list[str]:
        """Returns the names of the entries of the output table, if the layer declares any."""
        return []

    def map_gradients(self, op: str, weight_gradients: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Converts the weight gradients of an `op` node that this layer built to gradients by parameter name."""
        return weight_gradients


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One use of a layer in a Graph, which calling the layer on other nodes creates.

    Args:
        layer: The layer.
        inputs: The nodes whose outputs it takes. Several form a table.
    """

    layer: Module
    inputs: tuple[Node, ...] = ()


def _add_batch_axis(x: Activity) -> Activity:
    return map_tensors(lambda array: array[None], x)


def _remove_batch_axis(x: Activity) -> Activity:
    return map_tensors(lambda array: array[0], x)
