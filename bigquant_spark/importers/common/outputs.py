"""Marks invalid rows in a graph's outputs."""

import numpy as np

from bigquant_spark.importers.common.builder import LayoutBuilder
from bigquant_spark.ops.validity import SENTINELS


def mask_invalid_rows(builder: LayoutBuilder, outputs: dict[str, str]) -> dict[str, str]:
    """Writes an error sentinel to one output of each row that fails one of `builder.validity_checks`.

    Args:
        builder: The graph under construction.
        outputs: The graph value of each output, by name.

    Returns:
        The new outputs. If no output's dtype has a sentinel, they include a float output named "checked".
    """
    # A float check that is itself an output needs no mask: its NaN is the sentinel.
    checks = [
        check.value
        for check in builder.validity_checks
        if check.dtype == bool or check.value not in outputs.values()
    ]
    if not checks:
        return outputs
    types = builder.types
    maskable = [name for name, value in outputs.items() if types[value].dtype in SENTINELS]
    if maskable:
        name = maskable[0]
        value = outputs[name]
    else:
        name = "checked"
        value = builder.materialize_tensor(np.zeros((), np.float32)).value
    for check in dict.fromkeys(checks):
        ragged = [types[value].is_ragged, types[check].is_ragged]
        value = builder.add_node("guard", value, check, name="guard", ragged=ragged)
    return outputs | {name: value}
