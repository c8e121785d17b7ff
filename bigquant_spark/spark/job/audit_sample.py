"""The audit's part in a worker: samples a split's rows by their hashes, and counts the rows that have drifted."""

import json
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bigquant_spark.model import Model, QuantizedModel
from bigquant_spark.model.scoring import BatchObserver
from bigquant_spark.preprocessing import arrow
from bigquant_spark.preprocessing.rows import slice_columns
from bigquant_spark.preprocessing.tensor import TensorPreprocessor
from bigquant_spark.preprocessing.validation import run_preprocessor
from bigquant_spark.runtime import Batch
from bigquant_spark.spark.broadcast.model_handle import ModelHandle
from bigquant_spark.spark.job.row_hashes import hash_columns, hash_tensors, hash_tensors_coarsely

_METADATA_KEY = b"audit"
# Most batches have only a few candidates, for which an Arrow table or a sort costs as much as hashing all rows.
_BUFFERED_ROWS = 64
# A row of tensors takes this many high bits of its priority from the coarse hash, which rules out most rows.
_COARSE_BITS = 32


class SampleRule(NamedTuple):
    """Selects the `max_rows` distinct rows of lowest priority, among those whose priority is below `fraction`.

    A row's priority is its hash, scaled to [0, 1). So the union of the splits' samples contains the whole input's.
    """

    fraction: float
    max_rows: int


@dataclass
class DriftCounts:
    rows: int = 0
    out_of_range_rows: int = 0
    unknown_categories: Counter[str] = field(default_factory=Counter)  # by input name

    def add_batch(self, model: Model, batch: Batch) -> None:
        self.rows += batch.row_count
        if (
            isinstance(model, QuantizedModel)
            and (outliers := model.input_limits.find_outliers(batch)) is not None
        ):
            self.out_of_range_rows += len(outliers)
        for name, codes in batch.arrays.items():
            if (vocabulary := model.preprocessor.get_vocabulary(name)) is not None:
                self.unknown_categories[name] += int(np.count_nonzero(codes == len(vocabulary)))

    def merge(self, other: DriftCounts) -> None:
        self.rows += other.rows
        self.out_of_range_rows += other.out_of_range_rows
        self.unknown_categories.update(other.unknown_categories)


class AuditSample:
    """The rows that any of `rules` selects among those added so far.

    Attributes:
        drift: The counts over all valid rows, if `samples_tensors` holds for the model.
    """

    def __init__(self, rules: Sequence[SampleRule]) -> None:
        self._rules = rules
        self._tables: list[pa.Table] = []
        self._priorities: list[np.ndarray] = []
        self._priority_limit = max((rule.fraction for rule in rules), default=0)
        self._row_count = 0
        self._merged_row_count = 0
        self.drift = DriftCounts()

    def select_below_limit(self, priorities: np.ndarray) -> np.ndarray:
        """A superset of `select_candidates`, for which lower bounds of the priorities suffice."""
        return np.flatnonzero(priorities < self._priority_limit)

    def select_candidates(self, priorities: np.ndarray) -> np.ndarray:
        """The indices of the `priorities` whose rows may enter the sample."""
        indices = self.select_below_limit(priorities)
        return indices[self._select_rows(priorities[indices])] if len(indices) > _BUFFERED_ROWS else indices

    def add_rows(self, columns: Sequence[pa.Array | pa.ChunkedArray], priorities: np.ndarray) -> None:
        self._tables.append(_build_table(columns))
        self._priorities.append(priorities)
        self._row_count += len(priorities)
        if self._row_count >= 2 * self._merged_row_count:  # so that merging takes linear time in all
            self.merge_rows()

    def merge_rows(self) -> pa.Table | None:
        """Drops the rows that no rule selects, and returns the others in the order of their priorities."""
        if not self._tables:
            return None
        priorities = np.concatenate(self._priorities)
        indices = self._select_rows(priorities)
        table = pa.concat_tables(self._tables, promote_options="permissive").take(
            arrow.build_number_array(indices)
        )
        priorities = priorities[indices]
        self._tables, self._priorities = [table], [priorities]
        self._row_count = self._merged_row_count = len(priorities)
        self._priority_limit = max(
            min(fraction, priorities[max_rows - 1]) if len(priorities) >= max_rows else fraction
            for fraction, max_rows in self._rules
        )
        return table

    def _select_rows(self, priorities: np.ndarray) -> np.ndarray:
        distinct, indices = np.unique(priorities, return_index=True)
        count = max(
            min(max_rows, int(np.searchsorted(distinct, fraction))) for fraction, max_rows in self._rules
        )
        return indices[:count]

    def to_bytes(self) -> bytes:
        """An Arrow IPC stream, whose last column holds the priorities."""
        rows = self.merge_rows()
        columns = [] if rows is None else [*rows.columns, arrow.build_number_array(self._priorities[0])]
        metadata = {"rules": self._rules, "drift": vars(self.drift)}
        table = _build_table(columns).replace_schema_metadata({_METADATA_KEY: json.dumps(metadata)})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return sink.getvalue().to_pybytes()

    @classmethod
    def from_parts(cls, parts: Sequence[bytes]) -> AuditSample:
        """The sample of all the rows, from the result of `to_bytes` for each split."""
        tables = [pa.ipc.open_stream(part).read_all() for part in parts]
        documents = [json.loads(table.schema.metadata[_METADATA_KEY]) for table in tables]
        sample = cls([SampleRule(*rule) for rule in documents[0]["rules"]] if parts else [])
        for table, document in zip(tables, documents, strict=True):
            sample.drift.merge(DriftCounts(**document["drift"]))
            if table.num_rows:
                *columns, priorities = table.columns
                sample.add_rows(columns, arrow.view_numbers(priorities.combine_chunks()))
        return sample


