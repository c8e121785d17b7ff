"""Tiny seeded models of each kind, built without an importer or the quantizer."""

import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from bigquant_spark.graph import TOKENS
from bigquant_spark.model import FloatModel, QuantizedModel
from bigquant_spark.native import QuantizedTensor, StaticQuantParams
from bigquant_spark.ops import OPERATORS, GraphBuilder
from bigquant_spark.preprocessing.image.preprocessor import ImagePreprocessing
from bigquant_spark.preprocessing.text.preprocessor import Tokenization

FEATURE_COUNT = 6
CLASS_COUNT = 5
LABELS = ("ant", "bee", "crane", "crane", "émeu")


def _make_weights(*shape):
    rng = np.random.default_rng(shape)
    return {"weight": rng.normal(size=shape) / 2, "bias": rng.normal(size=shape[0])}


def _build_model(graph, int8, **options):
    if not int8:
        return FloatModel(graph, **options)
    for node in graph.nodes:
        if "weight" in node.weights:
            operator = OPERATORS[node.op]
            params = None if node.op == "embedding" else operator.get_weight_params(node, graph.quant_params)
            node.weights["weight"] = QuantizedTensor.from_floats(node.weights["weight"], params)
            node.precision_reason = "int8 by default"
    return QuantizedModel(graph, **options, report={"checked": False, "errors": [0.5]})


def build_tabular_model(int8=True):
    builder = GraphBuilder()
    features = builder.add_input("features", "float32", (FEATURE_COUNT,))
    hidden = builder.add_node(
        "linear", features, weights=_make_weights(16, FEATURE_COUNT), activation=("relu",)
    )
    graph = builder.build_graph(
        {"logits": builder.add_node("linear", hidden, weights=_make_weights(CLASS_COUNT, 16))}
    )
    if int8:
        graph.static_qparams[hidden] = StaticQuantParams.from_bounds(0, 12)
    return _build_model(graph, int8, labels=LABELS)


def build_image_model(int8=True):
    builder = GraphBuilder()
    pixels = builder.add_node("cast", builder.add_input("image", "uint8", (8, 8, 3)), dtype="float32")
    feature_maps = builder.add_node(
        "conv", pixels, weights=_make_weights(4, 3, 3, 3), stride=(2, 2), padding=(1, 1, 0, 0)
    )
    return _build_model(
        builder.build_graph({"maps": feature_maps}),
        int8,
        preprocessor=ImagePreprocessing(10, (8, 8), "bicubic"),
    )


def build_token_model(int8=True):
    """Embeds each token id (below 10), and a user id (below 7)."""
    builder = GraphBuilder()
    ids = builder.add_input("ids", "int32", (TOKENS,))
    user = builder.add_input("user", "int64", ())
    outputs = {
        "tokens": builder.add_node("embedding", ids, weights={"weight": _make_weights(10, 3)["weight"]}),
        "taste": builder.add_node("embedding", user, weights={"weight": _make_weights(7, 2)["weight"]}),
    }
    return _build_model(builder.build_graph(outputs, max_tokens=4), int8)


def build_text_model(int8=True):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "tea": 1, "café": 2, "or": 3}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    builder = GraphBuilder()
    ids = builder.add_input("input_ids", "int32", (TOKENS,))
    vectors = builder.add_node("embedding", ids, weights={"weight": _make_weights(4, 3)["weight"]})
    graph = builder.build_graph({"vectors": vectors}, max_tokens=4)
    return _build_model(graph, int8, preprocessor=Tokenization(tokenizer.to_str(), 4))


def build_identity_model(dtype, shape, **options):
    builder = GraphBuilder()
    return FloatModel(builder.build_graph({"y": builder.add_input("x", dtype, shape)}), **options)


def make_tabular_rows(row_count):
    return (
        np.sin(np.arange(row_count * FEATURE_COUNT) ** 1.5)
        .reshape(row_count, FEATURE_COUNT)
        .astype(np.float32)
    )


def make_image_rows(row_count):
    files = [io.BytesIO() for _ in range(row_count)]
    for index, file in enumerate(files):
        values = np.arange(540) ** 2 * (index + 1) % 251
        Image.fromarray(values.astype(np.uint8).reshape(12, 15, 3)).save(file, "PNG")
    return [file.getvalue() for file in files]


def make_token_rows(row_count):
    return {
        "ids": [[index % 10] * (1 + index % 4) for index in range(row_count)],
        "user": np.arange(row_count) % 7,
    }


def make_text_rows(row_count):
    return ["tea or café " * index + "milk" for index in range(row_count)]


class ModelKind(NamedTuple):
    build_model: Callable
    make_rows: Callable


KINDS = {
    "text": ModelKind(build_text_model, make_text_rows),
    "table": ModelKind(build_tabular_model, make_tabular_rows),
    "image": ModelKind(build_image_model, make_image_rows),
    "tokens": ModelKind(build_token_model, make_token_rows),
}
