import tracemalloc

import numpy as np
import pytest
from support import networks
from support.networks import make_dense_weights

import bigquant_spark as bq
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.quantization.calibration.statistics import collect_channel_statistics


@pytest.fixture(scope="module")
def rows():
    return networks.make_features(30_000) + np.float32(1e4)


@pytest.fixture(scope="module")
def statistics(rows):
    model = networks.build_mlp()
    return collect_channel_statistics(model.graph, model.iterate_batches(rows))["layer0"]


def test_mean_and_variance_match_numpy_far_from_zero(rows, statistics):
    np.testing.assert_allclose(statistics.mean, rows.mean(axis=0, dtype=float), atol=1e-3)
    np.testing.assert_allclose(statistics.variance, rows.var(axis=0, dtype=float), rtol=1e-3)


def test_patches_are_a_uniform_sample_without_replacement(rows, statistics):
    row_indices = {row.tobytes(): index for index, row in enumerate(rows)}
    sampled_indices = {row_indices[patch.tobytes()] for patch in statistics.patches}
    assert len(sampled_indices) == len(statistics.patches)
    assert np.mean(list(sampled_indices)) == pytest.approx(len(rows) / 2, rel=0.1)


def test_calibration_memory_is_independent_of_the_row_count():
    rng = np.random.default_rng(0)
    builder = GraphBuilder()
    x = builder.add_node("cast", builder.add_input("image", "uint8", (16, 16, 3)), dtype="float32")
    x = builder.add_node("conv", x, weights=make_dense_weights(rng, 64, 1, 1, 3))
    x = builder.add_node("conv", x, weights=make_dense_weights(rng, 8, 1, 1, 64))
    float_model = bq.FloatModel(builder.build_graph({"y": builder.add_node("global_pool", x, kind="mean")}))

    def measure_peak_bytes(row_count):
        images = rng.integers(0, 256, (row_count, 16, 16, 3), np.uint8)
        tracemalloc.start()
        bq.quantize(float_model, images)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    baseline_bytes = measure_peak_bytes(32)
    assert measure_peak_bytes(2000) < baseline_bytes + (4 << 20)  # the feature maps of 2,000 rows take 130 MB
