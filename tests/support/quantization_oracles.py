"""Error measurements against the NumPy definition of a float model, and synthetic classifier outputs."""

import numpy as np
from support.graphs import compute_relative_error

from bigquant_spark.runtime import evaluate


def evaluate_graph_output(model, graph, rows):
    """Returns output `y` of `graph`, whose inputs are `model`'s, from the NumPy definitions."""
    return np.concatenate([evaluate(graph, batch)["y"] for batch in model.iterate_batches(rows)])


def measure_l2_error(float_model, model, rows):
    expected = evaluate_graph_output(float_model, float_model.graph, rows)
    return compute_relative_error(model.predict(rows), expected)


def list_precisions(model):
    """Returns the precision of each layer that has a weight matrix."""
    return [node.precision for node in model.graph.nodes if "weight" in node.weights]


def compute_softmax(logits):
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def make_logits(rng, row_count, class_count):
    """Returns the logits of a confident classifier."""
    noise = rng.normal(size=(row_count, class_count))
    return noise + 12 * np.eye(class_count)[rng.integers(0, class_count, row_count)]
