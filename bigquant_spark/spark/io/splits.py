"""Input splits: parts of files that a worker reads directly, so that their rows do not pass through the JVM."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from bigquant_spark.model.scoring import BatchObserver
from bigquant_spark.preprocessing import arrow
from bigquant_spark.spark.io.listing import InputFile
from bigquant_spark.spark.tasks import Batches, deserialize_value, read_task_indices, serialize_value
from bigquant_spark.spark.worker import Scorer

# Stands for all files in a range of shards, which divide the rows of a text input regardless of their file.
WHOLE_INPUT = InputFile("", 0, 0)


class SplitBatch(NamedTuple):
    columns: dict[str, pa.Array]
    errors: dict[int, str]  # by row index, for the rows that could not be read


class InputSplit(Protocol):
    @property
    def row_count(self) -> int: ...

    @property
    def estimated_bytes(self) -> int: ...

    def read_batches(self, names: Sequence[str], max_rows: int) -> Iterator[SplitBatch]:
        """Reads at least the columns `names`, in batches of at most `max_rows`."""


class InputRange(NamedTuple):
    """The rows from `start` to `stop` of one version of a file, or those shards of WHOLE_INPUT."""

    file: InputFile
    start: int
    stop: int


class InputBatch(NamedTuple):
    """Rows that are ready for scoring. `errors` has a message for each row that could not be read."""

    inputs: list[pa.Array]
    kept: list[pa.Array]
    errors: pa.Array | None


class TaskInput(NamedTuple):
    """What one task reads. `blank_line_counts`, by path, is complete once `batches` is exhausted."""

    ranges: list[InputRange]
    batches: Iterator[InputBatch]
    blank_line_counts: Mapping[str, int] = {}


# Takes the batches that `mapInArrow` passes to a task.
TaskReader = Callable[[Batches], TaskInput]


class Task(NamedTuple):
    splits: Sequence[InputSplit]
    ranges: Sequence[InputRange] = ()  # the input that `splits` cover, if a checkpoint records it


def serialize_tasks(tasks: Iterable[Task]) -> list[bytes]:
    """Every task's closure holds the whole list, so each entry is compressed, and unpickled only by its task."""
    return list(map(serialize_value, tasks))


@dataclass(frozen=True)
class SplitReader:
    """Reads the splits of the tasks in a partition of `create_task_indices`.

    Attributes:
        serialized_tasks: The result of `serialize_tasks`.
        input_names: The columns to score.
        kept_names: The columns to return, before the scorer's results.
        max_rows: The maximum row count of a batch.
    """

    serialized_tasks: list[bytes]
    input_names: list[str]
    kept_names: list[str]
    max_rows: int

    def read_task(self, task_batches: Batches) -> TaskInput:
        indices = read_task_indices(task_batches)
        tasks = [deserialize_value(self.serialized_tasks[index]) for index in indices]
        ranges = [input_range for task in tasks for input_range in task.ranges]
        return TaskInput(ranges, self._read_splits(split for task in tasks for split in task.splits))

    def _read_splits(self, splits: Iterable[InputSplit]) -> Iterator[InputBatch]:
        names = list(dict.fromkeys(self.input_names + self.kept_names))
        for split in splits:
            for columns, errors in split.read_batches(names, self.max_rows):
                inputs = [columns[name] for name in self.input_names]
                kept = [columns[name] for name in self.kept_names]
                error_column = arrow.build_string_array(errors, len(columns[names[0]])) if errors else None
                yield InputBatch(inputs, kept, error_column)


def score_batch(
    scorer: Scorer, batch: InputBatch, observe_batch: BatchObserver | None = None
) -> list[pa.Array]:
    """The kept columns, followed by the result columns."""
    result = scorer.score(batch.inputs, observe_batch)
    predictions, errors, *other_fields = map(result.field, range(result.type.num_fields))
    if batch.errors is not None:  # a read error replaces the model's "null input"
        errors = pc.coalesce(batch.errors, errors)
    return [*batch.kept, predictions, errors, *other_fields]


def create_typed_batch(columns: Sequence[pa.Array], schema: pa.Schema) -> pa.RecordBatch:
    typed_columns = [
        column if column.type == data_type else arrow.decode_array(column).cast(data_type)
        for column, data_type in zip(columns, schema.types, strict=True)
    ]
    return pa.RecordBatch.from_arrays(typed_columns, schema=schema)
