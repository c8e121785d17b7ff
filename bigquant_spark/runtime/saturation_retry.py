"""The saturation check, and its retry with dynamic quantization.

Static quantization keeps activations in u8 between layers, but clips a row that exceeds the calibrated range.
For parameters with `has_saturation_check`, the plan flags each row that reaches an end of the range, and the
`Session` scores those rows again on the graph that `convert_to_dynamic_quantization` returns.
"""

import dataclasses
from typing import TypeGuard

from bigquant_spark.graph import Graph
from bigquant_spark.native import NativeMemory, StaticQuantParams
from bigquant_spark.native.steps import Extent, Pointer, RowStatusParams, Step


class SaturationCheckStep(Step):
    kernel = "saturation_check"
    source: Pointer
    row_size: int
    min_valid: int
    max_valid: int
    status: RowStatusParams


def needs_saturation_check(qparams: StaticQuantParams | None) -> TypeGuard[StaticQuantParams]:
    """Returns whether a value that is quantized with `qparams`, or is float for None, must be checked."""
    return qparams is not None and qparams.has_saturation_check


def is_nan_detected_as_saturation(qparams: StaticQuantParams) -> bool:
    """NaN quantizes to 0, which the check flags unless it is the zero point. The retry then preserves the NaN."""
    return qparams.has_saturation_check and qparams.zero_point > 0


def build_saturation_check(
    source: NativeMemory, row_size: int, zero_point: int, qmax: int, status: RowStatusParams
) -> SaturationCheckStep:
    """Builds the step that flags each row of u8 values that contains `qmax`, or a 0 that is not the zero point.

    Args:
        source: The quantized values.
        row_size: The elements in a row.
        zero_point: The zero point of `source`.
        qmax: The largest quantized value.
        status: The flag to set.
    """
    return SaturationCheckStep(
        extent=Extent(),
        source=source,
        row_size=row_size,
        min_valid=min(zero_point, 1),
        max_valid=qmax - 1,
        status=status,
    )


def convert_to_dynamic_quantization(graph: Graph) -> Graph:
    """Returns `graph` without the static parameters that have a saturation check. It shares the nodes."""
    static_qparams = {
        value: qparams for value, qparams in graph.static_qparams.items() if not qparams.has_saturation_check
    }
    return dataclasses.replace(graph, static_qparams=static_qparams)
