"""Renders a report with rich. Every string is wrapped in `Text`, so that a model's names are never read as markup."""

import io

import rich.box
import rich.table
from rich.console import Console, Group, JustifyMethod, RenderableType
from rich.text import Text

from bigquant_spark.errors import escape_unprintable
from bigquant_spark.reports.content import Column, ReportContent, Table

_TEXT_WIDTH = 160


def build_renderable(content: ReportContent) -> Group:
    """Returns `content` in the form that a rich console prints."""
    summary = rich.table.Table.grid(padding=(0, 2))
    for label, value in content.summary.items():
        summary.add_row(Text(label, "dim"), Text(escape_unprintable(value)))
    return Group(Text(content.title, "bold"), summary, *map(_build_table, content.tables))


def render_text(content: ReportContent) -> str:
    """Returns `content` as text without colors, at a fixed width."""
    output = io.StringIO()
    console = Console(file=output, width=_TEXT_WIDTH, color_system=None, force_jupyter=False)
    console.print(build_renderable(content))
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def _build_table(table: Table) -> RenderableType:
    footnote_numbers: dict[str, int] = {}

    def build_cell(column: Column, record: object) -> Text:
        text = column.format_cell(record)
        if column.uses_footnotes and text:
            number = footnote_numbers.setdefault(text, len(footnote_numbers) + 1)
            return Text(f"[{number}]")
        return Text(text)

    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, padding=0)
    for index, column in enumerate(table.columns):
        justify: JustifyMethod = "right" if column.number_format else "left"
        # On a narrow screen, only the first column wraps.
        grid.add_column(Text(column.heading), justify=justify, overflow="fold", no_wrap=index > 0)
    for record in table.records:
        grid.add_row(*(build_cell(column, record) for column in table.columns))
    footnotes = [Text(f"[{number}] {text}", "dim") for text, number in footnote_numbers.items()]
    return Group(Text(f"\n{table.heading}", "bold"), grid, *footnotes)
