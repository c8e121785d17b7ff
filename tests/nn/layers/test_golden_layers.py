"""Single layers against what BigDL 0.13.0 stored and computed."""

import numpy as np
import pytest
from support.bigdl_files import GOLDEN_DIRECTORY, compute_relative_error

import bigquant_spark as bq
from bigquant_spark import nn

NAMES = sorted(path.stem for kind in ("linear_", "conv_") for path in GOLDEN_DIRECTORY.glob(f"*{kind}*.npz"))


def create_layer(golden):
    arguments = {"weight": golden["weight"], "bias": golden.get("bias"), "with_bias": "bias" in golden}
    if "kernel" not in golden:
        output_size, input_size = golden["weight"].shape
        return nn.Linear(input_size, output_size, **arguments)
    in_channels = golden["input"].shape[3 if golden["nhwc"] else 1]
    padding = "same" if golden["pad"][0] == -1 else golden["pad"]
    geometry = (in_channels, len(golden["q_min"]), golden["kernel"], golden["stride"], padding)
    if golden["weight"].ndim == 4:
        return nn.SpatialDilatedConvolution(*geometry, golden["dilation"], **arguments)
    data_format = "NHWC" if golden["nhwc"] else "NCHW"
    return nn.SpatialConvolution(*geometry, golden["groups"].item(), format=data_format, **arguments)


@pytest.mark.parametrize("name", NAMES)
def test_layer_matches_bigdl_outputs_and_int8_weights(name):
    golden = np.load(GOLDEN_DIRECTORY / f"{name}.npz")
    layer = create_layer(golden)
    first_finite_row = 3 if "nonfinite" in name else 0
    x = golden["input"][first_finite_row:]
    expected = golden["float_output"][first_finite_row:]
    assert compute_relative_error(layer.forward(x), expected) < 1e-5
    x, expected = np.atleast_2d(x, expected)
    assert compute_relative_error(bq.import_model(layer).predict(x), expected) < 1e-5

    int8_model = layer.quantize(params=bq.QuantParams.bigquant())
    (weight,) = (node.weights["weight"] for node in int8_model.graph.nodes if node.precision == "int8")
    is_nchw_convolution = "kernel" in golden and not golden["nhwc"]
    data = weight.data.transpose(0, 3, 1, 2) if is_nchw_convolution else weight.data
    assert np.array_equal(data, golden["q_weight"])
    assert np.array_equal(weight.min_of_row, golden["q_min"])
    assert np.array_equal(weight.max_of_row, golden["q_max"])

    tolerance = 0.01
    if not name.startswith("bug"):  # in those files, BigDL's quantized output is wrong
        tolerance = max(tolerance, compute_relative_error(np.atleast_2d(golden["quant_output"]), expected))
    assert compute_relative_error(layer.quantize().predict(x), expected) <= tolerance


@pytest.mark.parametrize("row", range(3))
def test_quantized_layer_rejects_nan_and_infinity(row):
    golden = np.load(GOLDEN_DIRECTORY / "bug_linear_nonfinite.npz")
    with pytest.raises(bq.InputError, match="NaN or infinity"):
        create_layer(golden).quantize().predict(golden["input"][[row]])
