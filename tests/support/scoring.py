"""Scores Arrow columns, and checks the invariants of every result."""

import pyarrow as pa

from bigquant_spark.preprocessing import parse_cause


def to_arrow_lists(matrix):
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


def score_rows(model, *columns, **options):
    """For each row, its prediction or its error's cause."""
    result = model.score_arrow(columns, **options).result
    result.validate(full=True)
    assert result.type == model.result_type(options.get("top_k"))
    rows = result.to_pylist()
    assert all((row["prediction"] is None) != (row["prediction_error"] is None) for row in rows)
    return [
        parse_cause(row["prediction_error"]) if row["prediction_error"] else row["prediction"] for row in rows
    ]
