"""Converts models in files, on the Hugging Face Hub and in memory to float graphs.

The importers' libraries are slow to load, and `bigquant --help` reads `common.options`. So this module imports
the rest of the package only inside its functions.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bigquant_spark.model import FloatModel

__all__ = ["import_model", "import_model_for_rows"]


def import_model(source: Any, *, reduce_jpeg: bool = False, **options: Any) -> "FloatModel":  # noqa: UP037
    """Imports a model without quantizing it.

    Args:
        source: A Hugging Face id or directory; an ONNX, `.pt2` or BigDL file; or a model in memory, from
            PyTorch, transformers, sentence-transformers, timm, scikit-learn, ONNX, MLlib or `nn`.
        reduce_jpeg: Whether an image model decodes large JPEG files at a reduced size. See
            `ImagePreprocessing`.
        **options: The options of the source's format. docs/sources.md lists the formats.

    Raises:
        InputError: An option is invalid, a required one is missing, or `source` is not a supported model.
        ModelError: The source cannot be read, or uses an unsupported operator.
        SetupError: The source needs an extra that is not installed.
    """
    return import_model_for_rows(source, None, reduce_jpeg=reduce_jpeg, **options)


def import_model_for_rows(source: Any, rows: Any, **options: Any) -> FloatModel:
    """Like `import_model`, but `rows` supply the input shapes if the source does not record them."""
    from bigquant_spark.importers.common.runner import run_importer
    from bigquant_spark.importers.download import localize_source
    from bigquant_spark.importers.selection import select_importer

    with localize_source(source) as local_source:
        return run_importer(select_importer(local_source, rows), local_source, options, rows)
