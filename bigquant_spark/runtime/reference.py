"""The float reference: runs a graph in NumPy, by its operators' definitions."""

from collections.abc import Callable

import numpy as np

from bigquant_spark.graph import Graph
from bigquant_spark.graph.analysis import find_dead_values
from bigquant_spark.ops import evaluate_node
from bigquant_spark.runtime.batch import Batch


def evaluate(
    graph: Graph, batch: Batch, observe: Callable[[str, np.ndarray], None] | None = None
) -> dict[str, np.ndarray]:
    """Computes `graph` with dequantized weights and no quantization of activations.

    Args:
        graph: The graph.
        batch: Its inputs.
        observe: Called with the name and the array of every value, the inputs included.

    Returns:
        The outputs by name.
    """
    batch.validate(graph)
    arrays: dict[str, np.ndarray] = {}

    def store_value(value: str, array: np.ndarray) -> None:
        arrays[value] = array
        if observe:
            observe(value, array)

    for name, tensor_type in graph.inputs.items():
        store_value(name, batch.arrays[name].astype(tensor_type.dtype, copy=False))
    for node, dead_values in find_dead_values(graph).items():
        outputs = evaluate_node(node, [arrays[value] for value in node.inputs], batch.token_offsets)
        for value, array in zip(node.outputs, outputs, strict=True):
            store_value(value, array)
        for value in dead_values:
            del arrays[value]
    return {name: arrays[value] for name, value in graph.outputs.items()}
