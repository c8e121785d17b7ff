"""The options of one scoring call, which are independent of how the rows are read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import BooleanType, DataType, StringType, StructField, StructType, TimeType

from bigquant_spark.errors import InputError
from bigquant_spark.model import Model
from bigquant_spark.postprocessing import Postprocessor
from bigquant_spark.spark.broadcast.driver import broadcast_model
from bigquant_spark.spark.column_selection import ColumnNames, SelectedColumn, select_columns
from bigquant_spark.spark.io.worker_environment import forward_s3_environment
from bigquant_spark.spark.session import get_setting
from bigquant_spark.spark.worker import TRUNCATED_COLUMN, TRUNCATED_FIELD, Scorer

UdfType = Literal["pandas", "arrow"]

# An optional column of a reader's DataFrame: null, or the error of a row that could not be read.
READ_ERROR_COLUMN = "bigquant_read_error"


@dataclass(frozen=True)
class ScoringRequest:
    """What to score, and which columns to return.

    Attributes:
        model, columns, keep, top_k, udf, output_column: The arguments of `score` and `score_files`.
        reports_truncation: Whether to add TRUNCATED_COLUMN, which is true for each truncated row.
        casts_time_to_string: Whether to cast a kept TIME column to string while Spark has that type disabled.
        truncated_column: If set, that column is added under this name, whatever `reports_truncation` is.
        list_inputs: Whether an input column holds lists of texts, each of which gets a prediction.
    """

    model: Model
    columns: ColumnNames
    keep: Sequence[str] | None = None
    top_k: int | None = None
    udf: UdfType | None = None
    output_column: str = "prediction"
    reports_truncation: bool = False
    casts_time_to_string: bool = True
    truncated_column: str | None = None
    list_inputs: bool = False

    def __post_init__(self) -> None:
        check_model(self.model)
        if self.udf and self.udf not in get_args(UdfType):
            raise InputError(f"udf must be 'pandas' or 'arrow', not {self.udf!r}.")
        if self.truncated_column is None:
            return
        if not isinstance(self.truncated_column, str) or not self.truncated_column:
            raise InputError(f"truncated_column must be a column name, not {self.truncated_column!r}.")
        if self.truncated_column.lower() in (self.output_column.lower(), self.error_column.lower()):
            raise InputError(
                f"truncated_column is {self.truncated_column!r}, which names the prediction or its error."
            )
        object.__setattr__(self, "reports_truncation", True)

    def with_inputs(self, inputs: Sequence[SelectedColumn]) -> ScoringRequest:
        """The request for these input columns, on whose types the type of the result depends."""
        if not self.model.preprocessor.accepts_lists:  # converting a wide table's types takes long
            return self
        return replace(
            self, list_inputs=self.model.has_list_inputs([column.arrow_field for column in inputs])
        )

    @property
    def postprocessor(self) -> Postprocessor | None:
        """The postprocessor that overrides the model's own."""
        return None if self.top_k is None else self.model.postprocessor.select_top_k(self.top_k)

    @property
    def error_column(self) -> str:
        return get_error_column_name(self.output_column)

    @property
    def kept_names(self) -> list[str] | None:
        """`keep` as a list without duplicates."""
        if self.keep is None:
            return None
        return [self.keep] if isinstance(self.keep, str) else list(dict.fromkeys(self.keep))

    def get_result_type(self) -> StructType:
        """The type of the scorer's result. Raises InputError if `top_k` is invalid for the model."""
        arrow_type = self.model.result_type(postprocessor=self.postprocessor, list_inputs=self.list_inputs)
        result_type = from_arrow_type(arrow_type)
        assert isinstance(result_type, StructType)
        return result_type.add(TRUNCATED_FIELD, BooleanType()) if self.reports_truncation else result_type

    def get_result_fields(self) -> list[StructField]:
        """The columns that scoring adds, in the order of the scorer's result."""
        names = [self.output_column, self.error_column, self.truncated_column or TRUNCATED_COLUMN]
        return [
            StructField(name, field.dataType)
            for name, field in zip(names, self.get_result_type(), strict=False)
        ]

    def check_name_conflicts(self, existing_names: Sequence[str]) -> None:
        """Raises InputError if a result column would duplicate one of `existing_names`."""
        new_names = self.output_column.lower(), self.error_column.lower()
        for name in existing_names:
            if name.lower() in new_names:
                raise InputError(
                    f"output_column is {self.output_column!r}, but there is already a column {name!r}. Drop or "
                    "rename that column, or change output_column (--output-column in a job)."
                )
            if self.truncated_column and name.lower() == self.truncated_column.lower():
                raise InputError(
                    f"truncated_column is {self.truncated_column!r}, but there is already a column {name!r}."
                )

    def create_scorer(self, spark: SparkSession) -> Scorer:
        """Also broadcasts the model."""
        forward_s3_environment(spark)  # for a model that reads the files that a column names
        model_handle = broadcast_model(spark, self.model)
        return Scorer(model_handle, self.postprocessor, self.reports_truncation, self.list_inputs)

    def select_kept_columns(self, df: DataFrame, inputs: Sequence[SelectedColumn]) -> list[SelectedColumn]:
        """The columns in `keep`. The default is all columns except the inputs that are not strings."""
        names = self.kept_names
        if names is None:
            dropped = {column.name for column in inputs if column.field.dataType.typeName() != "string"}
            names = [name for name in df.columns if name not in dropped]
        kept = []
        for selected in select_columns(df, names):
            if self.casts_time_to_string and is_disabled_type(df.sparkSession, selected.field.dataType):
                field = StructField(selected.name, StringType())
                selected = SelectedColumn(field, selected.column.cast("string"))
            kept.append(selected)
        return kept


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(
            f"model must be the result of quantize, load or import_model, not a {type(model).__name__}."
        )


def get_error_column_name(output_column: str) -> str:
    return f"{output_column}_error"


def is_disabled_type(spark: SparkSession, data_type: DataType) -> bool:
    """Spark infers TIME for a partition such as `t=12:30:00` even while it cannot cast to it or write it."""
    return isinstance(data_type, TimeType) and get_setting(spark, "spark.sql.timeType.enabled") != "true"
