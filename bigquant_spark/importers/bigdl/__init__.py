"""Reads BigDL's saved models into the layers of `bigquant_spark.nn`, and converts those to a model."""

import os
from typing import Any

from bigquant_spark.importers.bigdl.file import read_bigdl_file
from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.model import FloatModel
from bigquant_spark.nn.conversion import convert_layer

__all__ = ["import_bigdl", "read_bigdl_file"]


def import_bigdl(path: str | os.PathLike[str], **options: Any) -> FloatModel:
    """Imports a BigDL file.

    Args:
        path: A file that BigDL's `saveModule` wrote.
        **options: The import options that docs/bigdl.md lists.
    """
    import_options = ImportOptions.from_dict(options, "bigdl")
    return convert_layer(read_bigdl_file(path, import_options.weights), import_options)
