"""The ai.onnx.ml operators that surround a network in a scikit-learn pipeline.

String tensors and string attributes arrive as vocabulary ids.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bigquant_spark.importers.common.tensor_ops.arithmetic import (
    apply_activation,
    apply_affine,
    apply_binary,
    apply_elementwise,
    cast_tensor,
)
from bigquant_spark.importers.common.tensor_ops.indexing import concat_tensors, slice_axis
from bigquant_spark.importers.common.tensor_ops.linear import apply_linear
from bigquant_spark.importers.common.tensor_ops.reductions import reduce_axes
from bigquant_spark.importers.common.tensor_ops.shapes import reshape_tensor, squeeze_axes, unsqueeze_axes
from bigquant_spark.importers.common.values import UnsupportedError, Value
from bigquant_spark.importers.onnx.builder import OnnxBuilder
from bigquant_spark.importers.onnx.operators.indexing import apply_lookup_table, convert_gather
from bigquant_spark.importers.onnx.operators.normalization import apply_softmax, convert_lp_normalization
from bigquant_spark.importers.onnx.operators.shapes import convert_flatten
from bigquant_spark.importers.onnx.registry import register_converter

_DEFAULT_STRING = "_Unused"  # the specification's default for `default_string`


@register_converter("ai.onnx.ml.Scaler")
def convert_scaler(
    builder: OnnxBuilder, x: Value, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)
) -> Value:
    if x.dtype.kind != "f":
        x = cast_tensor(builder, x, np.float64, allow_widening=True)
    centered = apply_affine(builder, x, shift=np.negative(offset))
    return cast_tensor(builder, apply_affine(builder, centered, scale), np.float32)


@register_converter("ai.onnx.ml.Imputer")
def convert_imputer(
    builder: OnnxBuilder,
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    missing_value = replaced_value_float if imputed_value_floats else replaced_value_int64
    if math.isnan(missing_value):
        is_missing = apply_elementwise(builder, "isnan", x)
        if builder.find_source_inputs(x):  # the preprocessor has imputed an input's NaN, or rejected its row
            return x
    else:
        is_missing = apply_elementwise(builder, "equal", x, missing_value)
    imputed = np.array(imputed_value_floats or imputed_value_int64s, x.dtype)
    return apply_elementwise(builder, "where", is_missing, imputed, x)


@register_converter("ai.onnx.ml.Binarizer")
def convert_binarizer(builder: OnnxBuilder, x: Value, *, threshold: float = 0.0) -> Value:
    return cast_tensor(
        builder, apply_elementwise(builder, "greater", x, np.array(threshold, np.float32)), x.dtype
    )


@register_converter("ai.onnx.ml.Normalizer")
def convert_normalizer(builder: OnnxBuilder, x: Value, *, norm: str = "MAX") -> Value:
    if norm not in ("MAX", "L1", "L2"):
        raise ValueError(f"norm={norm!r} must be 'MAX', 'L1' or 'L2'")
    x = cast_tensor(builder, x, np.float32)
    if norm != "MAX":
        return convert_lp_normalization(builder, x, p=1 if norm == "L1" else 2)
    maximum = reduce_axes(builder, "max", x, [len(x.shape) - 1])
    is_zero = apply_elementwise(builder, "equal", maximum, 0)
    divisor = apply_elementwise(builder, "where", is_zero, np.ones((), np.float32), maximum)
    return apply_binary(builder, "div", x, divisor)


@register_converter("ai.onnx.ml.FeatureVectorizer")
def convert_feature_vectorizer(builder: OnnxBuilder, *inputs: Value, inputdimensions: Sequence[int]) -> Value:
    # skl2onnx joins a table's columns with this operator, and scikit-learn would not round them to float32.
    dtype = builder.get_dtype(np.result_type(np.float32, *(x.dtype for x in inputs)))
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        x = cast_tensor(builder, x, dtype, allow_widening=True)
        x = convert_flatten(builder, x, axis=min(len(x.shape) - 1, 1))
        batch_size, feature_count = x.shape
        parts.append(slice_axis(builder, x, 1, range(min(width, feature_count))))
        parts.append(np.zeros((batch_size, max(width - feature_count, 0)), dtype))
    return concat_tensors(builder, *parts, axis=1)


@register_converter("ai.onnx.ml.ArrayFeatureExtractor")
def convert_array_feature_extractor(builder: OnnxBuilder, x: Value, indices: Value) -> Value:
    gathered = convert_gather(builder, x, reshape_tensor(indices, [math.prod(indices.shape)]), axis=-1)
    return unsqueeze_axes(builder, gathered, 0) if len(x.shape) == 1 else gathered


@register_converter("ai.onnx.ml.OneHotEncoder")
def convert_one_hot_encoder(
    builder: OnnxBuilder, x: Value, *, cats_int64s: Any = None, cats_strings: Any = None, zeros: int = 1
) -> Value:
    categories = np.asarray(cats_int64s if cats_strings is None else cats_strings)
    if x.dtype.kind == "f":
        x = cast_tensor(builder, x, np.int64)
    one_hot = apply_elementwise(builder, "equal", unsqueeze_axes(builder, x, -1), categories)
    if not zeros:  # an unknown category is an error
        builder.validity_checks.append(reduce_axes(builder, "max", one_hot, [len(x.shape)]))
    return cast_tensor(builder, one_hot, np.float32)


@register_converter("ai.onnx.ml.LabelEncoder")
def convert_label_encoder(
    builder: OnnxBuilder,
    x: Value,
    *,
    keys_floats: Any = None,
    keys_int64s: Any = None,
    keys_strings: Any = None,
    keys_tensor: Any = None,
    values_floats: Any = None,
    values_int64s: Any = None,
    values_strings: Any = None,
    values_tensor: Any = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: Any = None,
    default_tensor: Any = None,
) -> Value:
    attrs = builder.node.attrs
    (keys,) = (np.asarray(value) for name, value in attrs.items() if name.startswith("keys_"))
    (values,) = (np.asarray(value) for name, value in attrs.items() if name.startswith("values_"))
    default: Any
    if values.dtype.kind == "f":
        values = values.astype(np.float32)
        default = default_float
    elif builder.node.produces_strings:
        default = builder.encode_strings(_DEFAULT_STRING) if default_string is None else default_string
    else:
        default = default_int64
    if default_tensor is not None:
        default = default_tensor.item()
    # NaN makes a row invalid. So a NaN key never matches, and a NaN default makes an unknown key an error.
    is_usable = ~np.isnan(keys)
    keys = keys[is_usable]
    if np.isnan(default):
        builder.validity_checks.append(apply_lookup_table(builder, x, keys, np.ones(len(keys), bool), False))
    return apply_lookup_table(builder, x, keys.astype(x.dtype), values[is_usable], np.nan_to_num(default))


@register_converter("ai.onnx.ml.CategoryMapper")
def convert_category_mapper(
    builder: OnnxBuilder,
    x: Value,
    *,
    cats_int64s: Any,
    cats_strings: Any,
    default_int64: int = -1,
    default_string: Any = None,
) -> Value:
    if not builder.node.produces_strings:
        return apply_lookup_table(builder, x, cats_strings, np.array(cats_int64s), default_int64)
    default = builder.encode_strings(_DEFAULT_STRING) if default_string is None else default_string
    return apply_lookup_table(builder, x, np.array(cats_int64s), cats_strings, default)


@register_converter("ai.onnx.ml.ZipMap")
def convert_zip_map(
    builder: OnnxBuilder, x: Value, *, classlabels_int64s: Any = None, classlabels_strings: Any = None
) -> Value:
    """The scores remain an array, and the labels become the model's."""
    return x


