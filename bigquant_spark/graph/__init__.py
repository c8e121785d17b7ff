"""The intermediate representation: tensor types, nodes and graphs."""

from bigquant_spark.graph.graph import MIN_INT8_TOKENS, TOKENS, Graph, Node, TensorType, Weight, freeze_attr

__all__ = ["MIN_INT8_TOKENS", "TOKENS", "Graph", "Node", "TensorType", "Weight", "freeze_attr"]
