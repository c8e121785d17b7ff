"""Imports MLlib's multilayer perceptron. It calls only the model's methods, so it does not import pyspark."""

import itertools
from typing import Any

import numpy as np

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.importers.common.user_files import parse_labels
from bigquant_spark.model import FloatModel
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.passes import optimize_graph


def import_perceptron(source: Any, **options: Any) -> FloatModel:
    """Imports a MultilayerPerceptronClassificationModel, whose `probability` becomes the output.

    The input is named after its `featuresCol`. MLlib's hidden layers are sigmoids, and its last is a softmax.
    """
    import_options = ImportOptions.from_dict(options, "mllib")
    if source.isSet("thresholds"):
        raise ModelError(
            f"thresholds={source.getThresholds()} is not supported, since top_k ranks by probability. "
            "Import a copy without it, and apply the thresholds to the probabilities."
        )
    layer_sizes = source.getLayers()
    parameters = source.weights.toArray()
    builder = GraphBuilder()
    x = builder.add_input(source.getFeaturesCol(), "float32", (layer_sizes[0],))
    for index, (input_size, output_size) in enumerate(itertools.pairwise(layer_sizes)):
        if index:
            x = builder.add_node("activation", x, activation=("sigmoid",))
        # Each layer has a column-major [output_size, input_size] matrix, and then its bias.
        weight, bias, parameters = np.split(
            parameters, [input_size * output_size, (input_size + 1) * output_size]
        )
        weights = {"weight": weight.reshape(input_size, output_size).T, "bias": bias}
        x = builder.add_node("linear", x, name=f"layer{index}", weights=weights)
    graph = builder.build_graph({"probability": builder.add_node("softmax", x)})
    labels = range(layer_sizes[-1]) if import_options.labels is None else import_options.labels
    return FloatModel(optimize_graph(graph), None, parse_labels(labels), "probabilities")
