"""One view of the weights of dense layers: linear layers and convolutions."""

import numpy as np

from bigquant_spark.graph import Node
from bigquant_spark.ops import get_operator


def is_dense(node: Node) -> bool:
    return get_operator(node).is_dense


def get_grouped_weight(node: Node) -> np.ndarray:
    """Returns a dense layer's float weight as [groups, outputs per group, kernel taps, input channels per group]."""
    weight = node.get_array("weight")
    group_count = node.attrs.get("groups", 1)
    return weight.reshape(group_count, len(weight) // group_count, -1, weight.shape[-1])


def compute_constant_response(grouped_weight: np.ndarray, channel_values: np.ndarray) -> np.ndarray:
    """Returns each output of `grouped_weight` for an input that has `channel_values` at every position."""
    grouped_values = channel_values.reshape(len(grouped_weight), -1)
    return np.einsum("gotc,gc->go", grouped_weight, grouped_values, dtype=np.float64).ravel()
