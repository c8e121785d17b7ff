"""Imports a fitted scikit-learn estimator or pipeline, through skl2onnx."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import pandas as pd
import skl2onnx
from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType, StringTensorType
from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.utils.validation import check_is_fitted

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.importers.exported.library_errors import summarize_error
from bigquant_spark.importers.exported.sklearn_features import (
    Categories,
    has_strings,
    iterate_estimators,
    list_feature_categories,
    replace_missing_strings,
)
from bigquant_spark.importers.exported.verification import describe_mismatch, predict_outputs
from bigquant_spark.importers.onnx import import_onnx
from bigquant_spark.importers.unsupported_sources import TREE_ADVICE
from bigquant_spark.model import FloatModel
from bigquant_spark.preprocessing.imputation import Imputation

_FEATURES = "features"  # the name of a single input
_OUTPUT_NAMES = {"output_label": "label", "output_probability": "probabilities", "variable": "values"}
_CHECKED_ROW_COUNT = 64
_TREE_MODULES = (
    "catboost", "lightgbm", "sklearn.ensemble._forest", "sklearn.ensemble._gb", "sklearn.ensemble._hist",
    "sklearn.ensemble._iforest", "sklearn.tree", "xgboost",
)  # fmt: skip


def import_estimator(estimator: Any, rows: Any = None, **options: Any) -> FloatModel:
    """Converts `estimator`, and checks the result against it on random rows and on the first of `rows`.

    Raises:
        InputError: The estimator is not fitted.
        ModelError: It has a step that is not supported, or the result differs from it.
    """
    ImportOptions.from_dict(options, "sklearn")
    source_name = type(estimator).__name__
    _validate_estimator(estimator, source_name)
    categories = list_feature_categories(estimator, estimator.n_features_in_)
    has_names = hasattr(estimator, "feature_names_in_")
    default_names = [f"x{index}" for index in range(len(categories))]
    names = list(getattr(estimator, "feature_names_in_", default_names))
    try:
        exported = _export_estimator(
            estimator, _select_input_types(estimator, names, categories, DoubleTensorType)
        )
    except ModelError:  # some converters support only float32, which rounds a feature before it is centered
        exported = _export_estimator(
            estimator, _select_input_types(estimator, names, categories, FloatTensorType)
        )
    try:
        model = import_onnx(exported, labels=options.get("labels"))
    except ModelError as error:
        raise ModelError(
            f"{source_name} was converted by skl2onnx, but cannot be imported. {error}"
        ) from error
    model = _restore_fill_precision(model, estimator)
    if has_names and not model.graph.inputs.keys() <= set(names):
        model.column_names = tuple(names)

    _verify_model(model, estimator, _create_random_table(names, categories), source_name)
    if isinstance(rows, pd.DataFrame) and has_names and set(names) <= set(rows.columns):
        _verify_model(model, estimator, rows[names].head(_CHECKED_ROW_COUNT).dropna(), source_name)
    return model


def _validate_estimator(estimator: Any, source_name: str) -> None:
    for step in iterate_estimators(estimator):
        if type(step).__module__.startswith(_TREE_MODULES):
            raise ModelError(f"{type(step).__name__} is a tree model. {TREE_ADVICE}")
        if getattr(step, "out_activation_", None) == "logistic" and step.n_outputs_ == 2:
            raise ModelError(
                f"{type(step).__name__} has two labels for each row, which skl2onnx mistakes for two classes. "
                "Fit a classifier for each label."
            )
        if getattr(step, "add_indicator", False):
            raise ModelError(
                f"{type(step).__name__} has add_indicator=True, which skl2onnx does not convert. Add the "
                "indicators to the table as columns, and fit the pipeline on those."
            )
    try:
        check_is_fitted(estimator)
    except NotFittedError as error:
        raise InputError(f"{source_name} is not fitted. Call its fit method first.") from error
    if not hasattr(estimator, "n_features_in_"):
        raise ModelError(
            f"{source_name} has no n_features_in_, so it does not take a table of features. Pass the steps that "
            "follow the feature extraction, such as pipeline[1:]."
        )


def _select_input_types(
    estimator: Any, names: list[str], categories: list[Categories], number_type: type
) -> dict[str, Any]:
    """An input for each column if steps select columns by name or the types differ, and otherwise one input."""
    types = [StringTensorType if has_strings(values) else number_type for values in categories]
    selects_columns = any(isinstance(step, ColumnTransformer) for step in iterate_estimators(estimator))
    if len(set(types)) > 1 or (selects_columns and hasattr(estimator, "feature_names_in_")):
        return {name: tensor_type([None, 1]) for name, tensor_type in zip(names, types, strict=True)}
    return {_FEATURES: types[0]([None, len(names)])}


def _export_estimator(estimator: Any, input_types: dict[str, Any]) -> onnx.ModelProto:
    """The result has the columns' own names, and no input for a column that the estimator drops."""
    try:
        with warnings.catch_warnings(action="ignore"):
            exported = skl2onnx.convert_sklearn(
                replace_missing_strings(estimator), "model", list(input_types.items())
            )
    except Exception as error:  # each converter reports a limitation in its own way
        raise ModelError(
            f"skl2onnx cannot convert {type(estimator).__name__} ({summarize_error(error)}). Apply the step that "
            "it names to the table beforehand, and pass the steps after it, such as pipeline[1:]."
        ) from error
    graph = exported.graph
    new_names = {value.name: name for value, name in zip(graph.input, input_types, strict=True)}
    new_names |= {old: new for old, new in _OUTPUT_NAMES.items() if not {old, new} & input_types.keys()}
    _rename_values(graph, new_names)
    used_names = {name for node in graph.node for name in node.input}
    for value in [value for value in graph.input if value.name not in used_names]:
        graph.input.remove(value)
    return exported


