"""Finds a classifier's labels, and rewrites skl2onnx graphs whose decisions differ from scikit-learn's."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx
from onnx import helper

from bigquant_spark.importers.onnx.file import read_tensor
from bigquant_spark.postprocessing.top_k import LABEL_INDEX

CLASS_SCORES = "class_scores"

_PASS_THROUGH_OPS = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze")
_LOOKUP_OPS = ("ArrayFeatureExtractor", "Gather")
_COLUMN_SELECTION_OPS = ("ArrayFeatureExtractor", "Slice")
_SATURATING_OPS = frozenset({"Clip", "Reciprocal", "Sigmoid"})
# SGDClassifier's probabilities for log_loss and modified_huber, from the output back to the decision function.
_SGD_CHAINS = (("Div", "Add", "Reciprocal", "Add", "Exp", "Mul"), ("Div", "Add", "Div", "Add", "Clip"))
# The same for the positive class of a binary SGDClassifier.
_BINARY_SGD_CHAINS = (("Sigmoid",), ("Div", "Add", "Clip"))


def is_from_sklearn(model: onnx.ModelProto) -> bool:
    return model.producer_name == "skl2onnx"


def find_class_labels(model: onnx.ModelProto) -> list[str] | None:
    """Returns the classes of the outermost estimator. A meta-estimator's inner ones have encoded classes."""
    classifier = _ClassifierGraph(model)
    node = classifier.find_label_node()
    return None if node is None else classifier.read_labels(node)


