"""Linear layers."""

from typing import Any

import numpy as np

from bigquant_spark.importers.common.builder import LayoutBuilder
from bigquant_spark.importers.common.values import Tensor, Value, get_layout_ending_in, require_constant


def apply_linear(builder: LayoutBuilder, x: Value, axis: int, weight: np.ndarray, bias: Any = None) -> Tensor:
    """Multiplies `axis` of `x` by a `weight` of shape [outputs, inputs], and adds a constant `bias`."""
    weights = {"weight": weight, "bias": None if bias is None else require_constant(bias)}
    return builder.apply_op("linear", x, get_layout_ending_in(x.shape, axis % len(x.shape)), weights=weights)
