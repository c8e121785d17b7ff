"""The directory in which tasks write their files and records, and from which a later run resumes.

A record names the input ranges that its files cover. So a run reuses any disjoint set of records, whichever attempts
wrote them, and divides the remaining input among its own cores.
"""

import bisect
import dataclasses
import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from py4j.protocol import Py4JError

from bigquant_spark.credentials import redact_credentials
from bigquant_spark.spark.io.listing import InputFile, Listing
from bigquant_spark.spark.io.splits import WHOLE_INPUT
from bigquant_spark.spark.job.filesystem import FileSystem
from bigquant_spark.spark.job.layout import CHECKPOINT_PREFIX
from bigquant_spark.spark.job.manifest import describe_option_change, redact_file
from bigquant_spark.spark.job.writing.split_record import SplitRecord

_KEY_FILE = "key.json"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointKey:
    """What the staged rows depend on, apart from their own input files.

    Attributes:
        version: The release of bigquant_spark.
        model_hash: The model's content hash.
        options: The options that affect the rows, the files or the statistics.
        listing_digest: The result of `compute_listing_digest`.
        slot_count: The number of task slots for which a text input was divided into shards.
        schema: The output's schema, as JSON.
        shard_count: As in TaskPlan.
    """

    version: str
    model_hash: str
    options: dict[str, Any]
    listing_digest: str
    slot_count: int
    schema: str = ""
    shard_count: int | None = None


@dataclass(frozen=True)
class Checkpoint:
    """A directory in the output's root. `records` are disjoint, and their files exist."""

    directory: str
    key: CheckpointKey | None = None
    records: Sequence[SplitRecord] = ()

    @property
    def data_directory(self) -> str:
        return f"{self.directory}/data"

    @property
    def records_directory(self) -> str:
        return f"{self.directory}/records"

    def get_slot_count(self, key: CheckpointKey) -> int:
        """The slot count that reproduces this checkpoint's shards, if the run of `key` may resume it."""
        if self.key and self.records:
            unplanned_key = dataclasses.replace(
                self.key, slot_count=key.slot_count, schema="", shard_count=None
            )
            if unplanned_key == key:
                return self.key.slot_count
        return key.slot_count

    def find_mismatch(self, key: CheckpointKey, input_files: Iterable[InputFile]) -> str | None:
        """The reason why the run of `key` cannot reuse the records, or None."""
        if self.key is None or not self.records:
            return "it finished no split that can be reused"
        if self.key.version != key.version:
            return f"it ran bigquant_spark {self.key.version}"
        if self.key.model_hash != key.model_hash:
            return "it used another model"
        if change := describe_option_change(self.key.options, key.options):
            return f"it had {change}"
        if key.shard_count and self.key.listing_digest != key.listing_digest:
            return "an input file was added, changed or deleted, and the shards of a text input span all its files"
        current_files = {WHOLE_INPUT, *map(redact_file, input_files)}
        for file, _, _ in (input_range for record in self.records for input_range in record.ranges):
            if file not in current_files:
                return f"{file.path} has changed or is no longer part of the input"
        if (self.key.schema, self.key.shard_count) != (key.schema, key.shard_count):
            return "the output's columns or the division of the input have changed"
        return None


def compute_listing_digest(listing: Listing) -> str:
    files = [redact_file(file) for file in listing.files if file not in listing.excluded_files]
    return hashlib.sha256(json.dumps(files).encode()).hexdigest()


def create_checkpoint(file_system: FileSystem, run_id: str, key: CheckpointKey | None) -> Checkpoint:
    """Replaces all others. With no `key`, it only stages files and cannot be resumed."""
    delete_checkpoints(file_system)
    checkpoint = Checkpoint(CHECKPOINT_PREFIX + run_id, key)
    file_system.create_directory(checkpoint.directory)
    if key:
        content = json.dumps(dataclasses.asdict(key), indent=2).encode()
        file_system.write_bytes(f"{checkpoint.directory}/{_KEY_FILE}", content)
    return checkpoint


def load_checkpoint(file_system: FileSystem) -> Checkpoint | None:
    """The checkpoint that an interrupted run left, with no records if it is unusable."""
    checkpoints = [_read_checkpoint(file_system, name) for name in _list_checkpoints(file_system)]
    # An S3 server with real directories, such as SeaweedFS, may still list those of deleted objects.
    checkpoints = [entry for entry in checkpoints if entry.key or file_system.list_files(entry.directory)]
    return max(checkpoints, key=lambda checkpoint: len(checkpoint.records), default=None)


def delete_checkpoints(file_system: FileSystem, kept: Checkpoint | None = None) -> None:
    for name in _list_checkpoints(file_system):
        if kept and name == kept.directory:
            continue
        try:
            file_system.delete_path(f"{name}/{_KEY_FILE}")
            file_system.delete_path(name)
        except OSError, Py4JError:  # another user's files, or tasks that are still writing
            _log.warning(
                "Cannot delete %s. The next run retries.", redact_credentials(file_system.get_uri(name))
            )


def _list_checkpoints(file_system: FileSystem) -> list[str]:
    return sorted(name for name in file_system.list_directory() if name.startswith(CHECKPOINT_PREFIX))


def _read_checkpoint(file_system: FileSystem, directory: str) -> Checkpoint:
    checkpoint = Checkpoint(directory)
    if not file_system.exists(f"{directory}/{_KEY_FILE}"):
        return checkpoint
    try:
        key = CheckpointKey(**json.loads(file_system.read_bytes(f"{directory}/{_KEY_FILE}")))
    except ValueError, TypeError:  # its run was killed while writing it
        return checkpoint
    sizes = {path: status.size for path, status in file_system.list_files(checkpoint.data_directory).items()}

    def read_record(name: str) -> SplitRecord | None:
        try:
            record = SplitRecord.from_json(file_system.read_bytes(f"{checkpoint.records_directory}/{name}"))
        except ValueError, KeyError, TypeError:
            return None
        return record if all(sizes.get(file.path) == file.size for file in record.files) else None

    records = file_system.map_files(
        read_record, sorted(file_system.list_directory(checkpoint.records_directory))
    )
    return Checkpoint(directory, key, select_disjoint_records(filter(None, records)))


def select_disjoint_records(records: Iterable[SplitRecord]) -> list[SplitRecord]:
    """Omits each record that overlaps an earlier one, as that of a retried or speculative task does."""
    covered: dict[str, list[tuple[int, int]]] = defaultdict(list)  # the sorted ranges of each file

    def is_covered(path: str, start: int, stop: int) -> bool:
        index = bisect.bisect_left(covered[path], (stop,))
        return index > 0 and covered[path][index - 1][1] > start

    selected = []
    for record in records:
        if not any(is_covered(file.path, start, stop) for file, start, stop in record.ranges):
            selected.append(record)
            for file, start, stop in record.ranges:
                bisect.insort(covered[file.path], (start, stop))
    return selected
