"""Scores rows with one pair of processors: a model's own, or those for a call's postprocessor."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bigquant_spark.errors import InputError
from bigquant_spark.graph import Graph
from bigquant_spark.model import nested_scoring
from bigquant_spark.model.scoring import (
    BatchObserver,
    ScoreResult,
    ScoringLoop,
    build_result_type,
    raise_first_error,
)
from bigquant_spark.native import Engine
from bigquant_spark.postprocessing import OutputSignature, Postprocessor, RawOutputs
from bigquant_spark.preprocessing import Column, PreprocessedBatch, Preprocessor, arrow
from bigquant_spark.preprocessing.lazy_arrow import pa
from bigquant_spark.preprocessing.rows import check_lengths, read_rows
from bigquant_spark.preprocessing.validation import run_preprocessor

type ColumnNames = Sequence[str] | None


class Task:
    """Implements the methods of `Model` that have the same names, and that are documented there.

    Attributes:
        preprocessor: The result of the postprocessor's `adapt_preprocessor`.
        postprocessor: The result of its `resolve_defaults`.
    """

    def __init__(
        self,
        graph: Graph,
        signature: OutputSignature,
        scoring_loop: ScoringLoop,
        preprocessor: Preprocessor,
        postprocessor: Postprocessor,
    ) -> None:
        self._graph = graph
        self._signature = signature
        self._scoring_loop = scoring_loop
        self.preprocessor = preprocessor
        self.postprocessor = postprocessor
        self._checked_types: list[pa.DataType] | None = None

    def predict(self, rows: Any, column_names: ColumnNames, threads: int) -> list[Any] | dict[str, Any]:
        """Returns each row's Python value, or the graph's outputs by name if those are the predictions."""
        preprocessor, columns = read_rows(self._graph, self.preprocessor, rows, column_names)
        if nested_scoring.find_splitters(preprocessor, columns):
            result = self._score_columns(columns, threads).result
            raise_first_error(nested_scoring.read_errors(result), 0)
            return result.field("prediction").to_pylist()
        if type(self.postprocessor) is RawOutputs:
            return self._scoring_loop.predict_arrays(preprocessor, columns, threads)
        return self._scoring_loop.predict_values(preprocessor, self.postprocessor, columns, threads)

    def score_arrow(
        self, columns: Sequence[pa.Array], threads: int, observe_batch: BatchObserver | None
    ) -> ScoreResult:
        column_types = [column.type for column in columns]
        if column_types != self._checked_types:
            self.check_columns(
                [pa.field(f"column {index}", data_type) for index, data_type in enumerate(column_types)]
            )
            self._checked_types = column_types
        check_lengths(columns)
        return self._score_columns(columns, threads, observe_batch)

    def _score_columns(
        self, columns: Sequence[Column], threads: int, observe_batch: BatchObserver | None = None
    ) -> ScoreResult:
        score_items = functools.partial(
            self._scoring_loop.score_arrow,
            self.preprocessor,
            self.postprocessor,
            threads=threads,
            observe_batch=observe_batch,
        )
        splitters = nested_scoring.find_splitters(self.preprocessor, columns)
        return nested_scoring.score_nested_rows(splitters, score_items, columns, threads)

    def check_columns(self, fields: Sequence[pa.Field]) -> None:
        decoded_fields = [field.with_type(arrow.get_value_type(field.type)) for field in fields]
        self.preprocessor.check_columns(self._graph, decoded_fields)

    def has_list_inputs(self, fields: Sequence[pa.Field]) -> bool:
        has_lists = any(arrow.is_list(arrow.get_value_type(field.type)) for field in fields)
        return has_lists and self.preprocessor.accepts_lists

    def get_result_type(self, list_inputs: bool) -> pa.StructType:
        if list_inputs and not self.preprocessor.accepts_lists:
            raise InputError("list_inputs applies to a model that takes text, and this one does not.")
        prediction_type = self.postprocessor.get_prediction_type(self._signature)
        for splitter in reversed(nested_scoring.list_splitters(self.preprocessor, (list_inputs,))):
            prediction_type = splitter.get_prediction_type(prediction_type)
        return build_result_type(prediction_type)

    def estimate_item_count(self) -> int:
        """An upper estimate of the number of chunks in one row, which is 1 without chunking."""
        splitter = self.preprocessor.splitter
        return splitter.estimate_item_count() if splitter else 1

    def estimate_prediction_bytes(self) -> int:
        return self.estimate_item_count() * self.postprocessor.estimate_row_bytes(self._signature)

    def find_row_errors(self, columns: Sequence[Column]) -> Mapping[int, str]:
        def find_item_errors(items: Sequence[Column]) -> Mapping[int, str]:
            return run_preprocessor(self.preprocessor, self._graph, items, 1).errors

        splitters = nested_scoring.find_splitters(self.preprocessor, columns)
        return nested_scoring.find_row_errors(splitters, find_item_errors, columns)

    def split_rows(self, rows: Any, column_names: ColumnNames) -> list[tuple[Any, ...]] | None:
        preprocessor, columns = read_rows(self._graph, self.preprocessor, rows, column_names)
        splitters = nested_scoring.find_splitters(preprocessor, columns)
        if not splitters:
            return None
        item_columns = nested_scoring.iterate_items(splitters, columns)
        return [item for items in item_columns for item in zip(*items, strict=True)]

    def count_rows(self, rows: Any, column_names: ColumnNames) -> int:
        preprocessor, columns = read_rows(self._graph, self.preprocessor, rows, column_names)
        if self.postprocessor.merges_segments or nested_scoring.find_splitters(preprocessor, columns):
            return sum(result.batch.row_count for result in self._iterate_items(preprocessor, columns))
        return len(columns[0])

    def iterate_preprocessed(self, rows: Any, column_names: ColumnNames) -> Iterator[PreprocessedBatch]:
        return self._iterate_items(*read_rows(self._graph, self.preprocessor, rows, column_names))

    def _iterate_items(
        self, preprocessor: Preprocessor, columns: Sequence[Column]
    ) -> Iterator[PreprocessedBatch]:
        threads = Engine.model.resolve_thread_count()
        splitters = nested_scoring.find_splitters(preprocessor, columns)
        return (
            preprocessed
            for items in nested_scoring.iterate_items(splitters, columns)
            for preprocessed in self._scoring_loop.iterate_preprocessed(preprocessor, items, threads)
        )
