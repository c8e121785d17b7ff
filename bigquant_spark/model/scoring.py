"""The scoring loop: splits rows into chunks, and preprocesses, runs and postprocesses each."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.model.executor import Executor, Outputs
from bigquant_spark.model.row_selection import RowSelection, select_rows
from bigquant_spark.native import Engine
from bigquant_spark.postprocessing import OutputBatch, OutputSignature, Postprocessor, RawOutputs
from bigquant_spark.preprocessing import Column, PreprocessedBatch, Preprocessor, RowErrors, arrow
from bigquant_spark.preprocessing.casts import cast_numpy
from bigquant_spark.preprocessing.lazy_arrow import pa
from bigquant_spark.preprocessing.rows import slice_columns
from bigquant_spark.preprocessing.tensor import NUMERIC_KINDS
from bigquant_spark.preprocessing.validation import filter_row_values, run_preprocessor
from bigquant_spark.runtime import Batch
from bigquant_spark.runtime.micro_batches import partition_rows

# A chunk has about this many bytes of inputs and outputs for each thread, which bounds the working memory.
_CHUNK_BYTES = 2 << 20


# Takes the graph's inputs for the valid rows of a chunk. Several threads may call it at once.
type BatchObserver = Callable[[Batch], None]


class ScoreResult:
    """The result of `Model.score_arrow`. It can be unpacked or indexed as `result, truncated`.

    Attributes:
        result: A struct of `prediction` and `prediction_error` for each row.
        is_truncated: A mask of the rows that were truncated to the model's length limit.
    """

    def __init__(self, result: pa.StructArray, is_truncated: np.ndarray) -> None:
        self.result = result
        self.is_truncated = is_truncated

    @property
    def truncated(self) -> int:
        """The number of truncated rows."""
        return int(np.count_nonzero(self.is_truncated))

    def __iter__(self) -> Iterator[Any]:
        return iter((self.result, self.truncated))

    def __getitem__(self, index: int) -> Any:
        return tuple(iter(self))[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScoreResult) and tuple(self) == tuple(other)

    def __repr__(self) -> str:
        return f"ScoreResult(result={self.result!r}, truncated={self.truncated})"


class _ScoredChunk(NamedTuple):
    """`outputs` has the rows that are not in `errors`, whose keys count from the start of the chunk."""

    rows: range
    outputs: OutputBatch
    errors: Mapping[int, str]
    is_truncated: np.ndarray | None


def build_result_type(prediction_type: pa.DataType) -> pa.StructType:
    return pa.struct([("prediction", prediction_type), ("prediction_error", pa.string())])


class ScoringLoop:
    """Scores columns of any length. Its `threads` parameters are resolved thread counts."""

    def __init__(self, executor: Executor, signature: OutputSignature) -> None:
        self._executor = executor
        self._signature = signature
        self._graph = graph = executor.graph
        tensor_types = (*graph.inputs.values(), *signature.types.values())
        row_bytes = sum(tensor_type.get_max_row_bytes(graph.max_tokens) for tensor_type in tensor_types)
        self._chunk_row_count = max(1, _CHUNK_BYTES // max(row_bytes, 1))
        if not graph.max_tokens:  # rounds up to a multiple of the micro-batch size
            self._chunk_row_count += -self._chunk_row_count % executor.session.capacity.max_rows
        self._input_specs = [
            (name, np.dtype(input_type.dtype), input_type.shape) for name, input_type in graph.inputs.items()
        ]
        self._cached_prediction_type: tuple[Postprocessor | None, pa.DataType] = None, None

    def try_predict_tensors(self, rows: Any, threads: int) -> Outputs | None:
        """A fast path for valid rows in arrays of the inputs' shapes; otherwise returns None.

        The general path's overhead exceeds a small model's run time. The graph must have no token axis.
        """
        if type(rows) is np.ndarray and len(self._input_specs) == 1:
            rows = {self._input_specs[0][0]: rows}
        elif type(rows) is not dict or not 0 < len(rows) == len(self._input_specs):
            return None
        row_count = None
        arrays = {}
        errors = RowErrors()
        for name, dtype, shape in self._input_specs:
            array = rows.get(name)
            if type(array) is not np.ndarray or not array.ndim or array.dtype.kind not in NUMERIC_KINDS:
                return None
            if row_count is None:
                row_count = len(array)
            # One thread with no cast allocates only the result, so its rows need no chunks.
            is_bounded = row_count <= self._chunk_row_count or (threads == 1 and array.dtype == dtype)
            if array.shape != (row_count, *shape) or not row_count or not is_bounded:
                return None
            arrays[name] = cast_numpy(array, dtype, errors)
        if errors:
            return None
        outputs, errors = self._executor.run_batch(Batch(arrays), threads)
        if errors:
            raise_first_error(errors, 0)
        return outputs

    def predict_arrays(
        self, preprocessor: Preprocessor, columns: Sequence[Column], threads: int
    ) -> dict[str, Any]:
        """An array for each output, or a list of arrays if it is ragged. Raises InputError for an invalid row."""
        selection = select_rows(preprocessor, columns)
        row_count = selection.row_count
        results: dict[str, Any] = {}
        for name, output_type in self._signature.types.items():
            if output_type.is_ragged:
                results[name] = [None] * row_count
            else:
                results[name] = np.empty((row_count, *output_type.shape), output_type.dtype)

        def store_outputs(chunk: _ScoredChunk) -> None:
            raise_first_error(chunk.errors, chunk.rows.start, selection)
            token_offsets = chunk.outputs.token_offsets
            if chunk.outputs.segment_counts is not None:
                raise _create_segments_error(RawOutputs())
            for name, values in chunk.outputs.arrays.items():
                if token_offsets is not None and self._signature.types[name].is_ragged:
                    results[name][chunk.rows.start : chunk.rows.stop] = np.split(values, token_offsets[1:-1])
                else:
                    results[name][chunk.rows.start : chunk.rows.stop] = values

        self._map_chunks(preprocessor, selection, threads, store_outputs)
        return {name: selection.expand_values(values) for name, values in results.items()}

    def predict_values(
        self,
        preprocessor: Preprocessor,
        postprocessor: Postprocessor,
        columns: Sequence[Column],
        threads: int,
    ) -> list[Any]:
        """Each row's prediction as a Python value. Raises InputError for an invalid row."""
        prediction_type = self._get_prediction_type(postprocessor)
        selection = select_rows(preprocessor, columns)

        def convert_to_python(chunk: _ScoredChunk) -> list[Any]:
            raise_first_error(chunk.errors, chunk.rows.start, selection)
            return self._postprocess_chunk(postprocessor, prediction_type, chunk).to_pylist()

        chunk_values = self._map_chunks(preprocessor, selection, threads, convert_to_python)
        return selection.expand_values(list(itertools.chain(*chunk_values)))

    def score_arrow(
        self,
        preprocessor: Preprocessor,
        postprocessor: Postprocessor,
        columns: Sequence[Column],
        threads: int,
        observe_batch: BatchObserver | None = None,
    ) -> ScoreResult:
        """A prediction or an error for each row."""
        prediction_type = self._get_prediction_type(postprocessor)
        selection = select_rows(preprocessor, columns)
        is_truncated = np.zeros(selection.row_count, bool)

        def convert_to_arrow(chunk: _ScoredChunk) -> pa.StructArray:
            if chunk.is_truncated is not None:
                is_truncated[chunk.rows.start : chunk.rows.stop] = chunk.is_truncated
            if chunk.errors:
                errors = arrow.build_string_array(chunk.errors, len(chunk.rows))
            else:
                errors = pa.nulls(len(chunk.rows), pa.string())
            predictions = self._postprocess_chunk(postprocessor, prediction_type, chunk)
            return arrow.build_struct_array({"prediction": predictions, "prediction_error": errors})

        results = self._map_chunks(preprocessor, selection, threads, convert_to_arrow, observe_batch)
        if not results:
            return ScoreResult(pa.nulls(0, build_result_type(prediction_type)), is_truncated)
        result = results[0] if len(results) == 1 else pa.concat_arrays(results)
        return ScoreResult(selection.expand_values(result), selection.expand_values(is_truncated))

    def iterate_preprocessed(
        self, preprocessor: Preprocessor, columns: Sequence[Column], threads: int
    ) -> Iterator[PreprocessedBatch]:
        """The preprocessor's result for each chunk. Raises InputError for an invalid row."""
        preprocessor = preprocessor.with_static_shapes()
        for rows in self._split_rows(preprocessor, len(columns[0]), threads):
            preprocessed = run_preprocessor(
                preprocessor, self._graph, slice_columns(columns, rows.start, rows.stop), threads
            )
            raise_first_error(preprocessed.errors, rows.start)
            yield preprocessed

    def _get_prediction_type(self, postprocessor: Postprocessor) -> pa.DataType:
        cached_postprocessor, prediction_type = self._cached_prediction_type
        if postprocessor != cached_postprocessor:
            prediction_type = postprocessor.get_prediction_type(self._signature)
            self._cached_prediction_type = postprocessor, prediction_type
        return prediction_type

    def _split_rows(self, preprocessor: Preprocessor, row_count: int, threads: int) -> list[range]:
        """Chunks that are large enough for all threads to share."""
        self._executor.check_not_released()
        step = (
            min(max(self._chunk_row_count, preprocessor.min_batch_rows), preprocessor.max_batch_rows)
            * threads
        )
        return [range(start, min(start + step, row_count)) for start in range(0, row_count, step)]

    def _map_chunks[T](
        self,
        preprocessor: Preprocessor,
        selection: RowSelection,
        threads: int,
        convert_chunk: Callable[[_ScoredChunk], T],
        observe_batch: BatchObserver | None = None,
    ) -> list[T]:
        """Scores each chunk and applies `convert_chunk`. If several chunks raise, the earliest one's error wins."""
        row_count = selection.row_count
        chunks = self._split_rows(preprocessor, row_count, threads)
        if chunks:  # packing frees the unpacked weights, whose memory a tokenizer or a decoder then reuses
            self._executor.session.prepare_plan()
        threads_per_chunk = threads
        if len(chunks) > 1 and threads > 1 and not self._graph.max_tokens:
            # All rows cost the same, so each thread can take entire chunks and never wait for another.
            chunks = partition_rows(row_count, len(chunks[0]) // threads, threads)
            threads_per_chunk = 1
        failed_chunk_start = row_count

        def process_chunk(rows: range) -> Any:
            nonlocal failed_chunk_start
            if rows.start > failed_chunk_start:
                return None
            try:
                chunk = self._score_chunk(preprocessor, selection, rows, threads_per_chunk, observe_batch)
                return convert_chunk(chunk)
            except BaseException:
                failed_chunk_start = rows.start
                raise

        tasks = [partial(process_chunk, rows) for rows in chunks]
        return Engine.model.invoke_and_wait(tasks, threads // threads_per_chunk)

    def _score_chunk(
        self,
        preprocessor: Preprocessor,
        selection: RowSelection,
        rows: range,
        threads: int,
        observe_batch: BatchObserver | None,
    ) -> _ScoredChunk:
        preprocessed = run_preprocessor(preprocessor, self._graph, selection.slice_rows(rows), threads)
        batch = preprocessed.batch
        arrays, batch_errors = self._executor.run_batch(batch, threads)
        if observe_batch:
            observe_batch(batch)
        segment_counts = (
            None if preprocessed.segment_counts is None else np.array(preprocessed.segment_counts, int)
        )
        outputs = OutputBatch(arrays, batch.token_offsets, preprocessed.metadata, segment_counts)
        errors = RowErrors(preprocessed.errors)
        is_truncated = None
        if preprocessed.is_truncated is not None:
            is_truncated = np.zeros(len(rows), bool)
            is_truncated[errors.get_valid_mask(len(rows))] = preprocessed.is_truncated
        if batch_errors:
            is_valid = errors.merge_batch_errors(batch_errors, len(rows), segment_counts)
            outputs = self._filter_outputs(outputs, is_valid)
        return _ScoredChunk(rows, outputs, errors, is_truncated)

    def _filter_outputs(self, outputs: OutputBatch, is_valid: np.ndarray) -> OutputBatch:
        """Keeps the input rows where `is_valid` is true."""
        arrays, token_offsets, metadata, segment_counts = outputs
        is_valid_segment = is_valid
        if segment_counts is not None:
            is_valid_segment = np.repeat(is_valid, segment_counts)
            segment_counts = segment_counts[is_valid]
        is_valid_token = is_valid_segment
        if token_offsets is not None:
            token_counts = np.diff(token_offsets)
            is_valid_token = np.repeat(is_valid_segment, token_counts)
            token_offsets = np.append(0, np.cumsum(token_counts[is_valid_segment]))
        arrays = {
            name: arrays[name][is_valid_token if output_type.is_ragged else is_valid_segment]
            for name, output_type in self._signature.types.items()
        }
        metadata = filter_row_values(metadata, is_valid)
        return OutputBatch(arrays, token_offsets, metadata, segment_counts)

    def _postprocess_chunk(
        self, postprocessor: Postprocessor, prediction_type: pa.DataType, chunk: _ScoredChunk
    ) -> pa.Array:
        """A prediction for each row of the chunk; null for an invalid row."""
        valid_count = len(chunk.rows) - len(chunk.errors)
        if not valid_count:
            return pa.nulls(len(chunk.rows), prediction_type)
        if chunk.outputs.segment_counts is not None and not postprocessor.merges_segments:
            raise _create_segments_error(postprocessor)
        predictions = postprocessor.build_predictions(self._signature, chunk.outputs)
        if len(predictions) != valid_count or predictions.type != prediction_type:
            raise ModelError(
                f"{type(postprocessor).__name__}.build_predictions must return {valid_count} values of type "
                f"{prediction_type}, not {len(predictions)} of type {predictions.type}."
            )
        if chunk.errors:
            return arrow.scatter_values(predictions, RowErrors(chunk.errors).get_valid_mask(len(chunk.rows)))
        return predictions


def _create_segments_error(postprocessor: Postprocessor) -> ModelError:
    return ModelError(
        f"The preprocessor splits rows into segments, but {type(postprocessor).__name__} does not merge them. "
        "Use a postprocessor that sets merges_segments."
    )


def raise_first_error(
    errors: Mapping[int, str], row_offset: int, selection: RowSelection | None = None
) -> None:
    if errors:
        row = min(errors)
        index = selection.get_input_index(row_offset + row) if selection else row_offset + row
        raise InputError(f"Row {index}: {errors[row]}.")
