"""The base class of the reports, which are dataclasses that render as text, JSON and HTML."""

import dataclasses
import json
import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from rich.console import Group

from bigquant_spark.reports import terminal
from bigquant_spark.reports.content import ReportContent, Table


class Report(ABC):
    """A subclass is a dataclass of JSON values and lists of such dataclasses. Its field names are the JSON keys."""

    title: ClassVar[str]

    @abstractmethod
    def format_summary(self) -> dict[str, str]:
        """Returns the labels and values that appear above the tables."""

    @abstractmethod
    def build_tables(self) -> list[Table]: ...

    def to_json(self) -> str:
        """Returns the report's fields as JSON, in which NaN and infinity are null."""
        fields = dataclasses.asdict(self, dict_factory=_replace_non_finite)  # type: ignore[call-overload]
        return json.dumps(fields, indent=1)

    def to_html(self) -> str:
        """Returns a self-contained page, with no scripts and no links to other files."""
        return self._render_html("page.html.jinja")

    def _repr_html_(self) -> str:
        return self._render_html("report.html.jinja")

    def __rich__(self) -> Group:
        return terminal.build_renderable(self._build_content())

    def __repr__(self) -> str:
        return terminal.render_text(self._build_content())

    def _render_html(self, template_name: str) -> str:
        from bigquant_spark.reports.html import render_html  # Jinja2 is slow to import, and seldom needed

        return render_html(template_name, self._build_content())

    def _build_content(self) -> ReportContent:
        return ReportContent(self.title, self.format_summary(), self.build_tables())


def _replace_non_finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in fields
    }
