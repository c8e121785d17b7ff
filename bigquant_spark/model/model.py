"""The public model classes: their parts, lifetime and pickling."""

import copy
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from bigquant_spark.errors import InputError, ModelError, escape_unprintable
from bigquant_spark.graph import Graph
from bigquant_spark.model.executor import Executor, Outputs
from bigquant_spark.model.input_limits import InputLimits, Limits
from bigquant_spark.model.options import apply_options
from bigquant_spark.model.scoring import BatchObserver, ScoreResult, ScoringLoop
from bigquant_spark.model.source import ModelSource
from bigquant_spark.model.task import Task
from bigquant_spark.native import Engine, QuantizedTensor
from bigquant_spark.postprocessing import (
    OutputBatch,
    OutputSignature,
    Postprocessor,
    RawOutputs,
    ScoreKind,
)
from bigquant_spark.preprocessing import Column, PreprocessedBatch, Preprocessor
from bigquant_spark.preprocessing.column_groups import order_struct_fields
from bigquant_spark.preprocessing.lazy_arrow import pa
from bigquant_spark.preprocessing.registry import is_builtin
from bigquant_spark.preprocessing.tensor import TENSOR_PREPROCESSOR
from bigquant_spark.runtime import Batch, Session

if TYPE_CHECKING:
    from bigquant_spark.runtime.shared_weight_cache import SharedWeightCache

_SYNTHETIC_ROW_COUNT = 8


class Model:
    """A graph with its preprocessor, postprocessor and labels. Any number of threads may use it at once.

    Args:
        graph: The model takes ownership of it, so it must not change afterwards.
        preprocessor: Converts columns to the graph's inputs. By default the columns hold numbers.
        labels: The class names.
        scores: How class scores become probabilities. See `OutputSignature.score_kind`.
        postprocessor: Converts the graph's outputs to predictions. Defaults to `RawOutputs`.
        source: What the model was imported from, if that is known.
        column_names: The columns that it was fitted or calibrated on, in the order that it reads them.
    """

    def __init__(
        self,
        graph: Graph,
        preprocessor: Preprocessor | None = None,
        labels: Sequence[str] | None = None,
        scores: ScoreKind = "logits",
        *,
        postprocessor: Postprocessor | None = None,
        source: ModelSource | None = None,
        column_names: Sequence[str] | None = None,
    ) -> None:
        _check_processor("preprocessor", preprocessor, Preprocessor)
        _check_processor("postprocessor", postprocessor, Postprocessor)
        self.graph = graph
        self.preprocessor = preprocessor or TENSOR_PREPROCESSOR
        self.labels = None if labels is None else tuple(map(str, labels))
        self.scores = scores
        self.source = source
        self.column_names = tuple(map(str, column_names)) if column_names else None
        self.preprocessor.check_graph(graph)
        self._executor = Executor(graph)
        self.output_types = self._executor.output_types
        self.signature = OutputSignature(
            self.output_types, self.labels, scores, graph.max_tokens, graph.inputs
        )
        self._executor.owner.own(self.signature)
        self._scoring_loop = ScoringLoop(self._executor, self.signature)
        self._task = self._create_task(postprocessor or RawOutputs())
        self._last_task = self._task.postprocessor, self._task  # a call's postprocessor, and its task
        self.postprocessor = self._task.postprocessor
        has_raw_outputs = type(self.postprocessor) is RawOutputs
        self._can_use_tensor_fast_path = (
            has_raw_outputs and self.preprocessor.is_bypassed_by_arrays and not graph.max_tokens
        )
        self._content_hash: str | None = None
        self._weight_cache: SharedWeightCache | None = None
        self.graph_id = os.urandom(16)  # equal for the models that differ only in their processors

    @classmethod
    def from_model(cls, model: Model, graph: Graph, **arguments: Any) -> Self:
        """Creates a model of `graph` with the processors, labels and score kind of `model`.

        `arguments` are further arguments of the constructor. The `column_names` of `model` take precedence.
        """
        if model.column_names:
            arguments["column_names"] = model.column_names
        return cls(
            graph,
            model.preprocessor,
            model.labels,
            model.scores,
            postprocessor=model.postprocessor,
            source=model.source,
            **arguments,
        )

    @property
    def frontend(self) -> Preprocessor | None:
        """The preprocessor, or None if the model takes numbers."""
        return None if self.preprocessor == TENSOR_PREPROCESSOR else self.preprocessor

    @property
    def custom_processor_classes(self) -> list[type]:
        """The user-defined classes among those of its processors. Another process may be unable to import them."""
        return [
            type(processor)
            for processor in (self.preprocessor, self.postprocessor)
            if not is_builtin(processor)
        ]

    def with_options(
        self,
        *,
        preprocessor: Preprocessor | None = None,
        postprocessor: Postprocessor | None = None,
        **options: Any,
    ) -> Self:
        """Returns a model that shares this one's weights. Either can be released without affecting the other.

        Args:
            preprocessor: Replaces the preprocessor. The new model then has no `column_names`.
            postprocessor: Replaces the postprocessor. `RawOutputs()` restores the default.
            **options: Task options, such as `prefix`, `max_length`, `chunking`, `input_type` and
                `candidate_labels`. `chunking=None` switches chunking off.

        Raises:
            ModelError: `preprocessor` does not produce the graph's inputs.
            InputError: `postprocessor` or an option does not apply to the model, or an option's value is invalid.
        """
        self._executor.check_not_released()
        _check_processor("preprocessor", preprocessor, Preprocessor)
        _check_processor("postprocessor", postprocessor, Postprocessor)
        column_names = self.column_names
        if postprocessor is not None:
            postprocessor = postprocessor.inherit_settings(self.postprocessor)
        if preprocessor is not None:
            preprocessor.check_graph(self.graph)
            column_names = None
        try:
            preprocessor, postprocessor = apply_options(
                preprocessor or self.preprocessor, postprocessor or self.postprocessor, options
            )
            preprocessor.check_graph(self.graph)
        except (
            ModelError
        ) as error:  # the processors raise it for a file's settings, but these are the caller's
            raise InputError(str(error)) from error
        graph = self.graph
        if postprocessor != self.postprocessor:  # the graph is already adapted to the model's own
            graph = postprocessor.adapt_graph(graph, self.signature)
        arguments: dict[str, Any] = {
            "preprocessor": preprocessor,
            "postprocessor": postprocessor,
            "column_names": column_names,
        }
        if graph is self.graph:
            return self.create_variant(**arguments)
        arguments |= self._get_arguments_for_new_outputs() | {"graph": _share_weights(graph)}
        return type(self)(**self._get_constructor_arguments() | arguments)

    def create_variant(self, **arguments: Any) -> Self:
        """Returns a model with this one's graph and weights, and other `arguments` of the constructor."""
        arguments["graph"] = _share_weights(self.graph)
        model = type(self)(**self._get_constructor_arguments() | arguments)
        model.graph_id = self.graph_id
        if self._weight_cache:
            model.use_weight_cache(self._weight_cache)
        return model

    def _get_arguments_for_new_outputs(self) -> dict[str, Any]:
        """Resets the constructor's arguments that describe the graph's outputs."""
        return {"labels": None, "scores": "logits"}

    def predict(self, rows: Any, threads: int | None = None) -> Any:
        """Scores rows in this process.

        Args:
            rows: An array, a list, an Arrow table, a pandas DataFrame, or a dict of columns.
            threads: The number of threads. Defaults to `Engine.model.pool_size`.

        Returns:
            An array with a row for each input row, or a dict of those by name if there are several outputs. An
            output with a token axis is a list of arrays. A model with a postprocessor or chunking, or a column
            of lists of texts, gives a list with each row's Python value.

        Raises:
            InputError: The columns do not match the model, or a row is invalid.
        """
        threads = Engine.model.resolve_thread_count(threads)
        outputs: Any = None
        if self._can_use_tensor_fast_path:
            outputs = self._scoring_loop.try_predict_tensors(rows, threads)
        if outputs is None:
            outputs = self._task.predict(rows, self.column_names, threads)
            if isinstance(outputs, list):
                return outputs
        return outputs if len(outputs) > 1 else outputs.popitem()[1]

    def score_arrow(
        self,
        columns: Sequence[pa.Array],
        top_k: int | None = None,
        threads: int | None = None,
        *,
        postprocessor: Postprocessor | None = None,
        observe_batch: BatchObserver | None = None,
    ) -> ScoreResult:
        """Scores Arrow columns. An invalid row keeps its index, with a null prediction and an error.

        Args:
            columns: Arrow arrays or chunked arrays of equal length, in the order of the graph's inputs.
            top_k: Short for `postprocessor=TopK(top_k)`.
            threads: The number of threads. Defaults to `Engine.model.pool_size`.
            postprocessor: Replaces the model's postprocessor for this call.
            observe_batch: Called with the graph's inputs for each batch of valid rows, possibly from several threads.

        Raises:
            InputError: The columns or the postprocessor do not match the model.
        """
        threads = Engine.model.resolve_thread_count(threads)
        task = self._select_task(top_k, postprocessor)
        columns = order_struct_fields(self.graph, columns, self.column_names)
        return task.score_arrow(columns, threads, observe_batch)

    def check_columns(self, fields: Sequence[pa.Field]) -> None:
        """Raises InputError unless `score_arrow` can read columns with these `fields`."""
        self._task.check_columns(fields)

    def has_list_inputs(self, fields: Sequence[pa.Field]) -> bool:
        """Whether columns with these `fields` get a prediction for each element of their lists."""
        return self._task.has_list_inputs(fields)

    def result_type(
        self,
        top_k: int | None = None,
        *,
        postprocessor: Postprocessor | None = None,
        list_inputs: bool = False,
    ) -> pa.StructType:
        """The type of the `result` that `score_arrow` returns for the same `top_k` and `postprocessor`.

        `list_inputs` is whether a column holds lists of texts.
        """
        return self._select_task(top_k, postprocessor).get_result_type(list_inputs)

    def _select_task(self, top_k: int | None, postprocessor: Postprocessor | None) -> Task:
        _check_processor("postprocessor", postprocessor, Postprocessor)
        if top_k is not None:
            if postprocessor is not None:
                raise InputError(f"Pass either top_k={top_k!r} or postprocessor={postprocessor!r}, not both.")
            postprocessor = self.postprocessor.select_top_k(top_k)
        if postprocessor is None:
            return self._task
        requested, task = self._last_task
        if requested != postprocessor:
            task = self._create_task(postprocessor.inherit_settings(self.postprocessor))
            self._last_task = postprocessor, task
        return task

    def _create_task(self, requested: Postprocessor) -> Task:
        preprocessor = requested.adapt_preprocessor(self.preprocessor)
        if type(requested) is not RawOutputs:  # which applies to any graph, and must not import pyarrow
            requested.get_prediction_type(self.signature)
        postprocessor = requested.resolve_defaults(self.signature, self._iterate_synthetic_outputs())
        return Task(self.graph, self.signature, self._scoring_loop, preprocessor, postprocessor)

    def _iterate_synthetic_outputs(self) -> Iterator[OutputBatch]:
        batch = self.preprocessor.make_synthetic_batch(self.graph, _SYNTHETIC_ROW_COUNT)
        yield OutputBatch(self.run_batch(batch), batch.token_offsets)

    def estimate_prediction_bytes(self, postprocessor: Postprocessor | None = None) -> int:
        """An upper estimate of the size of one row's prediction, with `postprocessor` or else the model's own."""
        return self._select_task(None, postprocessor).estimate_prediction_bytes()

    def estimate_macs(self, row_count: int, token_count: int) -> int:
        """The approximate number of multiply-accumulates for `row_count` rows with `token_count` tokens in all.

        A model with chunking counts several such rows for each.
        """
        return self._task.estimate_item_count() * self._executor.session.estimate_macs(row_count, token_count)

    def find_row_errors(self, columns: Sequence[Column]) -> Mapping[int, str]:
        """The errors that preprocessing gives `columns`, a result of `slice_columns`, by row index."""
        return self._task.find_row_errors(columns)

    def split_rows(self, rows: Any) -> list[tuple[Any, ...]] | None:
        """The chunks or list elements of `rows`, each as a row with a value per column; None if rows are not split."""
        return self._task.split_rows(rows, self.column_names)

    def count_rows(self, rows: Any) -> int:
        """The number of rows in `iterate_batches(rows)`, where each chunk or window of a text is a row."""
        return self._task.count_rows(rows, self.column_names)

    def iterate_preprocessed(self, rows: Any) -> Iterator[PreprocessedBatch]:
        """Yields the preprocessor's results for `rows`, in any form that `predict` takes, in bounded batches.

        Each chunk of a text, and each element of a list, is a row. Raises InputError for an invalid row.
        """
        return self._task.iterate_preprocessed(rows, self.column_names)

    def iterate_batches(self, rows: Any) -> Iterator[Batch]:
        """As `iterate_preprocessed`, but yields only the graph's inputs."""
        return (preprocessed.batch for preprocessed in self.iterate_preprocessed(rows))

    def run_batch(self, batch: Batch, threads: int | None = None) -> Outputs:
        """The graph's outputs for a batch from `iterate_batches`, including those of invalid rows."""
        batch.validate(self.graph)
        outputs, _ = self._executor.run_batch(batch, Engine.model.resolve_thread_count(threads))
        return outputs

    def use_weight_cache(self, cache: "SharedWeightCache") -> None:  # noqa: UP037
        """Shares the packed weights with the host's other processes through `cache`."""
        self._weight_cache = cache
        self._executor.session.use_weight_cache(cache)

    # The methods that follow import `file` when called, since a worker that only scores does not need safetensors.

    @property
    def content_hash(self) -> str:
        """The SHA-256 of the model's content, which is also its file's checksum."""
        if self._content_hash is None:
            from bigquant_spark.model.file import compute_content_hash

            self._content_hash = compute_content_hash(self)
        return self._content_hash

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.bq` file to `path`, a local path or a URI, atomically.

        Raises:
            ModelError: The file cannot be written, or a processor is not registered.
        """
        from bigquant_spark.model.file import write_model

        self._executor.check_not_released()
        self._content_hash = write_model(path, self)

    def release(self) -> None:
        """Frees the model's native memory now. Any later use raises ReleasedError."""
        self._executor.owner.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def _get_constructor_arguments(self) -> dict[str, Any]:
        return {
            "graph": self.graph,
            "preprocessor": self.preprocessor,
            "labels": self.labels,
            "scores": self.scores,
            "postprocessor": self.postprocessor,
            "source": self.source,
            "column_names": self.column_names,
        }

    def __getstate__(self) -> tuple[dict[str, Any], str | None]:
        self._executor.check_not_released()
        return self._get_constructor_arguments(), self._content_hash

    def __setstate__(self, state: tuple[dict[str, Any], str | None]) -> None:
        arguments, content_hash = state
        type(self).__init__(self, **arguments)
        self._content_hash = content_hash

    def __copy__(self) -> Self:
        return copy.deepcopy(self)  # a shallow copy would lose its descriptors when this model is released

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{escape_unprintable(name)}: {tensor_type}" for name, tensor_type in types.items())
            for types in (self.graph.inputs, self.output_types)
        )
        return f"<{type(self).__name__} ({inputs}) -> ({outputs}), {len(self.graph.nodes)} layers>"


class FloatModel(Model):
    """An imported model, which scores in float32."""


class QuantizedModel(Model):
    """A model with integer weights. It takes the arguments of `Model`, and these.

    Args:
        report: JSON values that say how it was quantized and validated.
        limits: The range of each input that it scores in integers. A row outside it is scored in float if the
            graph has float weights, and is otherwise invalid.
    """

    def __init__(
        self,
        graph: Graph,
        preprocessor: Preprocessor | None = None,
        labels: Sequence[str] | None = None,
        scores: ScoreKind = "logits",
        report: dict[str, Any] | None = None,
        limits: Limits | None = None,
        column_names: Sequence[str] | None = None,
        *,
        postprocessor: Postprocessor | None = None,
        source: ModelSource | None = None,
    ) -> None:
        super().__init__(
            graph,
            preprocessor,
            labels,
            scores,
            postprocessor=postprocessor,
            source=source,
            column_names=column_names,
        )
        self.report = report or {}
        self.limits = limits or {}
        self._executor.set_input_limits(self.limits)

    @property
    def input_limits(self) -> InputLimits:
        return self._executor.input_limits

    @property
    def has_float_fallback(self) -> bool:
        return self._executor.has_float_fallback

    @property
    def float_fallback(self) -> Session:
        """The session that scores the rows outside `limits`."""
        return self._executor.float_fallback

    def _get_arguments_for_new_outputs(self) -> dict[str, Any]:
        return super()._get_arguments_for_new_outputs() | {"report": {"checked": False}}

    def _get_constructor_arguments(self) -> dict[str, Any]:
        return super()._get_constructor_arguments() | {"report": self.report, "limits": self.limits}


def load(path: str | os.PathLike[str]) -> FloatModel | QuantizedModel:
    """Reads the `.bq` file at `path`, a local path or a URI.

    Raises:
        ModelError: The file is unreadable, corrupt or of a newer format, or names an unregistered processor.
    """
    from bigquant_spark.model.file import read_model

    model, content_hash = read_model(path)
    model._content_hash = content_hash
    return model


def _check_processor(parameter: str, processor: object, base_class: type) -> None:
    if processor is not None and not isinstance(processor, base_class):
        raise InputError(f"{parameter} must be a {base_class.__name__} instance, not {processor!r}.")


def _share_weights(graph: Graph) -> Graph:
    """A copy of `graph` whose quantized tensors hold their own references to the same descriptors."""
    nodes = []
    for node in graph.nodes:
        weights = {
            key: QuantizedTensor().set(weight) if isinstance(weight, QuantizedTensor) else weight
            for key, weight in node.weights.items()
        }
        nodes.append(dataclasses.replace(node, weights=weights))
    return dataclasses.replace(graph, nodes=nodes)
