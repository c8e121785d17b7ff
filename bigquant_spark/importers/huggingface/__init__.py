"""Builds Hugging Face models of the native families from their safetensors files, without PyTorch."""

from typing import Any

from bigquant_spark.errors import InputError
from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.importers.common.user_files import parse_labels
from bigquant_spark.importers.huggingface.builder import ModelParts
from bigquant_spark.model import FloatModel
from bigquant_spark.passes import optimize_graph

__all__ = ["assemble_model"]


def assemble_model(parts: ModelParts, source_name: str, options: ImportOptions) -> FloatModel:
    """Optimizes the graph of `parts`, and applies the `labels` option.

    Raises:
        InputError: If `options` has labels, and the model has no classes.
    """
    labels: Any = parts.labels
    if options.labels is not None:
        if labels is None:
            raise InputError(f"labels does not apply to {source_name}, which outputs embeddings.")
        labels = parse_labels(options.labels)
    return FloatModel(
        optimize_graph(parts.graph),
        parts.preprocessor,
        labels,
        parts.score_kind,
        postprocessor=parts.postprocessor,
    )