def _rename_values(graph: onnx.GraphProto, new_names: Mapping[str, str]) -> None:
    """An intermediate value that has one of the new names gets a suffix."""
    declared = [*graph.input, *graph.output]
    new_names = {value.name: new_names.get(value.name, value.name) for value in declared}
    new_names = {name: f"{name}/inner" for name in new_names.values()} | new_names
    for value in (*declared, *graph.initializer, *graph.value_info):
        value.name = new_names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [new_names.get(name, name) for name in node.input]
        node.output[:] = [new_names.get(name, name) for name in node.output]


def _restore_fill_precision(model: FloatModel, estimator: Any) -> FloatModel:
    """ONNX's Imputer rounds its values to float32, which is too coarse for a feature such as a timestamp."""
    if not isinstance(model.preprocessor, Imputation):
        return model
    imputers = [step for step in iterate_estimators(estimator) if isinstance(step, SimpleImputer)]
    statistics = [value for step in imputers for value in getattr(step, "statistics_", ())]
    unrounded: dict[float | None, float] = {
        float(np.float32(value)): float(value) for value in statistics if isinstance(value, float)
    }
    fill_values = dict(model.preprocessor.fill_values)
    for name, values in fill_values.items():
        if model.graph.inputs[name].dtype == "float64":
            fill_values[name] = tuple(unrounded.get(value, value) for value in values)
    preprocessor = dataclasses.replace(model.preprocessor, fill_values=tuple(fill_values.items()))
    return model.with_options(preprocessor=preprocessor)


def _create_random_table(names: Sequence[str], categories: Sequence[Categories]) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    columns = [
        rng.choice(values, _CHECKED_ROW_COUNT) if values else rng.uniform(0.1, 1, _CHECKED_ROW_COUNT)
        for values in categories
    ]
    return pd.DataFrame(dict(zip(names, columns, strict=True)))


def _verify_model(model: FloatModel, estimator: Any, table: pd.DataFrame, source_name: str) -> None:
    if table.empty:
        return
    method = next(name for name in ("predict_proba", "predict", "transform") if hasattr(estimator, name))
    try:
        expected = getattr(estimator, method)(
            table if hasattr(estimator, "feature_names_in_") else table.to_numpy()
        )
    except ValueError as error:
        raise InputError(f"{source_name}.{method} rejects the rows that check it: {error}") from error
    columns = table[list(model.graph.inputs)] if model.graph.inputs.keys() <= set(table) else table
    actual, *other_outputs = predict_outputs(model, columns, source_name).values()
    if method == "predict_proba":
        actual = other_outputs[0]
    elif is_classifier(estimator) and has_strings(estimator.classes_):
        expected = np.searchsorted(estimator.classes_, expected)
    expected = expected.toarray() if hasattr(expected, "toarray") else np.asarray(expected)
    if mismatch := describe_mismatch(actual, expected):
        raise ModelError(
            f"skl2onnx's conversion of {source_name} does not match its {method} method: the output {mismatch}. "
            "Apply the pipeline's unusual steps to the table beforehand, and pass the steps after them."
        )
