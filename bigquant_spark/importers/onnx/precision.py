"""Decides which of a file's float64 arithmetic stays float64: that on the inputs, where rounding would matter."""

from typing import Any

import numpy as np

from bigquant_spark.graph import Graph
from bigquant_spark.importers.common.builder import LayoutBuilder
from bigquant_spark.importers.common.values import LengthDependentConstant, Tensor
from bigquant_spark.ops import infer_types
from bigquant_spark.passes.centering import find_cancelling_affines

# The ONNX operators whose converters accept float64 tensors. The inputs of any other are rounded to float32.
_FLOAT64_OPS = frozenset(
    """
    Abs Add BatchNormalization Ceil Clip Concat Cos Div Equal Flatten Floor Gather Greater GreaterOrEqual IsNaN
    Less LessOrEqual Log Log1p Max Min Mod Mul Neg Reshape Round Sin Slice Split Sqrt Squeeze Sub Sum Tan
    Transpose Unsqueeze Where ai.onnx.ml.ArrayFeatureExtractor ai.onnx.ml.Binarizer ai.onnx.ml.Imputer
    ai.onnx.ml.FeatureVectorizer ai.onnx.ml.OneHotEncoder ai.onnx.ml.Scaler
    """.split()  # noqa: SIM905
)
# These also accept float64 constants when no input is a float64 tensor.
_DTYPE_AGNOSTIC_OPS = ("Cast", "CastLike", "Identity", "Shape", "Size")
# Differences, step functions and periodic functions, which amplify the rounding error of a large argument.
_ILL_CONDITIONED_FUNCTIONS = frozenset(
    "add ceil cos equal floor fmod greater greater_equal less less_equal mod rint sin subtract tan".split()  # noqa: SIM905
)
# float64 runs in NumPy, so it needs a shift this many times larger than exact float32 centering does. Below
# that, rounding an input changes it by at most 2^-14 of its scale.
_SHIFT_LIMIT_FACTOR = 32


def _is_float64(x: Any) -> bool:
    return isinstance(x, Tensor | LengthDependentConstant | np.ndarray) and x.dtype == np.float64


def round_to_float32(builder: LayoutBuilder, x: Any) -> Any:
    """Casts a float64 value to float32, and returns any other value unchanged."""
    if not _is_float64(x):
        return x
    if isinstance(x, Tensor):
        return builder.apply_op("cast", x, dtype="float32")
    with np.errstate(over="ignore"):
        if isinstance(x, LengthDependentConstant):
            return LengthDependentConstant(
                tuple(sample.astype(np.float32) for sample in x.samples), x.lengths
            )
        return x.astype(np.float32)


def round_inputs(builder: LayoutBuilder, op: str, inputs: list[Any]) -> list[Any]:
    """Rounds a node's inputs to float32, unless the converter of `op` can continue a float64 computation."""
    if op in _DTYPE_AGNOSTIC_OPS:
        return inputs
    if op in _FLOAT64_OPS and any(isinstance(x, Tensor) and _is_float64(x) for x in inputs):
        return inputs
    return [round_to_float32(builder, x) for x in inputs]


def has_unnecessary_float64(graph: Graph) -> bool:
    """Whether an optimized graph has float64 values, and would be as accurate with all of them in float32."""
    types = infer_types(graph)
    if all(value_type.dtype != "float64" for value_type in types.values()):
        return False
    cancelling_affines = set(find_cancelling_affines(graph, _SHIFT_LIMIT_FACTOR))
    return not any(
        node in cancelling_affines
        or node.attrs.get("function") in _ILL_CONDITIONED_FUNCTIONS
        or (node.op == "cast" and "int" in node.attrs["dtype"])
        for node in graph.nodes
        if any(types[value].dtype == "float64" for value in node.inputs)
    )
