import numpy as np
import pytest
from support import networks
from support.networks import make_dense_weights

import bigquant_spark as bq
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.quantization.weights.conversion import quantize_to_int8
from bigquant_spark.runtime import Session

BLOCK_MACS = 64 * 64 * (8 * 64 + 9 * 64 + 64 * 8)


def build_inverted_residual_block():
    """Its feature maps are large enough for block fusion."""
    rng = np.random.default_rng(0)
    builder = GraphBuilder()
    x = builder.add_input("x", "float32", (64, 64, 8))
    x = builder.add_node("conv", x, name="expand", weights=make_dense_weights(rng, 64, 1, 1, 8))
    weights = make_dense_weights(rng, 64, 3, 3, 1)
    x = builder.add_node("conv", x, name="depthwise", weights=weights, groups=64, padding=(1, 1, 1, 1))
    x = builder.add_node("conv", x, name="project", weights=make_dense_weights(rng, 8, 1, 1, 64))
    y = builder.add_node("reshape", x, name="flatten", shape=(64 * 64 * 8,))
    return bq.FloatModel(builder.build_graph({"y": y}))


@pytest.fixture(scope="module")
def block_rows():
    return np.random.default_rng(1).standard_normal((8, 64, 64, 8), np.float32)


@pytest.mark.parametrize("is_quantized", [False, True], ids=["float", "quantized"])
def test_profile_times_the_kernels_of_the_plan(block_rows, is_quantized):
    model = build_inverted_residual_block()
    if is_quantized:
        model = bq.FloatModel(quantize_to_int8(model.graph, float_layers={"depthwise": ""}, statistics={}))
    with Session(model.graph) as session:
        expected_kernels = session.describe_plan().kernels
    assert "fused_block" in expected_kernels
    layers = bq.profile(model, block_rows).layers
    assert [kernel for layer in layers for kernel in layer.kernels] == expected_kernels
    assert [name for layer in layers for name in layer.layer_names] == [
        node.name for node in model.graph.nodes
    ]
    assert layers[0].precision == ("mixed" if is_quantized else "float32")


def test_profile_has_one_row_for_a_fused_block(block_rows):
    profile = bq.profile(build_inverted_residual_block(), block_rows)
    block, reshape = profile.layers
    assert block.name == "expand + depthwise + project"
    assert block.multiplies == BLOCK_MACS
    assert block.operations_per_second * block.seconds == pytest.approx(2 * BLOCK_MACS)
    assert block.share_of_peak == pytest.approx(block.operations_per_second / profile.peaks["float32"])
    assert (reshape.kernels, reshape.seconds, reshape.operations_per_second) == ([], 0, None)
    assert block.name in str(profile)


@pytest.mark.parametrize("rows", [None, networks.make_token_rows(9)], ids=["synthetic", "real"])
def test_profile_accounts_for_every_layer(rows):
    model = bq.quantize(networks.build_encoder())
    profile = bq.profile(model, rows)
    assert [layer.name for layer in profile.layers] == [node.name for node in model.graph.nodes]
    assert sum(layer.share_of_time for layer in profile.layers) == pytest.approx(1)
    assert profile.synthetic == (rows is None)


def test_profile_counts_the_operations_of_the_actual_tokens():
    rows = networks.make_token_rows(9)
    profile = bq.profile(bq.quantize(networks.build_encoder()), rows)
    (qkv,) = (layer for layer in profile.layers if layer.name == "qkv")
    token_count = sum(map(len, rows["ids"]))
    assert qkv.operations_per_second * qkv.seconds * 9 == pytest.approx(2 * token_count * 64 * 192)
