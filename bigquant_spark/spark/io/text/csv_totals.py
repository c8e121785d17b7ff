"""Recognizes the row of totals that a spreadsheet puts below its data."""

import math
import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from bigquant_spark.preprocessing import ErrorCause
from bigquant_spark.spark.io.text.input_conversion import InputConverter

_LABEL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_MAX_COLUMNS = 8


class TotalRowDetector:
    """Such a row has a label like `Total`, and a number that is the sum of those above it."""

    def __init__(self, path: str, converter: InputConverter) -> None:
        self._path = path
        self._sums = dict.fromkeys(converter.number_indices[:_MAX_COLUMNS], 0.0)
        self._row_count = 0

    def find_errors(self, file_columns: Sequence[pa.Array], inputs: Sequence[pa.Array]) -> dict[int, str]:
        """An error for the last row of a block, if that is a row of totals."""
        self._row_count += len(file_columns[0])
        labels = [
            (column[-1].as_py() or "").strip() for column in (*file_columns[:_MAX_COLUMNS], file_columns[-1])
        ]
        is_labeled = self._row_count > 2 and any(map(_LABEL.fullmatch, labels))
        errors = {}
        for index in self._sums:
            self._sums[index] += pc.sum(inputs[index], min_count=0).as_py()
            last_value = inputs[index][-1].as_py()
            # The running sum includes the last row, so it is twice a row of totals.
            if is_labeled and last_value and math.isclose(2 * last_value, self._sums[index], rel_tol=1e-6):
                errors[len(file_columns[0]) - 1] = ErrorCause.MALFORMED_LINE.format_error(
                    f"it sums the rows of {self._path}"
                )
        return errors
