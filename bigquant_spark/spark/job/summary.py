"""`_summary.json`: the counts of one run."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from bigquant_spark.credentials import redact_credentials


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The field names are the JSON keys, which docs/job.md specifies. The defaults describe a run with no input."""

    rows: int = 0
    errors: int = 0
    errors_by_cause: dict[str, int] = field(default_factory=dict)
    truncated: int = 0
    resumed_rows: int = 0
    restart_reason: str | None = None
    skipped_files: int = 0
    skipped_lines: int = 0
    seconds: float = 0.0
    rows_per_second: float = 0.0
    reader: str | None = None
    writer: str | None = None
    kernel_sets: list[str] = field(default_factory=list)
    model_hash: str
    output: str
    rejected: str | None = None  # why the earlier output was kept; `output` is then the rejected directory
    audit: dict[str, Any] | None = None
    skipped: list[dict[str, str]] = field(default_factory=list)

    def describe_excess_errors(self, max_error_rate: float | None) -> str | None:
        if max_error_rate is None or not self.rows or self.errors / self.rows <= max_error_rate:
            return None
        return f"{self.errors:,} of {self.rows:,} rows are invalid, more than --max-error-rate allows"

    def to_json(self) -> str:
        return redact_credentials(json.dumps(dataclasses.asdict(self), indent=2)) + "\n"
