"""Finds the value that a model's own imputer gives to each missing feature of its inputs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from bigquant_spark.graph import Graph
from bigquant_spark.importers.onnx.file import read_attributes, read_tensor
from bigquant_spark.importers.onnx.inputs import parse_value_info
from bigquant_spark.preprocessing import Preprocessor

# Stands for null among the string categories of an exported model, since ONNX has no null string.
MISSING_CATEGORY = "<bigquant_spark: missing>"

_INTEGER_NAN = np.iinfo(np.int64).min  # what skl2onnx casts NaN to, for an imputer of integers
_NAN_PRESERVING_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.STRING)
_IMPUTING_OPS = frozenset({"Imputer", "IsNaN", "LabelEncoder", "OneHotEncoder"})
_MAX_MODEL_BYTES = 1 << 30  # shape inference serializes the model

type _Element = tuple[str, int]  # an input's name, and an index in its row


class _Feature(NamedTuple):
    """A column of an intermediate value that equals `scale * element + shift`, and so is NaN if that is."""

    element: _Element
    scale: float = 1.0
    shift: float = 0.0


type _Features = list[_Feature | None]  # None for a column that is computed in any other way


def add_imputation(
    model: onnx.ModelProto, graph: Graph, preprocessor: Preprocessor | None
) -> Preprocessor | None:
    """Returns a preprocessor that imputes as `model` does, or `preprocessor` if `model` imputes no input.

    Args:
        model: The source of `graph`.
        graph: Its inputs are those to impute.
        preprocessor: None if the inputs are numbers, and `Categories` if some are strings.
    """
    has_vectors = all(len(tensor.shape) <= 1 and not tensor.is_ragged for tensor in graph.inputs.values())
    if not has_vectors or _IMPUTING_OPS.isdisjoint(node.op_type for node in model.graph.node):
        return preprocessor
    if model.ByteSize() > _MAX_MODEL_BYTES:
        return preprocessor
    from bigquant_spark.preprocessing.categorical import Categories  # pyarrow.compute is slow to import
    from bigquant_spark.preprocessing.imputation import Imputation

    categories = preprocessor or Categories((), ())
    if not isinstance(categories, Categories):
        return preprocessor
    tracer = _FeatureTracer(onnx.shape_inference.infer_shapes(model).graph, graph)
    if not tracer.has_imputer:
        return preprocessor
    fill_values = {}
    for name, input_type in graph.inputs.items():
        elements = [(name, index) for index in range(input_type.item_size)]
        if name in categories.inputs:
            values = [tracer.find_category_code(element, categories.vocabulary) for element in elements]
        else:
            values = [tracer.find_fill_value(element, np.dtype(input_type.dtype)) for element in elements]
        if any(value is not None for value in values):
            fill_values[name] = tuple(values)
    return Imputation(categories.inputs, categories.vocabulary, tuple(fill_values.items()))


class _FeatureTracer:
    """Follows each element of the inputs through selection, concatenation and scaling, to its consumers."""

    def __init__(self, source: onnx.GraphProto, graph: Graph) -> None:
        self._constants = {tensor.name: tensor for tensor in source.initializer}
        self._axes = {
            value.name: parse_value_info(value).axes for value in (*source.input, *source.value_info)
        }
        self._features: dict[str, _Features] = {
            name: [_Feature((name, index)) for index in range(input_type.item_size)]
            for name, input_type in graph.inputs.items()
        }
        self._tested_values: dict[str, str] = {}  # the input of each IsNaN, by its output
        # What each consumer of an element replaces NaN with. None for one that does not replace it.
        self._replacements: defaultdict[_Element, set[float | None]] = defaultdict(set)
        self._missing_categories: dict[_Element, str] = {}
        for node in source.node:
            self._visit_node(node)
        self._record_other_consumer([value.name for value in source.output])

    @property
    def has_imputer(self) -> bool:
        has_replacement = any(None not in values for values in self._replacements.values())
        return has_replacement or bool(self._missing_categories)

    def find_fill_value(self, element: _Element, dtype: np.dtype) -> float | None:
        """The number for which every consumer computes what it does for NaN. Any suits an unused element."""
        value, *others = self._replacements.get(element) or {0.0}
        if others or value is None or not math.isfinite(value):
            return None
        return value if dtype.kind == "f" or value.is_integer() else None

    def find_category_code(self, element: _Element, vocabulary: Sequence[str]) -> float | None:
        """The code of the string that the model's imputer or encoder treats as missing."""
        category = self._missing_categories.get(element)
        return vocabulary.index(category) if category in vocabulary else None

    def _visit_node(self, node: onnx.NodeProto) -> None:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            self._constants[node.output[0]] = node.attribute[0].t
        elif any(attribute.HasField("g") for attribute in node.attribute):  # a subgraph may read any value
            self._record_other_consumer(list(self._features))
        elif any(name in self._features or name in self._tested_values for name in node.input):
            attrs = read_attributes(node)
            if features := self._trace_output(node, attrs):
                self._features[node.output[0]] = features
            elif not self._record_imputer(node, attrs):
                self._record_other_consumer(node.input)

    def _trace_output(self, node: onnx.NodeProto, attrs: dict[str, Any]) -> _Features | None:
        if not self._tested_values.keys().isdisjoint(node.input):
            return None
        if node.op_type == "FeatureVectorizer" or (node.op_type == "Concat" and attrs["axis"] in (1, -1)):
            parts = [self._features.get(name) or [None] * self._get_width(name) for name in node.input]
            widths = list(map(len, parts))
            is_whole = all(widths) and attrs.get("inputdimensions", widths) == widths
            return [feature for part in parts for feature in part] if is_whole else None
        features = self._features.get(node.input[0])
        operand = self._read_constant(node.input[-1])
        if features is None or (len(node.input) > 1 and operand is None):
            return None
        match node.op_type:
            case "Identity":
                return features
            case "Cast" if attrs["to"] in _NAN_PRESERVING_TYPES:
                return features
            case "Flatten" | "Reshape" if self._get_width(node.output[0]) == len(features):
                return features
            case "ArrayFeatureExtractor" | "Gather" if node.op_type != "Gather" or attrs.get("axis") in (
                1,
                -1,
            ):
                return [features[index] for index in operand.ravel()] if operand.ndim < 2 else None
            case "Scaler":
                scale = np.array(attrs.get("scale", [1]))
                return _scale_features(features, scale, -scale * attrs.get("offset", [0]))
            case "Add" | "Sub":
                return _scale_features(
                    features, 1, operand if node.op_type == "Add" else np.negative(operand)
                )
            case "Mul" | "Div" if np.all(operand):
                return _scale_features(features, operand if node.op_type == "Mul" else 1 / operand, 0)
        return None

    def _record_imputer(self, node: onnx.NodeProto, attrs: dict[str, Any]) -> bool:
        """Returns whether `node` is part of a numeric imputer. Also records the missing category of strings."""
        source = node.input[-1]
        replacements = None
        match node.op_type:
            case "IsNaN":
                self._tested_values[node.output[0]] = source
                return True
            case "Where" if self._tested_values.get(node.input[0]) == source:
                replacements = self._read_constant(node.input[1])
            case "Imputer" if math.isnan(attrs.get("replaced_value_float", 0)):
                replacements = attrs.get("imputed_value_floats")
            case "Imputer" if attrs.get("replaced_value_int64") == _INTEGER_NAN:
                replacements = attrs.get("imputed_value_int64s")
            case "LabelEncoder" | "OneHotEncoder" if (category := _find_missing_category(attrs)) is not None:
                for encoded in filter(None, self._features.get(source, ())):
                    self._missing_categories[encoded.element] = category
        features = self._features.get(source, [])
        if replacements is None or np.size(replacements) not in (1, len(features)):
            return False
        for feature, value in zip(features, np.resize(replacements, len(features)).tolist(), strict=True):
            if feature:
                self._replacements[feature.element].add((value - feature.shift) / feature.scale)
        return True

    def _record_other_consumer(self, names: Sequence[str]) -> None:
        for name in names:
            for feature in filter(None, self._features.get(self._tested_values.get(name, name), ())):
                self._replacements[feature.element].add(None)

    def _read_constant(self, name: str) -> Any:
        return read_tensor(self._constants[name]) if name in self._constants else None

    def _get_width(self, name: str) -> int:
        """The column count of a matrix, or 0 if it is unknown."""
        axes = self._axes.get(name) or ()
        return axes[1] if len(axes) == 2 and isinstance(axes[1], int) else 0


def _scale_features(features: _Features, scales: Any, shifts: Any) -> _Features | None:
    count = len(features)
    if not all(np.shape(x) in ((), (1,), (1, 1), (count,), (1, count)) for x in (scales, shifts)):
        return None
    if not np.all(scales):
        return None
    factors = zip(features, np.resize(scales, count).tolist(), np.resize(shifts, count).tolist(), strict=True)
    return [
        feature and _Feature(feature.element, feature.scale * scale, feature.shift * scale + shift)
        for feature, scale, shift in factors
    ]


def _find_missing_category(attrs: dict[str, Any]) -> str | None:
    """skl2onnx tests for an imputer's missing string with a LabelEncoder that maps only that string, to 1."""
    categories = attrs.get("keys_strings") or attrs.get("cats_strings") or []
    if len(categories) == 1 and attrs.get("values_int64s") == [1] and attrs.get("default_int64") == 0:
        return categories[0].decode()
    return MISSING_CATEGORY if MISSING_CATEGORY.encode() in categories else None
