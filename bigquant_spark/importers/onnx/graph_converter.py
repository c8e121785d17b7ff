"""Converts an ONNX graph's nodes in order, and reports every node that fails in one error."""

import dataclasses
import inspect
import reprlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from bigquant_spark.errors import ModelError
from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.values import Tensor, UnsupportedError, require_constant
from bigquant_spark.importers.onnx.builder import GRAPH_OUTPUT, OnnxBuilder, OnnxNode
from bigquant_spark.importers.onnx.file import DEFAULT_DOMAINS, read_attributes, read_tensor
from bigquant_spark.importers.onnx.operators.attention import defer_score_operation
from bigquant_spark.importers.onnx.operators.sequences import convert_concat_from_sequence
from bigquant_spark.importers.onnx.operators.shapes import remove_static_batch
from bigquant_spark.importers.onnx.precision import round_inputs, round_to_float32
from bigquant_spark.importers.onnx.reference import ConstantEvaluator, add_fallback_node
from bigquant_spark.importers.onnx.registry import CONVERTERS, SELF_FOLDING_OPS
from bigquant_spark.ops.onnx_fallback import FALLBACK_OP_TYPES
from bigquant_spark.passes.verifier import MAX_NODES

SUPPORTED_OPS = frozenset({*CONVERTERS, *FALLBACK_OP_TYPES, "If", "Loop"})
MAX_LOOP_ITERATIONS = 4096

# Strings are converted as vocabulary ids, so only operators that copy them or test equality may consume them.
_STRING_COPYING_OPS = frozenset(
    """
    ArrayFeatureExtractor Concat Expand Flatten Gather Identity Reshape Slice Split Squeeze Transpose Unsqueeze
    Where
    """.split()  # noqa: SIM905
)
_STRING_CONSUMING_OPS = frozenset(
    {"CategoryMapper", "Equal", "LabelEncoder", "OneHotEncoder", "Shape", "Size"}
)
_STRING_OUTPUT_ATTRS = ("value_string", "value_strings", "values_strings", "classlabels_strings")
# The constant operands of these may have the file's static batch size.
_BATCHED_CONSTANT_OPS = ("Add", "Concat", "Div", "Mul", "Sub", "Where")
_UNFOLDABLE_OP_PREFIXES = ("Bernoulli", "Multinomial", "Random", "Image", "Scan", "Sequence", "Optional")
# Converters do not validate nodes against their schemas, so a malformed node can raise any of these.
_MALFORMED_NODE_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)
_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
_NO_CONVERTER = "this operator is not supported"
_MAX_LISTED_NODES = 3