class AuditCollector:
    """The `StatisticsCollector` of the audit."""

    def __init__(self, model_handle: ModelHandle, rules: Sequence[SampleRule]) -> None:
        self._model = model_handle.get_model()
        self._sample = AuditSample(rules)
        self._lock = threading.Lock()
        # For each batch, its candidates' tensors and the lower bounds of their priorities.
        self._buffered_arrays: list[list[np.ndarray]] = []
        self._buffered_row_count = 0

    def add_batch(self, inputs: Sequence[pa.Array]) -> None:
        if observe_batch := self.start_batch(inputs):
            columns = slice_columns(inputs, 0, len(inputs[0]))
            observe_batch(run_preprocessor(self._model.preprocessor, self._model.graph, columns, 1).batch)

    def start_batch(self, inputs: Sequence[pa.Array]) -> BatchObserver | None:
        if not len(inputs[0]):
            return None
        if samples_tensors(self._model):
            return self._add_tensors
        columns = list(map(arrow.decode_array, inputs))
        priorities = _convert_to_priorities(hash_columns(columns))
        if len(indices := self._sample.select_candidates(priorities)):
            index_array = arrow.build_number_array(indices)
            self._sample.add_rows([column.take(index_array) for column in columns], priorities[indices])
        return None

    def to_bytes(self) -> bytes:
        self._flush_tensors()
        return self._sample.to_bytes()

    def _add_tensors(self, batch: Batch) -> None:
        if not batch.row_count:
            return
        tensors = [batch.arrays[name] for name in self._model.graph.inputs]
        lower_bounds = _convert_to_priorities(hash_tensors_coarsely(tensors), _COARSE_BITS)
        with self._lock:
            self._sample.drift.add_batch(self._model, batch)
            if len(indices := self._sample.select_below_limit(lower_bounds)):
                self._buffered_arrays.append([array[indices] for array in (*tensors, lower_bounds)])
                self._buffered_row_count += len(indices)
            if self._buffered_row_count > _BUFFERED_ROWS:
                self._flush_tensors()

    def _flush_tensors(self) -> None:
        if self._buffered_arrays:
            *tensors, lower_bounds = map(np.concatenate, zip(*self._buffered_arrays, strict=True))
            priorities = lower_bounds + _convert_to_priorities(hash_tensors(tensors)) * 2.0**-_COARSE_BITS
            if len(indices := self._sample.select_candidates(priorities)):
                columns = [arrow.build_nested_array(tensor[indices]) for tensor in tensors]
                self._sample.add_rows(columns, priorities[indices])
        self._buffered_arrays = []
        self._buffered_row_count = 0


def samples_tensors(model: Model) -> bool:
    """Whether the sample holds the graph's inputs instead of the columns, and drift is counted in every row.

    A model of numbers is so fast that reading its columns a second time would add a quarter to the scoring time.
    """
    return isinstance(model.preprocessor, TensorPreprocessor) and not model.graph.max_tokens


def _convert_to_priorities(hashes: np.ndarray, bit_count: int = 53) -> np.ndarray:
    """The highest `bit_count` bits of `hashes`, scaled to [0, 1)."""
    return (hashes >> 64 - bit_count).view(np.int64) * 2.0**-bit_count


def _build_table(columns: Sequence[pa.Array | pa.ChunkedArray]) -> pa.Table:
    return pa.Table.from_arrays(list(columns), [f"column {index}" for index in range(len(columns))])
