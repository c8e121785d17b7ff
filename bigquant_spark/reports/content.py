"""What a report shows, independent of whether it is rendered for a terminal or as HTML."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bigquant_spark.errors import escape_unprintable


@dataclass(frozen=True)
class Column:
    """Shows one field of each record of a table.

    Attributes:
        heading: The column's heading.
        field: The name of the records' attribute.
        number_format: Formats a value. A column that has one is numeric, and is aligned to the right.
        has_chart: Whether the HTML page has a bar chart of the column. Its records need a `name` and a `precision`.
        uses_footnotes: Whether a terminal lists the column's long, repeated texts below the table.
    """

    heading: str
    field: str
    number_format: Callable[[Any], str] | None = None
    has_chart: bool = False
    uses_footnotes: bool = False

    def format_cell(self, record: Any) -> str:
        value = getattr(record, self.field)
        return "-" if value is None else self.format_value(value)

    def format_value(self, value: Any) -> str:
        return escape_unprintable(self.number_format(value) if self.number_format else str(value))


@dataclass(frozen=True)
class Table:
    heading: str
    columns: Sequence[Column]
    records: Sequence[Any]


@dataclass(frozen=True)
class ReportContent:
    title: str
    summary: dict[str, str]
    tables: Sequence[Table]


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.2%}"


def format_count(count: float) -> str:
    return f"{count:,.0f}"