class GraphConverter:
    """Converts a graph and its subgraphs, with constant folding, and with `If` and `Loop` inlined.

    Attributes:
        values: The converted value for each ONNX name. The caller adds the graph's inputs.
        string_values: The names of the string tensors.
    """

    def __init__(self, builder: OnnxBuilder, opset: int) -> None:
        self.values: dict[str, Any] = {"": None}  # an omitted optional input has an empty name
        self.string_values: set[str] = set()
        self._builder = builder
        self._opset = opset
        self._constant_evaluator = ConstantEvaluator(builder)
        self._consumer_ops: defaultdict[str, set[str]] = defaultdict(set)
        self._failed_values: set[str] = set()
        self._failed_nodes_by_message: defaultdict[str, list[str]] = defaultdict(list)
        self._visited_node_count = 0

    def bind_constant(self, name: str, array: np.ndarray) -> None:
        if _is_string_array(array):
            self.string_values.add(name)
        self.values[name] = self._convert_array(array)

    def convert_graph(self, graph: onnx.GraphProto, outputs: Sequence[str]) -> None:
        """Converts the nodes that `outputs` depend on. Raises a ModelError that lists every failure."""
        self._convert_nodes(graph, outputs)
        if self._failed_nodes_by_message:
            lines = [
                "The ONNX model has unsupported nodes:",
                *(
                    f"- {message} (at {_format_node_names(names)})"
                    for message, names in self._failed_nodes_by_message.items()
                ),
                "Export it without these, or pass outputs=[...] to end the graph before them.",
            ]
            raise ModelError("\n".join(lines))

    def _convert_nodes(self, graph: onnx.GraphProto, outputs: Sequence[str]) -> None:
        nodes, used_names = find_dependencies(graph, outputs)
        self._record_consumers(nodes, outputs)
        for tensor in graph.initializer:
            if tensor.name in used_names and tensor.name not in self.values:
                self.bind_constant(tensor.name, read_tensor(tensor))
        self._visited_node_count += len(nodes) + 1
        if self._visited_node_count > 2 * MAX_NODES:
            raise UnsupportedError(f"with its loops unrolled, the model has more than {MAX_NODES:,} nodes")
        for node in nodes:
            self._try_convert_node(node)

    def _record_consumers(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> None:
        for name in outputs:
            self._consumer_ops[name].add(GRAPH_OUTPUT)
        for node in reversed(nodes):
            # A cast to a float type is a no-op here, so its own consumers count instead.
            is_float_cast = node.op_type == "Cast" and any(
                attribute.name == "to" and attribute.i in _FLOAT_TYPES for attribute in node.attribute
            )
            for name in _iterate_used_names(node):
                self._consumer_ops[name] |= (
                    self._consumer_ops[node.output[0]] if is_float_cast else {node.op_type}
                )

    def _try_convert_node(self, node: onnx.NodeProto) -> None:
        op = node.op_type if node.domain in DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"
        name = node.name or node.output[0]
        if self._failed_values.isdisjoint(_iterate_used_names(node)):
            try:
                self._convert_node(node, op, name)
                return
            except (UnsupportedError, *_MALFORMED_NODE_ERRORS) as error:
                self._failed_nodes_by_message[f"{op}: {error}"].append(name)
        elif op not in SUPPORTED_OPS:
            self._failed_nodes_by_message[f"{op}: {_NO_CONVERTER}"].append(name)
        self._failed_values.update(filter(None, node.output))

    def _convert_node(self, node: onnx.NodeProto, op: str, name: str) -> None:
        builder = self._builder
        if missing := [value for value in node.input if value not in self.values]:
            raise ValueError(f"its input {missing[0]!r} is not computed before it")
        inputs = [self.values[value] for value in node.input]
        if builder.static_batch_size > 1 and op in _BATCHED_CONSTANT_OPS:
            inputs = [remove_static_batch(builder, x, inputs) for x in inputs]
        attrs = read_attributes(node)
        if op == "If":
            branch = attrs["then_branch" if require_constant(inputs[0]).item() else "else_branch"]
            self.values.update(zip(node.output, self._convert_subgraph(branch), strict=True))
            return
        if op == "Loop":
            self._unroll_loop(node, name, attrs["body"])
            return

        produces_strings = self._infer_string_output(node, attrs)
        if produces_strings:
            self.string_values.update(node.output if op == "Split" else node.output[:1])
        used_indices = [
            index for index, value in enumerate(node.output) if value and value in self._consumer_ops
        ]
        source_node = OnnxNode(
            op,
            self._opset,
            inputs,
            attrs={key: self._convert_attribute(key, value) for key, value in attrs.items()},
            output_count=len(node.output),
            used_output_count=used_indices[-1] + 1,
            consumer_ops=frozenset().union(
                *(self._consumer_ops[node.output[index]] for index in used_indices)
            ),
            produces_strings=produces_strings,
        )
        builder.node = source_node
        builder.source_name = name
        for value, result in zip(node.output, self._compute_outputs(node), strict=False):
            if value:
                self.values[value] = result
            if isinstance(result, Tensor):
                builder.source_nodes.setdefault(result, source_node)

    def _compute_outputs(self, node: onnx.NodeProto) -> Sequence[Any]:
        """Converts the builder's current node: by folding, by its converter, or else as a fallback node."""
        builder = self._builder
        op = builder.node.op
        is_constant = not any(isinstance(x, Tensor | list) for x in builder.node.inputs)
        if is_constant and _is_foldable_by_reference(op):
            return self._constant_evaluator.fold_node(node)
        if builder.keeps_float64:
            inputs = round_inputs(builder, op, builder.node.inputs)
            builder.node = dataclasses.replace(builder.node, inputs=inputs)
        try:
            return _call_converter(builder)
        except UnsupportedError:
            # The fallback takes no token axis, and a converter's error says more than that.
            has_tokens = any(isinstance(x, Tensor) and TOKENS in x.shape for x in builder.node.inputs)
            if op not in FALLBACK_OP_TYPES or (has_tokens and op in CONVERTERS):
                raise
        return self._constant_evaluator.fold_node(node) if is_constant else add_fallback_node(builder, node)

    def _convert_subgraph(self, graph: onnx.GraphProto, inputs: Sequence[Any] = ()) -> list[Any]:
        """Returns the outputs of a branch, or of one iteration of a loop body."""
        output_names = [value.name for value in graph.output]
        for tensor in graph.initializer:  # another subgraph may have used the same name
            self.values.pop(tensor.name, None)
            self.string_values.discard(tensor.name)
        self.values |= {value.name: x for value, x in zip(graph.input, inputs, strict=True)}
        self._convert_nodes(graph, output_names)
        if failed := sorted(self._failed_values.intersection(output_names)):
            raise UnsupportedError(f"the outputs {failed} of its subgraph cannot be converted")
        if strings := sorted(self.string_values.intersection(output_names)):
            raise UnsupportedError(f"the outputs {strings} of its subgraph are strings")
        return [self.values[name] for name in output_names]

    def _unroll_loop(self, node: onnx.NodeProto, name: str, body: onnx.GraphProto) -> None:
        builder = self._builder
        trip_count, condition, *carried = (self.values[value] for value in node.input)
        has_condition = condition is not None
        if not has_condition:
            condition = np.array(True)
        scan_outputs: list[list[Any]] = []  # by iteration
        while trip_count is None or len(scan_outputs) < require_constant(trip_count).item():
            if not require_constant(condition).item():
                break
            if len(scan_outputs) == MAX_LOOP_ITERATIONS:
                raise UnsupportedError(f"it has more than {MAX_LOOP_ITERATIONS:,} iterations")
            if strings := sorted(self.string_values.intersection(node.input)):
                raise UnsupportedError(f"its inputs {strings} are strings")
            iteration = np.array(len(scan_outputs), np.int64)
            next_condition, *results = self._convert_subgraph(body, [iteration, condition, *carried])
            if has_condition:
                condition = next_condition
            carried = results[: len(carried)]
            scan_outputs.append(results[len(carried) :])

        builder.node = OnnxNode("Loop")
        builder.source_name = name
        scan_outputs = [[round_to_float32(builder, x) for x in outputs] for outputs in scan_outputs]
        stacked = [
            convert_concat_from_sequence(builder, sequence, axis=0, new_axis=1)
            for sequence in zip(*scan_outputs, strict=True)
        ]
        self.values |= dict(zip(node.output, carried + stacked, strict=True))

    def _infer_string_output(self, node: onnx.NodeProto, attrs: Mapping[str, Any]) -> bool:
        """Whether `node` produces strings. Raises UnsupportedError if it needs more of them than their ids."""
        op = node.op_type
        string_inputs = [value for value in node.input if value in self.string_values]
        if op == "Cast" and attrs["to"] == onnx.TensorProto.STRING:
            if not string_inputs:
                raise UnsupportedError(f"it casts the numeric input {node.input[0]!r} to strings")
            return True
        if string_inputs and op not in _STRING_COPYING_OPS | _STRING_CONSUMING_OPS:
            raise UnsupportedError(f"its inputs {string_inputs} are strings")
        if (
            op == "Equal"
            and string_inputs
            and all(isinstance(self.values[value], Tensor) for value in string_inputs)
        ):
            raise UnsupportedError(f"it compares the string columns {string_inputs}")
        if op == "CategoryMapper":
            return not string_inputs
        if op == "ZipMap":
            return False
        has_string_tensor = any(
            isinstance(tensor, onnx.TensorProto) and tensor.data_type == onnx.TensorProto.STRING
            for tensor in (attrs.get("value"), attrs.get("values_tensor"))
        )
        has_string_attr = any(key in attrs for key in _STRING_OUTPUT_ATTRS)
        return has_string_tensor or has_string_attr or (bool(string_inputs) and op in _STRING_COPYING_OPS)

    def _convert_attribute(self, name: str, value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            return self._convert_array(read_tensor(value))
        if name.endswith(("_string", "_strings")):
            return self._builder.encode_strings(value)
        if isinstance(value, list):
            return [self._convert_attribute(name, element) for element in value]
        return value.decode() if isinstance(value, bytes) else value

    def _convert_array(self, array: np.ndarray) -> np.ndarray:
        if _is_string_array(array):
            return self._builder.encode_strings(array)
        with np.errstate(over="ignore"):
            return array.astype(self._builder.get_dtype(array.dtype), copy=False)


def _is_string_array(array: np.ndarray) -> bool:
    return array.dtype.kind in "OUS"


def _is_foldable_by_reference(op: str) -> bool:
    is_default_domain = "." not in op
    return is_default_domain and op not in SELF_FOLDING_OPS and not op.startswith(_UNFOLDABLE_OP_PREFIXES)


def _call_converter(builder: OnnxBuilder) -> tuple[Any, ...]:
    """Calls the converter of the builder's current node, and returns its outputs."""
    node = builder.node
    results = defer_score_operation(node)
    if results is None:
        if node.op not in CONVERTERS:
            raise UnsupportedError(_NO_CONVERTER)
        converter = CONVERTERS[node.op]
        if unknown := sorted(node.attrs.keys() - inspect.signature(converter).parameters.keys()):
            listed = ", ".join(f"{name}={reprlib.repr(node.attrs[name])}" for name in unknown)
            raise UnsupportedError(f"the attribute {listed} is not supported")
        with np.errstate(all="ignore"):  # the verifier rejects weights that are not finite
            results = converter(builder, *node.inputs, **node.attrs)
    outputs = results if isinstance(results, tuple) else (results,)
    if len(outputs) < node.used_output_count:
        raise UnsupportedError(f"its optional output at index {node.used_output_count - 1} is not supported")
    return outputs


def _iterate_used_names(node: onnx.NodeProto) -> Iterator[str]:
    """Yields a node's inputs, and the names that its subgraphs use."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _iterate_used_names(inner)
        yield from (value.name for value in attribute.g.output)


def find_dependencies(
    graph: onnx.GraphProto, outputs: Sequence[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """Returns the nodes that `outputs` depend on, in order, and the names of the values that they use."""
    nodes = []
    used_names = set(outputs)
    for node in reversed(graph.node):
        if not used_names.isdisjoint(filter(None, node.output)):
            nodes.append(node)
            used_names.update(_iterate_used_names(node))
    return nodes[::-1], used_names


def _format_node_names(names: list[str]) -> str:
    listed = ", ".join(map(repr, names[:_MAX_LISTED_NODES]))
    omitted_count = len(names) - _MAX_LISTED_NODES
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed
