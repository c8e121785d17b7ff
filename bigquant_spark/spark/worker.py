"""The scoring function that runs in a Python worker. Every interface reaches the model through it."""

import functools
import gc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from pyspark import TaskContext

from bigquant_spark.errors import InputError
from bigquant_spark.model.scoring import BatchObserver
from bigquant_spark.native import kernel_set
from bigquant_spark.postprocessing import Postprocessor
from bigquant_spark.preprocessing import arrow
from bigquant_spark.preprocessing.splitting import is_list_column
from bigquant_spark.spark.broadcast.model_handle import ModelHandle

if TYPE_CHECKING:
    import pandas as pd

TRUNCATED_COLUMN = "bigquant_truncated"
TRUNCATED_FIELD = "truncated"

# The fields of Spark's vector and image structs. pandas loses their types: it converts nullable integers to
# floats, and an all-null column has no type.
_STRUCT_FIELD_TYPES = {
    "type": pa.int8(),
    **dict.fromkeys(["size", "height", "width", "nChannels", "mode"], pa.int32()),
    "indices": pa.list_(pa.int32()),
    "values": pa.list_(pa.float64()),
    "data": pa.binary(),
}
_SPARK_STRUCT_FIELDS = ({"type", "size", "indices", "values"}, {"height", "width", "nChannels", "data"})


@dataclass(frozen=True)
class Scorer:
    """Scores batches with a broadcast model.

    Attributes:
        model_handle: The model.
        postprocessor: Overrides the model's own, if it is not None.
        reports_truncation: Whether the result has a third field, which is true for each truncated row.
        list_inputs: Whether the result's declared type is that for a column of lists of texts.
    """

    model_handle: ModelHandle
    postprocessor: Postprocessor | None
    reports_truncation: bool = False
    list_inputs: bool = False

    def score(
        self, columns: Sequence[pa.Array], observe_batch: BatchObserver | None = None
    ) -> pa.StructArray:
        """A struct of `prediction` and `prediction_error` for each row."""
        thread_count = 1
        if task := TaskContext.get():
            _freeze_imported_objects()
            thread_count = task.cpus()
        model = self.model_handle.get_model()
        if model.preprocessor.accepts_lists:
            columns = self._match_declared_nesting(columns)
        scored = model.score_arrow(
            columns, threads=thread_count, postprocessor=self.postprocessor, observe_batch=observe_batch
        )
        if not self.reports_truncation:
            return scored.result
        fields = {field.name: scored.result.field(field.name) for field in scored.result.type}
        fields[TRUNCATED_FIELD] = arrow.build_number_array(scored.is_truncated)
        return arrow.build_struct_array(fields)

    def _match_declared_nesting(self, columns: Sequence[pa.Array]) -> Sequence[pa.Array]:
        """A UDF's result type is declared before the types of its arguments are known."""
        has_lists = any(map(is_list_column, columns))
        if has_lists == self.list_inputs:
            return columns
        if has_lists or all(column.null_count < len(column) for column in columns):
            raise InputError(
                f"predict_udf has list_inputs={self.list_inputs}, but its arguments have the types "
                f"{[str(column.type) for column in columns]}. Pass list_inputs={has_lists}."
            )
        # pandas loses the type of a column of nulls. Every row is invalid.
        return [pa.nulls(len(column), pa.list_(pa.string())) for column in columns]

    def score_pandas(self, columns: Sequence[pd.Series | pd.DataFrame]) -> pd.DataFrame:
        """As `score`, for a pandas UDF."""
        import pandas as pd

        result = self.score([_convert_from_pandas(column) for column in columns])
        # Python lists: Spark iterates over an array column in Python, and fails on an Arrow-backed null.
        fields = {field.name: result.field(field.name).to_pylist() for field in result.type}
        # Object arrays, since pandas would inspect each element of a list of lists.
        arrays = {name: np.fromiter(values, object, len(values)) for name, values in fields.items()}
        return pd.DataFrame(arrays, dtype=object, copy=False)


@functools.cache
def _freeze_imported_objects() -> None:
    """Spark runs the garbage collector after each task, which spends most of its time on module-level objects.

    This must run before the first model is deserialized, so that every model remains collectable.
    """
    gc.freeze()


def get_kernel_set_name(_: object) -> str:
    return kernel_set().name


def _convert_from_pandas(column: pd.Series | pd.DataFrame, data_type: pa.DataType | None = None) -> pa.Array:
    if column.ndim == 2:  # a struct
        # A struct of features may have a field named "size" or "height" too.
        is_spark_type = any(names <= set(column) for names in _SPARK_STRUCT_FIELDS)
        field_types = _STRUCT_FIELD_TYPES if is_spark_type else {}
        fields = [_convert_from_pandas(column[name], field_types.get(name)) for name in column]
        return pa.StructArray.from_arrays(fields, list(column), mask=pa.array(column.isna().all(axis=1)))
    if column.dtype == object:
        return pa.array(column.to_numpy(), data_type)  # for a Series, pyarrow would test each element for NaN
    return arrow.decode_array(pa.array(column, data_type))
