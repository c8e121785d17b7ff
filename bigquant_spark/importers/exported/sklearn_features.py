"""What a fitted scikit-learn estimator records about its input features."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline

from bigquant_spark.importers.onnx.imputers import MISSING_CATEGORY

type Categories = list[Any]  # empty for a continuous feature


def iterate_estimators(value: Any) -> Iterator[Any]:
    """Yields an estimator and all those inside it, outermost first."""
    if isinstance(value, BaseEstimator):
        yield value
        value = list(vars(value).values())
    if isinstance(value, list | tuple):
        for element in value:
            yield from iterate_estimators(element)


def list_feature_categories(estimator: Any, feature_count: int) -> list[Categories]:
    """Returns known values of each input feature that is categorical, without its missing values."""
    categories: list[Categories] = [[] for _ in range(feature_count)]
    for indices, consumer in _list_consumers(estimator, feature_count):
        for index, values in zip(indices, list_feature_categories(consumer, len(indices)), strict=True):
            categories[index] = values or categories[index]
    if hasattr(estimator, "categories_"):
        return [values[~pd.isna(values)].tolist() for values in estimator.categories_]
    if isinstance(estimator, SimpleImputer):
        return [[value] if isinstance(value, str) else [] for value in estimator.statistics_]
    return categories


def replace_missing_strings(estimator: Any) -> Any:
    """Returns a copy whose imputers and encoders of strings take `MISSING_CATEGORY` in place of NaN and None."""
    estimator = copy.deepcopy(estimator)
    for step in iterate_estimators(estimator):
        is_string_imputer = isinstance(step, SimpleImputer) and has_strings(getattr(step, "statistics_", ()))
        if is_string_imputer and pd.isna(step.missing_values):
            step.missing_values = MISSING_CATEGORY
        for values in filter(has_strings, getattr(step, "categories_", ())):
            # An encoder may have seen both None and NaN, which are one null here. pandas gives it NaN.
            for index in np.flatnonzero(pd.isna(values)):
                values[index] = MISSING_CATEGORY if index == len(values) - 1 else f"{MISSING_CATEGORY} None"
    return estimator


def has_strings(values: Any) -> bool:
    return any(isinstance(value, str) for value in values)


def _list_consumers(estimator: Any, feature_count: int) -> list[tuple[list[int], Any]]:
    """The inner estimators that receive input features unchanged, or only imputed, with the features' indices."""
    all_indices = list(range(feature_count))
    if isinstance(estimator, ColumnTransformer):
        indices_by_name = estimator._transformer_to_input_indices
        return [
            (indices_by_name[name], step)
            for name, step, _ in estimator.transformers_
            if indices_by_name[name]
        ]
    if isinstance(estimator, FeatureUnion):
        return [(all_indices, step) for _, step in estimator.transformer_list]
    if isinstance(estimator, Pipeline):
        first, *others = (step for _, step in estimator.steps if step not in (None, "passthrough"))
        keeps_features = (
            isinstance(first, SimpleImputer) and len(first.get_feature_names_out()) == feature_count
        )
        return [(all_indices, step) for step in ([first, *others[:1]] if keeps_features else [first])]
    return [(all_indices, estimator.best_estimator_)] if hasattr(estimator, "best_estimator_") else []
