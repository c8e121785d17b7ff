import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.quantization.calibration.statistics import collect_channel_statistics
from bigquant_spark.quantization.transforms.smoothquant import apply_smoothquant
from bigquant_spark.quantization.weights.conversion import quantize_to_int8
from bigquant_spark.runtime import Batch, Session


def test_smoothquant_scales_an_outlier_channel_without_shifting_relu_zeros(rng):
    channel_scales = np.r_[100, np.ones(15)]
    builder = GraphBuilder()
    x = builder.add_node("activation", builder.add_input("x", "float32", (4, 4, 16)), activation=("relu",))
    y = builder.add_node("conv", x, weights={"weight": rng.normal(size=(8, 1, 1, 16)) / channel_scales})
    graph = builder.build_graph({"y": y})
    statistics = collect_channel_statistics(
        graph, [Batch({"x": rng.normal(size=(32, 4, 4, 16)) * channel_scales})]
    )

    result = apply_smoothquant(graph, statistics, excluded_layers=(), error_threshold=0, is_synthetic=False)
    affine = result.graph.nodes[1]
    assert affine.weights["scale"][0] < 0.1
    assert not affine.weights["shift"].any()


def test_massive_token_does_not_cause_smoothing_that_overfits_synthetic_tokens(rng):
    width = 1024
    builder = GraphBuilder()
    x = builder.add_node(
        "activation", builder.add_input("x", "float32", (TOKENS, width)), activation=("gelu",)
    )
    y = builder.add_node("linear", x, name="down", weights={"weight": rng.normal(size=(64, width))})
    graph = builder.build_graph({"y": y}, max_tokens=64)

    def make_sparse_batch():
        tokens = np.where(rng.random((40, width)) < 0.01, 3, rng.normal(-3, 0.5, (40, width)))
        tokens[0, 0] = 300
        return Batch({"x": tokens.astype(np.float32)}, np.array([0, 40]))

    statistics = collect_channel_statistics(graph, [make_sparse_batch()])
    unseen_batch = make_sparse_batch()

    def measure_unseen_error(is_synthetic):
        result = apply_smoothquant(graph, statistics, (), error_threshold=0.02, is_synthetic=is_synthetic)
        assert result.predicted_errors["down"] < 0.04
        with Session(graph) as expected, Session(quantize_to_int8(result.graph, {}, {})) as actual:
            return np.linalg.norm((actual.run(unseen_batch)["y"] - expected.run(unseen_batch)["y"])[1:])

    assert measure_unseen_error(is_synthetic=True) < measure_unseen_error(is_synthetic=False) / 2
    assert len(apply_smoothquant(graph, statistics, (), 0.02, is_synthetic=True).graph.nodes) == len(
        graph.nodes
    )