def _apply_linear_model(
    builder: OnnxBuilder, x: Value, coefficients: Sequence[float], intercepts: Sequence[float]
) -> Value:
    if len(x.shape) <= 1:
        x = unsqueeze_axes(builder, x, 0)
    weight = np.array(coefficients, np.float32).reshape(-1, x.shape[1])
    bias = np.array(intercepts, np.float32) if intercepts else None
    return apply_linear(builder, cast_tensor(builder, x, np.float32), 1, weight, bias)


def _apply_post_transform(builder: OnnxBuilder, scores: Value, post_transform: str) -> Value:
    match post_transform:
        case "NONE":
            return scores
        case "LOGISTIC":
            return apply_activation(builder, scores, "sigmoid")
        case "SOFTMAX":
            return apply_softmax(builder, scores, -1)
    raise UnsupportedError(f"post_transform={post_transform!r} must be 'NONE', 'LOGISTIC' or 'SOFTMAX'")


@register_converter("ai.onnx.ml.LinearRegressor")
def convert_linear_regressor(
    builder: OnnxBuilder,
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Value:
    scores = _apply_linear_model(builder, x, coefficients, intercepts)
    return _apply_post_transform(builder, scores, post_transform)


@register_converter("ai.onnx.ml.LinearClassifier")
def convert_linear_classifier(
    builder: OnnxBuilder,
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Any = None,
    classlabels_strings: Any = None,
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    scores = _apply_linear_model(builder, x, coefficients, intercepts)
    labels = np.asarray(classlabels_ints if classlabels_strings is None else classlabels_strings)
    if scores.shape[1] != len(labels):
        raise UnsupportedError(
            f"its coefficients give {scores.shape[1]} scores for {len(labels)} class labels"
        )
    class_index = squeeze_axes(builder, reduce_axes(builder, "argmax", scores, [1]), 1)
    label = apply_lookup_table(builder, class_index, np.arange(len(labels)), labels, 0)
    return label, _apply_post_transform(builder, scores, post_transform)
