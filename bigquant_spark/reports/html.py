"""Renders a report from the Jinja2 templates in templates/. Autoescaping keeps a model's names from being markup."""

import math
from importlib import resources
from typing import Any, NamedTuple

import jinja2

from bigquant_spark.errors import escape_unprintable
from bigquant_spark.reports.content import Column, ReportContent, Table

_MAX_TICK_INTERVALS = 4


class _Bar(NamedTuple):
    record: Any
    value: float


def render_html(template_name: str, content: ReportContent) -> str:
    """Returns `content` as rendered by the template with this file name."""
    return _ENVIRONMENT.get_template(template_name).render(content=content)


def _list_bars(table: Table, column: Column) -> list[_Bar]:
    bars = (_Bar(record, getattr(record, column.field)) for record in table.records)
    return [bar for bar in bars if bar.value and math.isfinite(bar.value)]


def _choose_ticks(max_value: float) -> list[float]:
    """Returns round numbers from zero to at least `max_value`."""
    unit = 10.0 ** math.floor(math.log10(max_value / _MAX_TICK_INTERVALS))
    steps = (unit * multiple for multiple in (1, 2, 5, 10, 20))
    step = next(step for step in steps if step * _MAX_TICK_INTERVALS >= max_value)
    return [step * index for index in range(math.ceil(max_value / step) + 1)]


def _read_template(name: str) -> str:
    """`jinja2.PackageLoader` cannot find the files of an editable meson-python install."""
    return resources.files("bigquant_spark.reports").joinpath("templates", name).read_text("utf-8")


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FunctionLoader(_read_template),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters["escape_unprintable"] = escape_unprintable
_ENVIRONMENT.globals |= {"list_bars": _list_bars, "choose_ticks": _choose_ticks}
