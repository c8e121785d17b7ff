"""The quantizer's entry point. docs/quantization.md describes its steps."""

import dataclasses
import math
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.model import FloatModel, Model, QuantizedModel
from bigquant_spark.native import QuantParams
from bigquant_spark.passes import remove_fake_quantization
from bigquant_spark.postprocessing import OutputBatch
from bigquant_spark.preprocessing.rows import get_column_names
from bigquant_spark.quantization.calibrated import quantize_with_calibration
from bigquant_spark.quantization.calibration.dataset import Dataset, sample_indices
from bigquant_spark.quantization.config import DEFAULT_TOLERANCE
from bigquant_spark.quantization.data_free import quantize_without_data
from bigquant_spark.quantization.transforms.fold_normalization import fold_pixel_normalization
from bigquant_spark.quantization.transforms.per_pixel_quantization import convert_pointwise_to_linear

_MAX_ITEMS_PER_SAMPLED_ROW = 8


def quantize_model(
    model: Model,
    calibration: Any = None,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    params: QuantParams = QuantParams(),  # noqa: B008
) -> QuantizedModel:
    """Quantizes a float model.

    Args:
        model: The model to quantize. It is not changed.
        calibration: Rows in any form that `predict` takes. Without them, activations are quantized dynamically
            and the result is not validated.
        tolerance: The relative error that the outputs may have on the validation rows.
        params: The largest quantized weight and activation values.

    Returns:
        A model that stays usable when `model` is released.

    Raises:
        InputError: `tolerance` is not a positive number, or `calibration` is empty or has an invalid row.
        AccuracyError: Neither int8 nor int16 meets `tolerance`.
    """
    if not isinstance(tolerance, numbers.Real) or not 0 < tolerance < math.inf:
        raise InputError(
            f"tolerance must be a relative error above 0, such as {DEFAULT_TOLERANCE}, not {tolerance!r}."
        )
    graph = remove_fake_quantization(model.graph)
    if graph is not model.graph:
        model = FloatModel.from_model(model, graph)
    graph = convert_pointwise_to_linear(fold_pixel_normalization(graph))
    graph = dataclasses.replace(graph, quant_params=params)
    if calibration is None:
        return quantize_without_data(model, graph)
    dataset = Dataset(model, _sample_items(model, calibration))
    quantized = quantize_with_calibration(model, graph, dataset, float(tolerance))
    postprocessor = quantized.postprocessor.calibrate(
        quantized.signature, _iterate_outputs(quantized, dataset)
    )
    if postprocessor is quantized.postprocessor:
        return quantized
    return quantized.create_variant(postprocessor=postprocessor)  # the graph is already adapted to it


def _sample_items(model: Model, rows: Any) -> Any:
    """Replaces long documents or lists with a sample of their items, as each pass would tokenize all of them."""
    rows = list(rows) if isinstance(rows, Iterator) else rows
    items = model.split_rows(rows)
    max_count = _MAX_ITEMS_PER_SAMPLED_ROW * model.preprocessor.sample_size
    if items is None or len(items) <= max_count:
        return rows
    sample = [items[index] for index in sample_indices(np.arange(len(items)), max_count)]
    names = get_column_names(model.graph, rows)
    return dict(zip(names, zip(*sample, strict=True), strict=True)) if names else sample


def _iterate_outputs(model: Model, dataset: Dataset) -> Iterator[OutputBatch]:
    """Yields the outputs for a sample of `dataset`."""
    indices = sample_indices(np.arange(dataset.row_count), model.preprocessor.sample_size)
    for batch in dataset.iterate_batches("Calibrating predictions", indices):
        yield OutputBatch(model.run_batch(batch), batch.token_offsets)
