"""The operators: one module for each family, with shape rules, NumPy definitions, traits and lowerings."""

import importlib
import pkgutil

from bigquant_spark.ops.base import OPERATORS, DataMovement, Operator, evaluate_node, get_operator
from bigquant_spark.ops.builder import GraphBuilder, infer_node_types, infer_types
from bigquant_spark.ops.lowering import Lowering

# Importing a module registers its operators, so a new module needs no entry here.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = [
    "OPERATORS",
    "DataMovement",
    "GraphBuilder",
    "Lowering",
    "Operator",
    "evaluate_node",
    "get_operator",
    "infer_node_types",
    "infer_types",
]
