"""The steps of an import that do not depend on the source format."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from bigquant_spark.errors import InputError, MissingShapeError
from bigquant_spark.model import FloatModel
from bigquant_spark.model.options import LABEL_OPTIONS
from bigquant_spark.model.source import describe_source

type Importer = Callable[..., FloatModel]

# The options that `Model.with_options` applies to the imported model. An importer may read them too.
_IMAGE_OPTIONS = ("input_type", "letterbox", "reduce_jpeg")
_TASK_OPTIONS = ("postprocessor", "chunking", *_IMAGE_OPTIONS)


def run_importer(importer: Importer, source: Any, options: Mapping[str, Any], rows: Any = None) -> FloatModel:
    """Calls `importer(source, **options)`, and applies the task options to the result.

    Args:
        importer: The import function of the source's format.
        source: A path, a Hugging Face id or a layer.
        options: The user's import options.
        rows: Sample rows. If the source does not record its input shape and these are an array or a dict of
            arrays, they supply `input_shape`.

    Raises:
        InputError: An option is invalid, or the input shape is unknown.
        ModelError: The source cannot be read or converted.
    """
    options = {
        name: value.item() if isinstance(value, np.generic) else value for name, value in options.items()
    }
    if not options.get("reduce_jpeg"):  # so that its default is valid for any model
        options.pop("reduce_jpeg", None)
    try:
        model = importer(source, **options)
    except MissingShapeError:
        arrays = rows if isinstance(rows, dict) else {"input": rows}
        if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise
        options["input_shape"] = {name: array.shape[1:] for name, array in arrays.items()}
        model = importer(source, **options)
    model.source = model.source or describe_source(source)
    # The importer of an image model with a text encoder folds the candidate labels into the graph.
    labels = options.get("candidate_labels")
    has_candidate_labels = isinstance(labels, Iterable) and model.labels == tuple(labels)
    has_folded_labels = has_candidate_labels and not model.preprocessor.reads_tokens(model.graph)
    names = _TASK_OPTIONS if has_folded_labels else (*_TASK_OPTIONS, *LABEL_OPTIONS)
    task_options = {name: options[name] for name in names if options.get(name) is not None}
    for name in _IMAGE_OPTIONS:
        if name in task_options and name not in model.preprocessor.option_names:
            raise InputError(
                f"{name} applies to a model that takes encoded images, and this one does not. "
                "For an ONNX or BigDL file, also pass its preprocessing options, such as resize, mean and std."
            )
    return model.with_options(**task_options) if task_options else model
