"""Fails a job early if no row of a sample is valid, which usually means that the wrong columns were named."""

from bigquant_spark.errors import InputError
from bigquant_spark.spark.column_selection import get_column
from bigquant_spark.spark.io.source import ScoringPlan

# The first sample nearly always has a valid row. The second runs only if it does not, and invalid rows are cheap.
_SAMPLE_SIZES = 4, 2048


def is_small_input(plan: ScoringPlan) -> bool:
    """Whether the check, which is a Spark job of its own, takes as long as scoring all rows."""
    return plan.row_count is not None and plan.row_count <= _SAMPLE_SIZES[-1]


def require_valid_row(plan: ScoringPlan, error_column: str, input_name: str) -> None:
    for sample_size in _SAMPLE_SIZES:
        errors = [row[0] for row in plan.score_rows(sample_size).select(get_column(error_column)).collect()]
        if None in errors:
            return
    if not errors:  # a sample may exclude the rows with null inputs
        errors = [row[0] for row in plan.score_rows(None).select(get_column(error_column)).head(1)]
    if errors:
        raise InputError(
            f"Every sampled row of {input_name} is invalid ({errors[0]}). Check that --column names the model's "
            "inputs. To score the input anyway, add --max-error-rate 1."
        )
