"""The mapping between a model's objects and the keys of its `.bq` file. docs/file-format.md specifies them.

Every key is spelled out here, or in a processor's registration, so renaming a field changes no file. The checksum
covers the keys and their order. The keyword-only parameters of the `_decode_*` functions are the file's keys, so an
unknown key is an error.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bigquant_spark.errors import ModelError
from bigquant_spark.graph import Graph, Node, TensorType, Weight, freeze_attr
from bigquant_spark.model.model import FloatModel, Model, QuantizedModel
from bigquant_spark.native import QuantizedTensor, QuantParams, StaticQuantParams
from bigquant_spark.ops import OPERATORS
from bigquant_spark.postprocessing import Postprocessor, RawOutputs
from bigquant_spark.preprocessing import Preprocessor
from bigquant_spark.preprocessing.registry import decode_processor, encode_processor

# The suffixes of the tensors that store a quantized weight.
_WEIGHT_PARTS = ("data", "max_of_row", "min_of_row", "sum_of_row")
# The weight that all the layers of a transformer share, and that is large enough to store only once.
_SHARED_WEIGHT_SUFFIX = ".rotary"

Tensors = dict[str, np.ndarray]


def encode_model(model: Model) -> tuple[dict[str, Any], Tensors]:
    """Returns the model as a JSON document and named tensors."""
    tensors: Tensors = {}
    document: dict[str, Any] = {
        "graph": _encode_graph(model.graph, tensors),
        "frontend": None if model.frontend is None else encode_processor(model.frontend),
        "labels": model.labels,
        "scores": model.scores,
    }
    if type(model.postprocessor) is not RawOutputs:
        document["postprocessor"] = encode_processor(model.postprocessor)
    if isinstance(model, QuantizedModel):
        document["report"] = model.report
        if model.limits:
            document["limits"] = model.limits
    if model.column_names:
        document["column_names"] = model.column_names
    return document, tensors


def _encode_graph(graph: Graph, tensors: Tensors) -> dict[str, Any]:
    return {
        "inputs": {name: _encode_tensor_type(tensor_type) for name, tensor_type in graph.inputs.items()},
        "nodes": [_encode_node(index, node, tensors) for index, node in enumerate(graph.nodes)],
        "outputs": graph.outputs,
        "max_tokens": graph.max_tokens,
        "ranges": {value: _encode_static_qparams(params) for value, params in graph.static_qparams.items()},
        "quant_params": _encode_quant_params(graph.quant_params),
    }


def _encode_tensor_type(tensor_type: TensorType) -> dict[str, Any]:
    return {"dtype": tensor_type.dtype, "shape": tensor_type.shape}


def _encode_static_qparams(params: StaticQuantParams) -> dict[str, Any]:
    return {"scale": params.scale, "zero_point": params.zero_point, "guarded": params.has_saturation_check}


def _encode_quant_params(params: QuantParams) -> dict[str, Any]:
    return {"weight_threshold": params.weight_threshold, "threshold": params.threshold}


def _encode_node(index: int, node: Node, tensors: Tensors) -> dict[str, Any]:
    return {
        "op": node.op,
        "name": node.name,
        "inputs": node.inputs,
        "outputs": node.outputs,
        "attrs": node.attrs,
        "weights": {
            key: _encode_weight(f"{index}.{key}", weight, tensors) for key, weight in node.weights.items()
        },
        "note": node.precision_reason,
    }


def _encode_weight(name: str, weight: Weight, tensors: Tensors) -> dict[str, Any]:
    if name.endswith(_SHARED_WEIGHT_SUFFIX):
        for stored_name, tensor in tensors.items():
            if tensor is weight:
                return {"kind": "array", "tensor": stored_name}
    if not isinstance(weight, QuantizedTensor):
        tensors[name] = np.asarray(weight, order="C")
        return {"kind": "array"}
    stored = weight.stored
    arrays = stored.data, stored.max_of_row, stored.min_of_row, stored.sum_of_row
    tensors.update({f"{name}.{part}": array for part, array in zip(_WEIGHT_PARTS, arrays, strict=True)})
    return {"kind": "quantized", "quant_params": weight.params and _encode_quant_params(weight.params.quant)}


def decode_model(document: Mapping[str, Any], tensors: Tensors) -> FloatModel | QuantizedModel:
    """The inverse of `encode_model`. It verifies the graph."""
    return _decode_model(tensors, **document)


def _decode_model(
    tensors: Tensors,
    *,
    graph: dict[str, Any],
    frontend: dict[str, Any] | None,
    labels: list[str] | None = None,
    scores: Any = "logits",
    postprocessor: dict[str, Any] | None = None,
    report: dict[str, Any] | None = None,
    limits: dict[str, Any] | None = None,
    column_names: list[str] | None = None,
) -> FloatModel | QuantizedModel:
    decoded_preprocessor = None if frontend is None else decode_processor(Preprocessor, **frontend)
    decoded_postprocessor = (
        None if postprocessor is None else decode_processor(Postprocessor, **postprocessor)
    )
    arguments = _decode_graph(tensors, **graph), decoded_preprocessor, labels, scores
    if report is None and limits is None:
        return FloatModel(*arguments, postprocessor=decoded_postprocessor, column_names=column_names)
    return QuantizedModel(*arguments, report, limits, column_names, postprocessor=decoded_postprocessor)


def _decode_graph(
    tensors: Tensors,
    *,
    inputs: dict[str, Any],
    nodes: list[dict[str, Any]],
    outputs: dict[str, str],
    max_tokens: int,
    ranges: dict[str, Any],
    quant_params: dict[str, int],
) -> Graph:
    from bigquant_spark.passes import verify_graph

    graph = Graph(
        inputs={name: _decode_tensor_type(**_freeze_values(stored)) for name, stored in inputs.items()},
        nodes=[_decode_node(index, tensors, **_freeze_values(stored)) for index, stored in enumerate(nodes)],
        outputs=outputs,
        max_tokens=max_tokens,
        static_qparams={value: _decode_static_qparams(**stored) for value, stored in ranges.items()},
        quant_params=_decode_quant_params(**quant_params),
    )
    verify_graph(graph)
    return graph


def _decode_tensor_type(*, dtype: str, shape: tuple[int, ...]) -> TensorType:
    return TensorType(dtype=dtype, shape=shape)


def _decode_static_qparams(*, scale: float, zero_point: int, guarded: bool = False) -> StaticQuantParams:
    return StaticQuantParams(scale=scale, zero_point=zero_point, has_saturation_check=guarded)


def _decode_quant_params(*, weight_threshold: int, threshold: int) -> QuantParams:
    return QuantParams(weight_threshold=weight_threshold, threshold=threshold)


def _decode_node(
    index: int,
    tensors: Tensors,
    *,
    op: str,
    name: str,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    attrs: dict[str, Any],
    weights: dict[str, Any],
    note: str = "",
) -> Node:
    """The node is not yet verified. That is safe, since weights are not packed until a session runs them."""
    if op not in OPERATORS:
        raise ModelError(f"Its operator {op!r} is unknown. Upgrade bigquant_spark.")
    # An older file lacks the attributes that its operators have gained since.
    node = Node(
        op=op,
        name=name,
        inputs=inputs,
        outputs=outputs,
        attrs=OPERATORS[op].default_attrs | _freeze_values(attrs),
        precision_reason=note,
    )
    for key, weight in weights.items():
        if weight["kind"] == "array":
            node.weights[key] = tensors[weight.get("tensor", f"{index}.{key}")]
            continue
        data, max_of_row, min_of_row, sum_of_row = (
            tensors[f"{index}.{key}.{part}"] for part in _WEIGHT_PARTS
        )
        parts = data, max_of_row, min_of_row, sum_of_row
        node.weights[key] = QuantizedTensor.from_bytes(*parts)
        if weight["quant_params"]:  # the operator derives the params from the weight's shape
            params = OPERATORS[op].get_weight_params(node, _decode_quant_params(**weight["quant_params"]))
            node.weights[key] = QuantizedTensor.from_bytes(*parts, params)
    return node


def _freeze_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: freeze_attr(value) for key, value in values.items()}
