"""Converts layers to graph nodes.

As for ONNX, the graph is built for a batch of one row. Axis 0 is the batch, or the batch and time axes folded
into one, and no layer may operate along it.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bigquant_spark.errors import BigQuantError, ModelError
from bigquant_spark.graph import Node, TensorType, Weight
from bigquant_spark.importers.common.builder import LayoutBuilder
from bigquant_spark.importers.common.values import Tensor, UnsupportedError
from bigquant_spark.nn.activity import Activity, iterate_tensors
from bigquant_spark.passes.verifier import MAX_NODES, check_type

if TYPE_CHECKING:
    from bigquant_spark.nn.module import Module

MAX_WEIGHT_COUNT = 1 << 30
# Layers that only rearrange tables add no node, so their outputs need a limit of their own.
_MAX_TENSOR_COUNT = 10 * MAX_NODES


class LayerBuilder(LayoutBuilder):
    """The graph builder that `Module.build` receives.

    Attributes:
        current_layer: The innermost layer that is being built.
        id_tensors: The model's input values that index a LookupTable, and so must be integers.
    """

    def __init__(self) -> None:
        super().__init__()
        self.current_layer: Module | None = None
        self.id_tensors: list[Tensor] = []
        self._tensor_count = 0
        self._weight_count = 0

    def add_float_input(self, name: str, row_shape: Sequence[Any]) -> Tensor:
        check_type(name, TensorType("float32", tuple(row_shape)), 0)
        rank = len(row_shape) + 1
        return self.from_graph_value(self.add_input(name, "float32", tuple(row_shape)), range(1, rank), rank)

    def add_layer(self, layer: Module, x: Activity) -> Activity:
        """Builds `layer` on the input `x`, and returns its output.

        Raises:
            ModelError: If the layer cannot take `x`. The message names the layer.
        """
        parent = self.current_layer
        parent_source_name = self.source_name
        inherited_name = parent.name if parent is not None else ""
        class_name = type(layer).__name__
        self.current_layer = layer
        self.source_name = layer.name or inherited_name or layer.default_node_name
        try:
            y = layer.build(self, x)
            for _ in iterate_tensors(y):
                self._tensor_count += 1
                if self._tensor_count > _MAX_TENSOR_COUNT or len(self._nodes) > MAX_NODES:
                    raise ValueError(f"the model exceeds {MAX_NODES:,} layers")
            return y
        except BigQuantError:
            raise
        except (
            UnsupportedError,
            ArithmeticError,
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
        ) as error:
            description = f"rows of shape {x.shape[1:]}" if isinstance(x, Tensor) else f"a table of {len(x)}"
            label = f"{class_name} {layer.name!r}" if layer.name else class_name
            raise ModelError(f"Layer {label} cannot take {description}: {error}.") from error
        finally:
            self.current_layer = parent
            self.source_name = parent_source_name

    def add_multi_output_node(
        self,
        op: str,
        inputs: tuple[str, ...],
        output_count: int,
        name: str = "",
        weights: Mapping[str, Weight | None] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> tuple[str, ...]:
        outputs = super().add_multi_output_node(op, inputs, output_count, name, weights, attrs)
        node = self._nodes[-1]
        self._weight_count += sum(weight.size for weight in node.weights.values())
        if self._weight_count > MAX_WEIGHT_COUNT:
            raise ValueError(f"the model exceeds {MAX_WEIGHT_COUNT:,} weights")
        self._finalize_node(node, weights or {})
        return outputs

    def _finalize_node(self, node: Node, source_weights: Mapping[str, Any]) -> None:
        """Copies the weights, since the user may modify the layer's arrays after the import.

        `source_weights` are the node's weights before their conversion to float32.
        """
        node.weights |= {key: w.copy() for key, w in node.weights.items() if isinstance(w, np.ndarray)}
