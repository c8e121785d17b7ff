"""The earliest `.bq` format version that can hold a model, so that every release that can run a file reads it.

A released version must gain no feature: its readers ignore an unknown weight, and would compute a wrong result.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from bigquant_spark.graph import Graph
from bigquant_spark.ops import infer_types

FORMAT_VERSION = 5
_MIN_WRITTEN_VERSION = 3

# The features that each version added, as `_list_features` names them.
_FEATURES_BY_VERSION = {
    4: {
        "postprocessor",
        "gated_activation",
        "layer_norm.rms",
        "attention.key_value_heads",
        "attention.keys_after",
        "attention.keys_before",
        "attention.min_int8_tokens",
        "attention.rotary",
        "attention.score_bias",
        "attention with windows",
    },
    5: {
        "column_names in a float model",
        "Answer",
        "CandidateLabels",
        "Detections",
        "Embedding",
        "Entities",
        "Imputation",
        "ImagePreprocessing.input_type",
        "ImagePreprocessing.letterbox",
        "ImagePreprocessing.side_limits",
        "Tokenization.accepts_prefix",
        "Tokenization.chunking",
        "Tokenization.padded_length",
        "Tokenization.padding_id",
        "gather_tokens",
        "inferred_reshape",
        "pixel_positions",
        "token_argmax",
        "token_windows",
        "attention.position_indices",
        "recurrent.has_lengths",
    },
}


def get_required_version(document: Mapping[str, Any], graph: Graph) -> int:
    """`document` is the result of `encode_model` for the model that has `graph`."""
    features = set(_list_features(document, graph))
    versions = (version for version, added in _FEATURES_BY_VERSION.items() if added & features)
    return max(versions, default=_MIN_WRITTEN_VERSION)


def _list_features(document: Mapping[str, Any], graph: Graph) -> Iterator[str]:
    """Yields the document's keys, each processor and operator, and `OWNER.KEY` for each of their stored keys."""
    yield from document
    if "column_names" in document and "report" not in document:
        yield "column_names in a float model"
    for processor in filter(None, (document["frontend"], document.get("postprocessor"))):
        yield processor["kind"]
        yield from (f"{processor['kind']}.{key}" for key in processor["settings"])
    types = infer_types(graph)
    for node in graph.nodes:
        yield node.op
        yield from (f"{node.op}.{key}" for key in (*node.attrs, *node.weights))
        if node.op == "attention" and len(types[node.output].shape) == 3:
            yield "attention with windows"
