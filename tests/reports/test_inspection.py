from support import networks

import bigquant_spark as bq
from bigquant_spark.ops import GraphBuilder


def test_inspect_reports_precisions_macs_and_sizes():
    layers = bq.inspect(bq.quantize(networks.build_mlp())).layers
    assert [layer.precision for layer in layers] == ["int16"] * 3
    assert [layer.multiplies for layer in layers] == [48 * 96, 96 * 64, 64 * 10]
    # An int16 weight and its int8 residual, each with three floats per output channel, and a float bias.
    assert layers[1].bytes == 3 * 96 * 64 + 7 * 4 * 64


def test_inspect_reports_how_the_model_was_validated():
    float_model = networks.build_mlp()
    assert "unchecked" in str(bq.inspect(bq.quantize(float_model)))
    assert "25 held-out rows and 75 others" in str(
        bq.inspect(bq.quantize(float_model, networks.make_features(100)))
    )


def test_inspect_marks_layers_that_run_in_numpy():
    builder = GraphBuilder()
    y = builder.add_node("cast", builder.add_input("x", "int16", (3,)), dtype="float32")
    inspection = bq.inspect(bq.FloatModel(builder.build_graph({"y": y})))
    assert not inspection.layers[0].native
    assert inspection.layers[0].why == "runs in NumPy"
    assert "may differ between CPUs" in str(inspection)