def rewrite_sklearn_classifier(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy of a skl2onnx model that predicts as scikit-learn does, with the outputs that top_k needs.

    A model from another producer is returned unchanged.
    """
    if not is_from_sklearn(model):
        return model
    rewritten = onnx.ModelProto()
    rewritten.CopyFrom(model)
    classifier = _ClassifierGraph(rewritten)
    for node in list(rewritten.graph.node):
        if node.op_type in ("ArgMax", "ZipMap") and node.input:
            classifier.use_both_margins(node)
        if node.op_type == "ArgMax" and node.input:
            classifier.use_decision_function(node)
            classifier.use_inner_decision_functions(node)
        if node.op_type == "Div" and len(node.input) == 2:
            classifier.rewrite_normalization(node)
    if (label_node := classifier.find_label_node()) is not None:
        classifier.add_class_scores()
        classifier.add_label_index(label_node)
    return rewritten


def _get_attribute(node: onnx.NodeProto, name_prefix: str, default: Any) -> Any:
    matches = (attribute for attribute in node.attribute if attribute.name.startswith(name_prefix))
    return next(map(helper.get_attribute_value, matches), default)


class _ClassifierGraph:
    """Pattern matching and in-place edits on an ONNX graph. An empty NodeProto stands for no match."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = model.graph
        self._is_from_sklearn = is_from_sklearn(model)
        self._initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self._producers: dict[str, onnx.NodeProto] = {}
        defined = {"", *self._initializers, *(value.name for value in model.graph.input)}
        for node in model.graph.node:
            # Only nodes in topological order, so that a search terminates even in a malformed graph.
            if node.input and defined.issuperset(node.input) and defined.isdisjoint(node.output):
                self._producers |= dict.fromkeys(node.output, node)
            defined.update(node.output)

    def _find_producer(self, value: str, skipped_ops: Sequence[str] = _PASS_THROUGH_OPS) -> onnx.NodeProto:
        while (node := self._producers.get(value, onnx.NodeProto())).op_type in skipped_ops:
            value = node.input[0]
        return node

    def _find_first_input_producer(self, node: onnx.NodeProto, expected_op: str) -> onnx.NodeProto:
        return self._find_producer(node.input[0]) if node.op_type == expected_op else onnx.NodeProto()

    def find_label_node(self) -> onnx.NodeProto | None:
        """Returns the node nearest to the outputs that holds the class labels."""
        skipped_ops = (*_PASS_THROUGH_OPS, "Normalizer")
        nodes = (self._find_producer(output.name, skipped_ops) for output in self._graph.output)
        return next((node for node in nodes if self.read_labels(node)), None)

    def read_labels(self, node: onnx.NodeProto) -> list[str]:
        """Returns the labels in a `classlabels_*` attribute, or in the table that a class index looks up."""
        labels: list[bytes | str | int] = _get_attribute(node, "classlabels_", default=[])
        if node.op_type in _LOOKUP_OPS and node.input[0] in self._initializers:
            is_class_lookup = self._is_from_sklearn or self._find_producer(node.input[-1]).op_type == "ArgMax"
            table = read_tensor(self._initializers[node.input[0]]) if is_class_lookup else None
            if table is not None and table.ndim == 1 and table.dtype.kind != "f":
                labels = table.tolist()
        return [label.decode() if isinstance(label, bytes) else str(label) for label in labels]

    def _find_margins(self, column: onnx.NodeProto) -> str | None:
        """Returns the value [-z, z], if `column` selects a binary linear model's decision function z from it."""
        if column.op_type not in _COLUMN_SELECTION_OPS:
            return None
        source = self._find_producer(column.input[0])
        if source.op_type == "LinearClassifier":
            post_transform = _get_attribute(source, "post_transform", default=b"NONE")
            is_margin = post_transform == b"NONE" and len(self.read_labels(source)) == 2
        else:
            negation = self._find_first_input_producer(source, "Concat")
            is_margin = negation.op_type == "Mul" and source.input[1:] == negation.input[:1]
        return column.input[0] if is_margin else None

    def use_both_margins(self, node: onnx.NodeProto) -> None:
        """Fixes Stacking and AdaBoost graphs, which treat a binary margin's one column as per-class scores."""
        source = self._find_producer(node.input[0])
        if source.op_type == "ArrayFeatureExtractor" and (margins := self._find_margins(source)):
            node.input[0] = margins

    def use_decision_function(self, argmax: onnx.NodeProto) -> None:
        """Makes an SGDClassifier predict from its decision function, as its probabilities saturate and tie."""
        argmax.input[0] = self._match_chain(argmax.input[0], _SGD_CHAINS) or argmax.input[0]

    def use_inner_decision_functions(self, argmax: onnx.NodeProto) -> None:
        """Like `use_decision_function`, for a multiclass OneVsRestClassifier of SGDClassifiers."""
        concat = self._find_producer(argmax.input[0])
        if concat.op_type != "Concat" or len(concat.input) < 3:
            return
        margins = []
        for column in map(self._find_producer, concat.input):
            probabilities = self._find_first_input_producer(column, "Slice")
            if probabilities.op_type != "Concat":
                return
            margin = self._match_chain(probabilities.input[-1], _BINARY_SGD_CHAINS)
            if not margin:
                return
            margins.append(margin)
        name = f"{argmax.output[0]}/margins"
        margin_concat = helper.make_node("Concat", margins, [name], axis=1)
        argmax.input[0] = name
        self._graph.node.insert(list(self._graph.node).index(argmax), margin_concat)
        self._producers[name] = margin_concat

    def _match_chain(self, value: str, chains: Sequence[Sequence[str]]) -> str | None:
        """Returns the input of the first of `chains` that computes `value`, following first inputs."""
        for chain in chains:
            node = self._find_producer(value)
            for op_type in chain[:-1]:
                node = self._find_producer(node.input[0], ()) if node.op_type == op_type else onnx.NodeProto()
            if node.op_type == chain[-1]:
                return node.input[0]
        return None

    def rewrite_normalization(self, division: onnx.NodeProto) -> None:
        """Fixes OneVsRestClassifier's division by the sum of its columns, which may be zero or negative.

        For a binary margin z the graph also uses [1 - z, z], which moves the threshold from 0 to 0.5.
        """
        concat = self._find_producer(division.input[0])
        if concat.op_type != "Concat" or self._find_producer(division.input[1]).op_type != "ReduceSum":
            return
        if self._find_margins(self._find_producer(concat.input[-1], (*_PASS_THROUGH_OPS, "Concat"))):
            division.op_type = "Identity"
            del division.input[1]
            complement = self._find_producer(concat.input[0])
            if complement.op_type == "Sub" and complement.input[1:] == concat.input[1:]:
                complement.op_type = "Neg"
                del complement.input[0]
        elif all(self._find_producer(column).op_type == "Slice" for column in concat.input):
            division.op_type = "LpNormalization"  # which leaves a row of zeros unchanged
            division.attribute.append(helper.make_attribute("p", 1))
            del division.input[1]

    def add_class_scores(self) -> None:
        """Adds a `class_scores` output if the graph returns single columns: a margin, or zipmap="columns"."""
        for output in self._graph.output:
            node = self._find_producer(output.name)
            if node.op_type in _COLUMN_SELECTION_OPS and not self.read_labels(node):
                self._add_output(CLASS_SCORES, node.input[0], onnx.TensorProto.FLOAT)
                return

    def add_label_index(self, label_node: onnx.NodeProto) -> None:
        """Adds a `label_index` output if the scores do not determine the class: a tuned threshold, or ties."""
        if label_node.op_type not in _LOOKUP_OPS:
            return
        index = label_node.input[-1]
        source = self._find_producer(index)
        if source.op_type == "ArgMax":
            scores = self._find_producer(source.input[0])
            margins = scores.input if scores.op_type == "Concat" else source.input[:1]
            can_tie = not _SATURATING_OPS.isdisjoint(self._iterate_dependent_ops(margins))
            is_needed = can_tie and len(self.read_labels(label_node)) > 2
        else:
            is_needed = source.op_type.startswith(("Greater", "Less"))
        if is_needed:
            self._add_output(LABEL_INDEX, index, onnx.TensorProto.INT64)

    def _iterate_dependent_ops(self, sources: Sequence[str]) -> Iterator[str]:
        values = set(sources)
        for node in self._graph.node:
            if not values.isdisjoint(node.input):
                values.update(node.output)
                yield node.op_type

    def _add_output(self, name: str, value: str, element_type: int) -> None:
        if name not in self._producers:
            self._graph.node.append(helper.make_node("Cast", [value], [name], to=element_type))
            self._graph.output.append(helper.make_tensor_value_info(name, element_type, None))
