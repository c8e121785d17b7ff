"""Converts an ONNX model to a float model, according to the import options."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.graph import TOKENS, Graph
from bigquant_spark.importers.common.image_input import add_image_input
from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.importers.common.outputs import mask_invalid_rows
from bigquant_spark.importers.common.scores import find_score_values, has_binary_margins, infer_score_kind
from bigquant_spark.importers.common.tensor_spec import TensorSpec
from bigquant_spark.importers.common.user_files import parse_labels
from bigquant_spark.importers.common.values import (
    LengthDependentConstant,
    Shape,
    UnsupportedError,
    Value,
    format_shape,
    get_compute_dtype,
)
from bigquant_spark.importers.onnx import classifiers, detection, text
from bigquant_spark.importers.onnx.batch_axis import (
    has_independent_rows,
    is_batch_axis_ambiguous,
    resolve_batch_axis,
)
from bigquant_spark.importers.onnx.builder import OnnxBuilder
from bigquant_spark.importers.onnx.file import get_default_opset, inline_functions
from bigquant_spark.importers.onnx.graph_converter import GraphConverter, find_dependencies
from bigquant_spark.importers.onnx.imputers import add_imputation
from bigquant_spark.importers.onnx.inputs import (
    add_tensor_input,
    find_named_batch_axis,
    parse_constant,
    parse_value_info,
    resolve_input_shape,
    select_batch_axis,
)
from bigquant_spark.importers.onnx.outputs import add_output, select_outputs
from bigquant_spark.importers.onnx.precision import has_unnecessary_float64
from bigquant_spark.model import FloatModel
from bigquant_spark.passes import optimize_graph
from bigquant_spark.preprocessing import Preprocessor


def convert_model(model: onnx.ModelProto, options: ImportOptions) -> FloatModel:
    """Converts and optimizes `model`, and infers its labels and its kind of scores unless `options` has them.

    Raises:
        InputError: The options do not match the model, or a required one is missing.
        ModelError: The model is malformed, or uses an unsupported operator.
    """
    options = text.apply_task_defaults(options)
    model = inline_functions(model)
    if detection.is_detector(model, options):
        return detection.convert_detector(model, options, _convert_static_model)
    return _convert_static_model(model, options)


def _convert_static_model(model: onnx.ModelProto, options: ImportOptions) -> FloatModel:
    converter = _ModelConverter(classifiers.rewrite_sklearn_classifier(model), options)
    graph, preprocessor = converter.build_optimized_graph()
    preprocessor = add_imputation(model, graph, preprocessor)
    is_sklearn = classifiers.is_from_sklearn(model)

    labels = converter.class_labels
    if options.labels is not None:
        labels = parse_labels(options.labels)
    elif labels and not find_score_values(graph, labels):
        if is_sklearn and not options.outputs and find_score_values(graph, None):
            raise ModelError(
                f"The classifier has {len(labels)} classes, but no output has that many scores. "
                "Convert it again without the skl2onnx option raw_scores."
            )
        labels = None

    scores: Any = options.scores or infer_score_kind(graph, labels)
    if scores == "logits" and not options.scores and is_sklearn:
        if converter.class_labels is None and labels is None:
            scores = "values"
        elif labels is not None and has_binary_margins(graph, labels):
            scores = "sigmoid"
    return FloatModel(graph, preprocessor, labels, scores)


class _Conversion(NamedTuple):
    graph: Graph
    preprocessor: Preprocessor | None
    has_guessed_batch_axis: bool  # see `OnnxBuilder`


class _ModelConverter:
    """Converts one ONNX graph. Finding the batch axis and the precision may take several conversions."""

    def __init__(self, model: onnx.ModelProto, options: ImportOptions) -> None:
        self._graph = model.graph
        self._opset = get_default_opset(model)
        self._options = options
        self._declared_inputs = {value.name: parse_value_info(value) for value in model.graph.input}
        self._outputs = select_outputs(model.graph, options.outputs)
        self._inputs = self._select_inputs()
        self._tokenization = text.create_text_preprocessor(options)
        self._keeps_float64 = not (options.takes_images or self._has_token_axis)
        self._has_convolution = any("Conv" in node.op_type for node in model.graph.node)
        self.class_labels = classifiers.find_class_labels(model)
        if self._should_test_batch_axis():
            self._inputs = resolve_batch_axis(self._inputs, options.input_shapes, self._convert_trial)

    def build_optimized_graph(self) -> tuple[Graph, Preprocessor | None]:
        """Returns a graph that is float32 throughout, unless rounding its float64 inputs would lose accuracy."""
        conversion = self._convert_with_verified_batch()
        graph = optimize_graph(conversion.graph)
        if has_unnecessary_float64(graph):
            self._keeps_float64 = False
            conversion = self._convert_with_verified_batch()
            graph = optimize_graph(conversion.graph)
        return graph, conversion.preprocessor

    @property
    def _has_token_axis(self) -> bool:
        return bool(self._options.max_length or self._tokenization)

    @property
    def _static_batch_size(self) -> int:
        """The static size that all inputs' first axes share, if those could be the batch axis. Otherwise 1."""
        if self._options.batch_axis not in ("auto", 0):
            return 1
        first_sizes = {
            spec.axes[0] if spec.axes and find_named_batch_axis(spec) is None else None
            for spec in self._inputs
            if spec.axes != ()
        }
        size = first_sizes.pop() if len(first_sizes) == 1 else None
        return size if isinstance(size, int) else 1

    def _select_inputs(self) -> list[TensorSpec]:
        """Returns the inputs that remain columns, given the `constants` and `outputs` options."""
        options = self._options
        for option in ("constants", "input_shapes"):
            if unknown := getattr(options, option).keys() - self._declared_inputs.keys():
                raise InputError(
                    f"{option} names {sorted(unknown)}, but the model's inputs are "
                    f"{list(self._declared_inputs)[:20]}."
                )
        constant_names = {tensor.name for tensor in self._graph.initializer} | options.constants.keys()
        inputs = [spec for name, spec in self._declared_inputs.items() if name not in constant_names]
        if options.outputs:
            _, used_names = find_dependencies(self._graph, [spec.name for spec in self._outputs])
            inputs = [spec for spec in inputs if spec.name in used_names]
        if not inputs:
            raise ModelError("The ONNX model has no input to score: its outputs depend only on constants.")
        return inputs

    def _should_test_batch_axis(self) -> bool:
        options = self._options
        if options.batch_axis != "auto" or options.takes_images:
            return False
        if not (options.input_shapes or self._has_token_axis):
            if any(isinstance(size, str) for spec in self._inputs for size in (spec.axes or ())[1:]):
                return False  # the conversion asks for the size of that axis
            if self._static_batch_size > 1:
                return False  # `_convert_with_verified_batch` tests it
        return is_batch_axis_ambiguous(self._inputs, self._has_convolution)

    def _convert_trial(self, inputs: Sequence[TensorSpec], static_batch_size: int | None) -> Graph:
        trial = copy.copy(self)
        trial._inputs = list(inputs)
        trial._tokenization = None
        options = ImportOptions(constants=self._options.constants)
        if static_batch_size is None:
            return trial._convert_whole_batch(options).graph
        return trial._convert(options, static_batch_size).graph

    def _convert_with_verified_batch(self) -> _Conversion:
        """Treats a static first axis as the batch only if the model is independent along it."""
        options = self._options
        batch_size = self._static_batch_size
        if batch_size == 1:
            return self._convert(options)

        # These options describe one row, so the first axis has to be the batch.
        if options.takes_images or self._has_token_axis or options.input_shapes or options.batch_axis == 0:
            per_row = self._convert(options, batch_size)
            if per_row.has_guessed_batch_axis:
                trial_options = ImportOptions(constants=options.constants, outputs=options.outputs)
                whole_batch = self._convert_whole_batch(trial_options)
                if not has_independent_rows(
                    whole_batch.graph, self._convert(trial_options, batch_size).graph
                ):
                    raise ModelError(
                        f"The model is tied to batches of {batch_size}. "
                        "Export it with a batch size of 1, or with a dynamic batch axis."
                    )
            return per_row

        try:
            per_row = self._convert(options, batch_size)
        except ModelError:
            return self._convert_whole_batch(options)
        # A convolution's first axis is the batch, and a trial on a whole batch of images is expensive.
        has_batched_outputs = all((spec.axes or ())[:1] == (batch_size,) for spec in self._outputs)
        if self._has_convolution and has_batched_outputs and not per_row.has_guessed_batch_axis:
            return per_row
        whole_batch = self._convert_whole_batch(options)
        return per_row if has_independent_rows(whole_batch.graph, per_row.graph) else whole_batch

    def _convert_whole_batch(self, options: ImportOptions) -> _Conversion:
        return self._convert(dataclasses.replace(options, batch_axis=None))

    def _convert(self, options: ImportOptions, static_batch_size: int = 1) -> _Conversion:
        max_tokens = self._tokenization.max_length if self._tokenization else options.max_length or 0
        builder = OnnxBuilder(max_tokens, self._keeps_float64, static_batch_size)
        converter = GraphConverter(builder, self._opset)
        for name, value in options.constants.items():
            converter.bind_constant(name, parse_constant(self._declared_inputs[name], value))
        batch_axes = [select_batch_axis(spec, options.batch_axis, static_batch_size) for spec in self._inputs]

        preprocessor: Preprocessor | None = self._tokenization
        if options.takes_images:
            if len(self._inputs) > 1:
                raise InputError(
                    f"An image model takes one input, not {[spec.name for spec in self._inputs]}. "
                    "Bind the others with constants={...}."
                )
            (spec,) = self._inputs
            converter.values[spec.name], preprocessor = add_image_input(builder, spec, options)
        else:
            self._add_inputs(builder, converter, batch_axes, options)
        string_inputs = tuple(spec.name for spec in self._inputs if spec.name in converter.string_values)

        converter.convert_graph(self._graph, [spec.name for spec in self._outputs])
        if string_inputs:
            # pyarrow.compute is slow to import.
            from bigquant_spark.preprocessing.categorical import Categories

            preprocessor = Categories(string_inputs, tuple(builder.vocabulary))

        batch_axis = next((axis for axis in batch_axes if axis is not None), None)
        outputs = self._add_outputs(builder, converter, batch_axis)
        outputs = mask_invalid_rows(builder, text.add_embedding_head(builder, outputs, options))
        return _Conversion(
            builder.build_graph(outputs, max_tokens), preprocessor, builder.has_guessed_batch_axis
        )

    def _add_inputs(
        self,
        builder: OnnxBuilder,
        converter: GraphConverter,
        batch_axes: list[int | None],
        options: ImportOptions,
    ) -> None:
        has_tokenizer = self._tokenization is not None
        roles = text.assign_input_roles([spec.name for spec in self._inputs], has_tokenizer)
        shapes = [
            resolve_input_shape(spec, axis, options.input_shapes.get(spec.name), builder.max_tokens > 0)
            for spec, axis in zip(self._inputs, batch_axes, strict=True)
        ]
        has_tokens = [TOKENS in shape for shape in shapes]
        if (has_tokenizer and not all(has_tokens)) or (builder.max_tokens and not any(has_tokens)):
            raise InputError(
                "A tokenizer or max_length needs a dynamic sequence axis, but the model's inputs have the "
                f"shapes {', '.join(map(format_shape, shapes))}. Export it with a dynamic sequence axis."
            )
        for spec, batch_axis, shape in zip(self._inputs, batch_axes, shapes, strict=True):
            role = roles[spec.name] if TOKENS in shape else ""
            value: Value | None = _create_implicit_input(builder, spec, shape, role, has_tokenizer, options)
            if value is None and has_tokenizer:
                value = add_tensor_input(builder, role, np.dtype(np.int32), shape, batch_axis)
            elif value is None:
                value = add_tensor_input(builder, spec.name, spec.dtype, shape, batch_axis)
                if spec.dtype is not None and spec.dtype.kind == "O":
                    converter.string_values.add(spec.name)
            converter.values[spec.name] = value

    def _add_outputs(
        self, builder: OnnxBuilder, converter: GraphConverter, batch_axis: int | None
    ) -> dict[str, str]:
        outputs = {}
        for spec in self._outputs:
            try:
                outputs[spec.name] = add_output(
                    builder,
                    spec,
                    converter.values.get(spec.name),
                    batch_axis=batch_axis,
                    is_string=spec.name in converter.string_values,
                    labels=self.class_labels,
                )
            except UnsupportedError as error:
                raise ModelError(
                    f"Output {spec.name!r} of the ONNX model is not supported: {error}."
                ) from error
        return outputs


def _create_implicit_input(
    builder: OnnxBuilder,
    spec: TensorSpec,
    shape: Shape,
    role: str,
    has_tokenizer: bool,
    options: ImportOptions,
) -> LengthDependentConstant | None:
    """Returns the value of a text input that the token count determines, because rows are never padded."""
    dtype = get_compute_dtype(spec.dtype or np.dtype(np.int64))
    if role == text.ATTENTION_MASK:
        return builder.fill_constant(shape, 1, dtype)
    if role == text.TOKEN_TYPE_IDS and has_tokenizer and not options.pair:
        return builder.fill_constant(shape, 0, dtype)
    if role == text.POSITION_IDS and has_tokenizer:
        ones = builder.fill_constant(shape, 1, dtype)
        return LengthDependentConstant(
            tuple(sample.cumsum(axis=-1) - 1 for sample in ones.samples), ones.lengths
        )
    return None
