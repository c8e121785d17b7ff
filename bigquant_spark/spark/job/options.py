"""The options of a job that do not concern how a row is read and scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bigquant_spark.errors import InputError


@dataclass(frozen=True)
class JobOptions:
    """The arguments of `run_job` with these names."""

    overwrite: bool = False
    incremental: bool = False
    allow_deleted_files: bool = False
    partition_by: Sequence[str] = ()
    max_error_rate: float | None = None
    allow_empty: bool = False
    summary_path: Path | None = None
    show: int | None = None

    def __post_init__(self) -> None:
        if self.overwrite and self.incremental:
            raise InputError("--incremental appends to the output and --overwrite replaces it. Choose one.")
        if self.allow_deleted_files and not self.incremental:
            raise InputError("--allow-deleted-files applies to --incremental, which is missing.")
        if self.max_error_rate is not None and not 0 <= self.max_error_rate <= 1:
            raise InputError(f"max_error_rate must be between 0 and 1, not {self.max_error_rate!r}.")
        if len({name.lower() for name in self.partition_by}) < len(self.partition_by):
            raise InputError(f"--partition-by names a column twice: {', '.join(self.partition_by)}.")
