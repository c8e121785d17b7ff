"""Rare ONNX operators, run one row at a time by the reference implementation in the `onnx` package.

`onnx` is imported on first use, so that a worker loads it only for a model that needs it.
"""

import functools
import math
from typing import Any

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.ops.base import NumpyOperator, register_operator
from bigquant_spark.ops.validation import require_array, require_condition

# Pure functions of tensors, whose output shapes do not depend on the inputs' elements.
FALLBACK_OP_TYPES = frozenset(
    """
    AffineGrid ArgMax ArgMin Attention AveragePool BitShift CenterCropPad Col2Im Conv CumProd CumSum DFT
    DeformConv DequantizeLinear Det DynamicQuantizeLinear Einsum EyeLike Gather GatherElements GatherND GeGLU
    GridSample Hardmax IsInf LogCumSumExp LpPool MaxPool MaxUnpool MeanVarianceNormalization OneHot
    QuantizeLinear Resize ReverseSequence RoiAlign RotaryEmbedding STFT ScatterElements ScatterND SwiGLU TopK
    Trilu
    """.split()  # noqa: SIM905
)


class ReferenceModel:
    """An ONNX model of one node, whose inputs have static shapes.

    Args:
        model: The `onnx.ModelProto`. Its output types are cleared and inferred again.

    Attributes:
        node: Its `onnx.NodeProto`.
        inputs: The type of each input, or None if that is not static.
        outputs: The type of each output, or None if that is not static.

    Raises:
        ValueError: If the model is not self-contained, or shape inference fails.
    """

    def __init__(self, model: Any) -> None:
        import onnx

        (self.node,) = model.graph.node
        if not _is_self_contained(model):
            raise ValueError(
                f"{self.node.op_type} uses subgraphs, functions, sparse tensors or external data"
            )
        for output in model.graph.output:
            output.ClearField("type")
        try:
            inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise ValueError(str(error).strip()) from error
        self._model = model
        self.inputs = [_get_static_type(value) for value in model.graph.input]
        self.outputs = [_get_static_type(value) for value in inferred.graph.output]

    @functools.cached_property
    def _evaluator(self) -> Any:
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(self._model)

    def run(self, *inputs: np.ndarray) -> list[Any]:
        """The model's outputs for `inputs`, which are whole ONNX tensors."""
        feeds = {value.name: array for value, array in zip(self._model.graph.input, inputs, strict=True)}
        with np.errstate(all="ignore"):
            return self._evaluator.run(None, feeds)


def _is_self_contained(model: Any) -> bool:
    attributes = model.graph.node[0].attribute
    tensors = list(model.graph.initializer)
    for attribute in attributes:
        if attribute.HasField("g") or attribute.graphs or attribute.HasField("sparse_tensor"):
            return False
        tensors += [attribute.t, *attribute.tensors]
    has_external_data = any(tensor.data_location for tensor in tensors)
    return not (model.functions or model.graph.sparse_initializer or has_external_data)


def _get_static_type(value: Any) -> TensorType | None:
    import onnx

    tensor = value.type.tensor_type
    if not tensor.HasField("shape") or not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
        return None
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return TensorType(dtype.name, tuple(dim.dim_value for dim in tensor.shape.dim))


@functools.lru_cache(maxsize=64)
def _parse_model(serialized: bytes) -> ReferenceModel:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return ReferenceModel(onnx.ModelProto.FromString(serialized))
    except DecodeError as error:
        raise ValueError(f"weight 'model' is not an ONNX model: {error}") from error


@register_operator("onnx_fallback")
class OnnxFallback(NumpyOperator):
    """Runs the weight `model`: a serialized ONNX model whose one node is in `FALLBACK_OP_TYPES`.

    Each row is one whole ONNX tensor. A row on which the operator raises an exception gives NaN. If no output
    is float32, an extra scalar output carries that NaN, and is 0 for the other rows.
    """

    max_inputs = math.inf

    def infer_output_types(self, node: Node, *inputs: TensorType) -> tuple[TensorType, ...]:
        model = _parse_model(require_array(node, "model").tobytes())
        domain, op_type = model.node.domain, model.node.op_type
        require_condition(
            domain == "" and op_type in FALLBACK_OP_TYPES,
            node,
            f"op_type {op_type!r} of domain {domain!r} has no reference fallback",
        )
        require_condition(
            model.inputs == list(inputs) and not any(x.is_ragged for x in inputs),
            node,
            f"the inputs of {op_type} must have the static types {', '.join(map(str, model.inputs))}, "
            f"not {', '.join(map(str, inputs))}",
        )
        require_condition(all(model.outputs), node, f"the output shape of {op_type} is not static")
        return tuple(_list_output_types(model))

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> tuple[np.ndarray, ...]:
        model = _parse_model(node.get_array("model").tobytes())
        row_count = len(inputs[0])
        outputs = tuple(
            np.zeros((row_count, *output_type.shape), output_type.dtype)
            for output_type in _list_output_types(model)
        )
        for row in range(row_count):
            try:
                results = model.run(*(np.array(x[row]) for x in inputs))
                for output, result in zip(outputs, results, strict=False):
                    output[row] = np.reshape(result, output.shape[1:])
            except ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError:
                for output in outputs:
                    output[row] = math.nan if output.dtype.kind == "f" else 0
        return outputs


def _list_output_types(model: ReferenceModel) -> list[TensorType]:
    types = list(filter(None, model.outputs))
    if all(output_type.dtype != "float32" for output_type in types):
        types.append(TensorType("float32", ()))
    return types
