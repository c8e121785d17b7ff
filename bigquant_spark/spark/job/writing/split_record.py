"""The record that a task stores once its files are complete. It makes the split's result reusable."""

import base64
import dataclasses
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from bigquant_spark.credentials import redact_credentials
from bigquant_spark.preprocessing import ErrorCause
from bigquant_spark.spark.io.listing import InputFile
from bigquant_spark.spark.io.splits import InputRange
from bigquant_spark.spark.job.writing.file_writer import StagedFile

BUILT_IN_CAUSES = tuple(map(str, ErrorCause))
MAX_CUSTOM_CAUSES = 100  # bounds the summary if each row's message differs before its colon
_MAX_CUSTOM_CAUSES_PER_SPLIT = 1000


@dataclass
class RowCounts:
    rows: int = 0
    errors: int = 0
    truncated: int = 0
    errors_by_cause: dict[str, int] = field(default_factory=dict)

    def add_batch(self, errors: pa.Array, is_truncated: pa.BooleanArray | None) -> None:
        self.rows += len(errors)
        self.truncated += 0 if is_truncated is None else is_truncated.true_count
        if errors.null_count < len(errors):
            self.errors += len(errors) - errors.null_count
            causes = pc.replace_substring_regex(errors.drop_null(), "(?s):.*", "")  # as `parse_cause`
            totals = Counter(self.errors_by_cause)
            totals.update({entry["values"]: entry["counts"] for entry in causes.value_counts().to_pylist()})
            self.errors_by_cause = _limit_custom_causes(totals, _MAX_CUSTOM_CAUSES_PER_SPLIT)

    @classmethod
    def merge(cls, parts: Iterable[RowCounts]) -> RowCounts:
        total = cls()
        causes: Counter[str] = Counter()
        for part in parts:
            total.rows += part.rows
            total.errors += part.errors
            total.truncated += part.truncated
            causes.update(part.errors_by_cause)
        total.errors_by_cause = _limit_custom_causes(causes, MAX_CUSTOM_CAUSES)
        return total


def _limit_custom_causes(counts: Counter[str], max_count: int) -> dict[str, int]:
    """The built-in causes, followed by the most frequent others."""
    custom_causes = sorted(counts.keys() - BUILT_IN_CAUSES, key=lambda cause: (-counts[cause], cause))
    return {cause: counts[cause] for cause in (*BUILT_IN_CAUSES, *custom_causes[:max_count]) if counts[cause]}


@dataclass(frozen=True)
class SplitRecord:
    """One attempt at one split.

    Attributes:
        ranges: The input that the split covers.
        files: The files that hold its scored rows.
        counts: The counts of those rows.
        blank_line_counts: Those of the CSV files that the task parsed, by path.
        kernel_set: The name of the kernel set that scored the rows.
        statistics: The result of the task's StatisticsCollector, if it had one.
    """

    ranges: list[InputRange]
    files: list[StagedFile]
    counts: RowCounts
    blank_line_counts: dict[str, int]
    kernel_set: str
    statistics: bytes

    def to_json(self) -> bytes:
        document = {
            "ranges": [
                [redact_credentials(file.path), *file[1:], start, stop] for file, start, stop in self.ranges
            ],
            "files": self.files,
            "counts": dataclasses.asdict(self.counts),
            "blank_line_counts": {
                redact_credentials(path): count for path, count in self.blank_line_counts.items()
            },
            "kernel_set": self.kernel_set,
            "statistics": base64.b64encode(self.statistics).decode(),
        }
        return json.dumps(document).encode()

    @classmethod
    def from_json(cls, content: bytes) -> SplitRecord:
        """Raises ValueError, KeyError or TypeError for a record that was not written completely."""
        document = json.loads(content)
        return cls(
            [InputRange(InputFile(*file), start, stop) for *file, start, stop in document["ranges"]],
            [StagedFile(*file) for file in document["files"]],
            RowCounts(**document["counts"]),
            document["blank_line_counts"],
            document["kernel_set"],
            base64.b64decode(document["statistics"]),
        )
