"""Data-free equalization of the first layers' weight columns, which undoes a feature scaler folded into them."""

import numpy as np

from bigquant_spark.graph import Graph
from bigquant_spark.quantization import config, precision_reasons
from bigquant_spark.quantization.input_analysis import find_first_layers
from bigquant_spark.quantization.precision_rules import can_quantize
from bigquant_spark.quantization.transforms.channel_rescaling import (
    ChannelRescaler,
    ChannelRescaling,
    can_rescale_input,
)
from bigquant_spark.quantization.transforms.noise_model import NoiseModel


def equalize_input_features(graph: Graph) -> Graph:
    """Returns an equivalent graph in which a raw feature's magnitude is proportional to its effect on the output."""
    rescalings = {}
    for node in find_first_layers(graph):
        if not (can_quantize(node) and can_rescale_input(node)):
            continue
        weight = node.get_array("weight")
        norms = NoiseModel(node).compute_column_norms()
        nonzero_norms = norms[norms > 1e-8 * norms.max()]
        short_column_factor = np.sqrt(config.EQUALIZATION_REFERENCE_COLUMN_LENGTH * len(norms) / weight.size)
        max_ratio = config.EQUALIZATION_NORM_RATIO * max(1, short_column_factor)
        if nonzero_norms.max() > max_ratio * nonzero_norms.min():
            # Standardized features then give outputs of about unit variance, as synthetic rows assume.
            equalized_norm = np.linalg.norm(weight.reshape(-1, len(norms)) / norms)
            scale = np.sqrt(len(weight)) / equalized_norm / norms
            rescalings[node.name] = ChannelRescaling(np.zeros_like(norms), scale)
    reasons = dict.fromkeys(rescalings, precision_reasons.INPUT_EQUALIZATION)
    return precision_reasons.append_reasons(ChannelRescaler(graph).rescale_inputs(rescalings), reasons)
