"""A user's rows, read one batch at a time and split into calibration rows and held-out rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.model import Model
from bigquant_spark.postprocessing.agreement import TaskPostprocessor
from bigquant_spark.preprocessing import PreprocessedBatch
from bigquant_spark.preprocessing.rows import get_column_names
from bigquant_spark.preprocessing.validation import filter_row_values
from bigquant_spark.progress import show_progress
from bigquant_spark.quantization import config
from bigquant_spark.runtime import Batch


class Dataset:
    """Rows that can be read more than once.

    Counts and indices refer to the graph's rows, so a text has one for each of its windows or chunks.

    Args:
        model: The model whose preprocessor reads the rows.
        rows: Rows in any form that `predict` takes.

    Raises:
        InputError: There are no rows.
    """

    def __init__(self, model: Model, rows: Any) -> None:
        self._model = model
        self._rows = list(rows) if isinstance(rows, Iterator) else rows
        self.row_count = model.count_rows(self._rows)
        self.column_names = get_column_names(model.graph, self._rows)
        if not self.row_count:
            raise InputError(
                "There are no rows to measure on. Pass some, such as a sample of those to score."
            )

    @property
    def max_validation_rows(self) -> int:
        """How many rows fit in the validator's memory, together with their float outputs."""
        graph = self._model.graph
        io_types = (*graph.inputs.values(), *self._model.output_types.values())
        row_size = sum(tensor_type.get_max_row_size(graph.max_tokens) for tensor_type in io_types)
        return max(2, config.MAX_VALIDATION_BYTES // (row_size * np.float32().itemsize))

    def iterate_batches(self, description: str, indices: np.ndarray | None = None) -> Iterator[Batch]:
        """Yields preprocessed rows, and shows a progress bar.

        Args:
            description: The label of the progress bar.
            indices: The sorted indices of the rows to yield. The default is all rows.
        """
        for rows, batch_indices in self._iterate_selections(description, indices):
            yield rows.batch.take_rows(self._model.graph, batch_indices)

    def iterate_preprocessed(
        self, description: str, indices: np.ndarray | None = None
    ) -> Iterator[PreprocessedBatch]:
        """As `iterate_batches`, with the postprocessor's metadata. `indices` has all or none of a row's segments."""
        for rows, batch_indices in self._iterate_selections(description, indices):
            segment_counts = _get_segment_counts(rows)
            is_selected = np.isin(np.cumsum(segment_counts) - 1, batch_indices)
            yield PreprocessedBatch(
                rows.batch.take_rows(self._model.graph, batch_indices),
                errors={},
                metadata=filter_row_values(rows.metadata, is_selected),
                segment_counts=filter_row_values(rows.segment_counts, is_selected),
            )

    def split_indices(self, max_holdout_rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of the calibration rows, and of at most `max_holdout_rows` held-out rows.

        The split is random, because the rows may be sorted.
        """
        indices = np.arange(self.row_count)
        if self.row_count < config.MIN_ROWS_TO_SPLIT:
            return indices[:0], indices
        holdout_count = min(
            self.row_count // config.HOLDOUT_DIVISOR,
            max_holdout_rows,
            config.MAX_HOLDOUT_ROWS,
            self.max_validation_rows,
        )
        holdout_indices = self.sample_whole_rows(holdout_count)
        return np.setdiff1d(indices, holdout_indices), holdout_indices

    def sample_whole_rows(self, count: int) -> np.ndarray:
        """Returns a seeded sample of `count` sorted indices, which includes the sample of any smaller `count`.

        A task's prediction needs all the segments of a row, so the last row that is drawn may exceed `count`.
        """
        postprocessor = self._model.postprocessor
        if not (isinstance(postprocessor, TaskPostprocessor) and postprocessor.merges_segments):
            return sample_indices(np.arange(self.row_count), count)
        batches = self._model.iterate_preprocessed(self._rows)
        segment_counts = np.concatenate(list(map(_get_segment_counts, batches)))
        order = np.random.default_rng(0).permutation(len(segment_counts))
        drawn_count = np.searchsorted(np.cumsum(segment_counts[order]), count) + 1
        is_held_out = np.isin(np.arange(len(order)), order[:drawn_count])
        return np.flatnonzero(np.repeat(is_held_out, segment_counts))

    def _iterate_selections(
        self, description: str, indices: np.ndarray | None
    ) -> Iterator[tuple[PreprocessedBatch, np.ndarray]]:
        """Yields each batch that has some of `indices`, with those indices relative to its first row."""
        if indices is None:
            indices = np.arange(self.row_count)
        first_row = 0
        with show_progress(description) as update_progress:
            for rows in self._model.iterate_preprocessed(self._rows):
                start, stop = np.searchsorted(indices, [first_row, first_row + rows.batch.row_count])
                if start < stop:
                    yield rows, indices[start:stop] - first_row
                    update_progress(int(stop), len(indices))
                first_row += rows.batch.row_count


def _get_segment_counts(rows: PreprocessedBatch) -> np.ndarray:
    if rows.segment_counts is None:
        return np.ones(rows.batch.row_count, int)
    return np.asarray(rows.segment_counts)


def sample_indices(indices: np.ndarray, max_count: int) -> np.ndarray:
    """Returns a seeded random sample of at most `max_count` of the `indices`, sorted."""
    return np.sort(np.random.default_rng(0).permutation(indices)[:max_count])
