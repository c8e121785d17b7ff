"""Small models and inputs, under the names that the docs' examples use."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from support import bigdl_files, onnx_oracle
from support.doc_examples import ROOT
from support.tiny_tokenizers import build_word_piece_tokenizer

import bigquant_spark as bq

ROWS = np.random.default_rng(0).normal(size=(4000, 32)).astype(np.float32)

_LAYERS = """(float[N, 32] features) => (float[N, 8] logits) {
    hidden = MatMul(features, first)
    active = Relu(hidden)
    logits = MatMul(active, second)
}"""
_IMAGES = """(float[N, 3, 224, 224] image) => (float[N, 2] logits) {
    maps = Conv <strides = [16, 16]> (image, kernels)
    logits = ReduceMean <axes = [2, 3], keepdims = 0> (maps)
}"""
_SENSOR = """(float[N, T, 2] x, float threshold) => (float[N, T, 8] y) {
    clipped = Max(x, threshold)
    y = MatMul(clipped, weight)
}"""
_ENCODER = "(int64[N, T] input_ids) => (float[N, T, 16] tokens) { tokens = Gather(table, input_ids) }"
_ONNX = {
    "churn.onnx": (_LAYERS, {"first": (32, 64), "second": (64, 8)}),
    "tower.onnx": (_LAYERS, {"first": (32, 64), "second": (64, 8)}),
    "mobilenet.onnx": (_IMAGES, {"kernels": (2, 3, 16, 16)}),
    "sensor.onnx": (_SENSOR, {"weight": (2, 8)}),
    "encoder.onnx": (_ENCODER, {"table": (300, 16)}),
}
_BIGDL = {
    "churn.model": "mlp.float.bigdl",
    "lenet.model": "lenet5.float.bigdl",
    "mlp.bin": "mlp.split.bin",
    "mlp.model": "mlp.split.bigdl",
}


def write_examples(directory):
    rng = np.random.default_rng(0)
    for name, (text, shapes) in _ONNX.items():
        weights = {key: rng.normal(size=shape) for key, shape in shapes.items()}
        onnx_oracle.write_onnx_model(directory, f"graph {text}", **weights).rename(directory / name)
    for name, fixture_name in _BIGDL.items():
        shutil.copy(ROOT / "tests/data/bigdl" / fixture_name, directory / name)
    writer = bigdl_files.BigDLWriter(directory)
    pooling = writer.SpatialMaxPooling(kW=112, kH=112, dW=112, dH=112, padW=0, padH=0)
    layers = writer.Sequential(
        pooling, writer.View(sizes=[12]), writer.encode_linear(writer.create_random_array(10, 12))
    )
    writer.save(layers).rename(directory / "resnet.model")
    for name in "conf", "jobs":
        shutil.copytree(ROOT / name, directory / name)
    bq.quantize(directory / "churn.onnx").save(directory / "churn.bq")
    build_word_piece_tokenizer().save(str(directory / "tokenizer.json"))
    (directory / "classes.txt").write_text("cat\ndog\n")

    np.save(directory / "sample.npy", ROWS)
    features = pa.array(list(ROWS[:400]))
    table = pa.table({"id": range(400), "features": features, "label": (ROWS[:400, 0] > 0).astype(float)})
    (directory / "events").mkdir()
    for name in "sample.parquet", "events/part-0.parquet":
        pq.write_table(table, directory / name)
