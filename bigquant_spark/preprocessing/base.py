"""The `Preprocessor` contract. It holds every decision that depends on the kind of a model's input."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.graph import Graph
from bigquant_spark.ops.analysis import find_id_limits
from bigquant_spark.preprocessing import synthetic
from bigquant_spark.preprocessing.lazy_arrow import pa
from bigquant_spark.preprocessing.options import HasOptions
from bigquant_spark.preprocessing.splitting import RowSplitter
from bigquant_spark.runtime import Batch

# An Arrow array that is neither chunked nor dictionary-encoded, or an element of `build_columns`' result.
Column = Any

_MIN_SEQUENCE_LENGTH = 128  # more ids in a row than a recommender has fields
_MAX_DESCRIBED_FIELDS = 8


class PreprocessedBatch(NamedTuple):
    """The result of `Preprocessor.preprocess_columns`.

    Attributes:
        batch: The graph's inputs for the valid rows, in order.
        errors: The error of each invalid row, by its index in the columns.
        metadata: A value for each valid row that the postprocessor receives, such as character offsets or
            an image's original size.
        is_truncated: For each valid row, whether part of it was dropped to meet a length limit.
        segment_counts: If rows were split, as a long text is into windows, the number of consecutive rows of
            `batch` that belong to each valid row.
    """

    batch: Batch
    errors: Mapping[int, str]
    metadata: Sequence[Any] | np.ndarray | None = None
    is_truncated: Sequence[bool] | np.ndarray | None = None
    segment_counts: Sequence[int] | np.ndarray | None = None


class Preprocessor(HasOptions, ABC):
    """Converts columns to a graph's inputs, and describes those columns to the readers and the quantizer.

    A subclass implements `check_columns` and `preprocess_columns`; the other members have defaults. Several
    threads call one instance at once. To be saved or sent to Spark, it needs `register_processor`.

    Attributes:
        min_batch_rows: The number of rows per thread that one call of `preprocess_columns` takes even if they are
            large, so that it can overlap their reads.
        max_batch_rows: The maximum number of rows per thread in one call of `preprocess_columns`.
        sample_size: The default number of calibration rows to draw from a DataFrame.
        file_suffixes: If each row is a whole file in a binary column, those files' lowercase suffixes.
        has_cheap_rows: Whether scoring a row costs about as much as shuffling it, so that repartitioning
            seldom helps.
        deduplicates_rows: Whether equal strings or bytes in a batch are scored only once. The result of
            `preprocess_columns` for a row must then depend on nothing but the row's value.
        can_truncate: Whether `preprocess_columns` sets `is_truncated`.
        is_bypassed_by_arrays: Whether `predict` takes numeric arrays to be the graph's inputs, already
            preprocessed. Otherwise they reach `preprocess_columns` as Arrow arrays.
        accepts_lists: Whether a column may hold lists of strings or bytes, each element of which is then
            scored as a row. `preprocess_columns` receives those elements in Python lists.
        accepts_nulls: Whether a row with a null may be valid, so that a calibration sample keeps such rows.
    """

    min_batch_rows: ClassVar[int] = 1
    max_batch_rows: ClassVar[int] = 512
    sample_size: ClassVar[int] = 256
    file_suffixes: ClassVar[tuple[str, ...]] = ()
    has_cheap_rows: ClassVar[bool] = False
    deduplicates_rows: ClassVar[bool] = False
    can_truncate: ClassVar[bool] = False
    is_bypassed_by_arrays: ClassVar[bool] = False
    accepts_lists: ClassVar[bool] = False
    accepts_nulls: ClassVar[bool] = False

    @abstractmethod
    def check_columns(self, graph: Graph, fields: Sequence[pa.Field]) -> None:
        """Raises InputError, naming the expected and actual types, unless it can read columns of `fields`."""

    @abstractmethod
    def preprocess_columns(self, graph: Graph, columns: Sequence[Column], threads: int) -> PreprocessedBatch:
        """Converts rows to the graph's inputs. An invalid row is reported in the result, and never raises.

        Args:
            graph: The model's graph.
            columns: Columns that passed `check_columns`, of equal length, with at least one row.
            threads: The number of threads that the call may use.
        """

    def check_graph(self, graph: Graph) -> None:
        """Raises ModelError unless it produces the inputs that `graph` takes."""

    @property
    def column_count(self) -> int | None:
        """The number of columns that it takes, if that does not depend on the graph."""
        return None

    @property
    def splitter(self) -> RowSplitter | None:
        """What splits each row into items with predictions of their own, before `preprocess_columns`."""
        return None

    def with_static_shapes(self) -> Preprocessor:
        """The preprocessor for calibration and comparison, whose rows all have the shapes that the graph declares."""
        return self

    def build_columns(self, rows: Sequence[Any]) -> list[Column]:
        """Builds columns from `predict`'s `rows`: each a Python value, or a tuple with a value per column."""
        if all(isinstance(row, tuple) for row in rows):
            return build_arrow_columns(rows)
        return build_arrow_columns([(row,) for row in rows])

    def get_default_columns(self, graph: Graph) -> list[str] | None:
        """The columns that the command line reads if none are named, or None if they must be."""
        return ["content"] if self.file_suffixes else None

    def estimate_row_bytes(self, graph: Graph) -> int:
        """An upper estimate of one stored row's size. It limits Spark's batches when they cannot be measured."""
        # Twice the size of the graph's inputs, since a column of doubles may feed float32.
        return 2 * sum(input_type.get_max_row_bytes(graph.max_tokens) for input_type in graph.inputs.values())

    def takes_numbers(self, input_name: str) -> bool:
        """Whether the CSV and JSON readers parse the strings for this graph input as numbers."""
        return False

    def get_vocabulary(self, input_name: str) -> tuple[str, ...] | None:
        """The known categories of this graph input, or None if it is not categorical."""
        return None

    def make_synthetic_batch(self, graph: Graph, row_count: int) -> Batch:
        """Makes up to `row_count` rows, the same on every call, for quantizing without calibration data."""
        return synthetic.make_random_batch(graph, row_count)

    def has_bounded_inputs(self, graph: Graph) -> bool:
        """Whether every input is ids or a uint8 image, so that synthetic rows have real rows' magnitude."""
        id_limits = find_id_limits(graph)
        return all(
            name in id_limits or (input_type.dtype == "uint8" and synthetic.has_image_shape(input_type))
            for name, input_type in graph.inputs.items()
        )

    def reads_tokens(self, graph: Graph) -> bool:
        """Whether a row is a sequence of token ids."""
        input_types = graph.inputs.values()
        ops = {node.op for node in graph.nodes}
        if "embedding" not in ops or any("float" in input_type.dtype for input_type in input_types):
            return False
        max_item_size = max(input_type.item_size for input_type in input_types)
        return graph.max_tokens > 0 or "attention" in ops or max_item_size >= _MIN_SEQUENCE_LENGTH

    def is_tabular(self, graph: Graph) -> bool:
        """Whether a row holds features of unknown scale, rather than tokens or an image."""
        return not self.reads_tokens(graph) and not any(map(synthetic.is_image, graph.inputs.values()))


def build_arrow_columns(rows: Sequence[Sequence[Any]]) -> list[pa.Array]:
    """Transposes rows that have a Python value per column."""
    if not rows:
        return [pa.nulls(0)]
    try:
        return [pa.array(column, from_pandas=True) for column in zip(*rows, strict=True)]
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"The rows do not form columns of one type each: {error}") from error


def describe_fields(fields: Sequence[pa.Field]) -> str:
    """Formats columns for an error message."""
    text = ", ".join(f"{field.name!r} ({field.type})" for field in fields[:_MAX_DESCRIBED_FIELDS])
    if len(fields) > _MAX_DESCRIBED_FIELDS:
        text += f" and {len(fields) - _MAX_DESCRIBED_FIELDS} more"
    return text or "no columns"
