import numpy as np
import pytest
from support.graphs import build_single_node_graph, quantize_weights_to_int8, run_graph, sample_normal

from bigquant_spark.errors import ModelError
from bigquant_spark.native import (
    ConvDataParams,
    ConvWeightParams,
    Desc,
    Extent,
    LinearDataParams,
    LinearWeightParams,
    MemoryOwner,
    Program,
    QuantizedTensor,
    QuantParams,
    TensorBuffer,
)
from bigquant_spark.native.gemm_lowering import OutputStage, build_gemm_step, build_input_step


@pytest.mark.parametrize("quant", [QuantParams(), QuantParams.bigquant()], ids=["full", "bigquant"])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_descriptors_convolve_a_partial_batch_in_either_layout(kernel_set_name, rng, layout, quant):
    x = sample_normal(rng, 2, 6, 5, 4)
    weight = sample_normal(rng, 6, 3, 2, 2)
    geometry = {"padding": (1, 0, 2, 1), "groups": 2}
    axes = (0, 3, 1, 2) if layout == "NCHW" else (0, 1, 2, 3)
    weight_params = ConvWeightParams(6, 4, (3, 2), 2, layout=layout, quant=quant)
    data_params = ConvDataParams(8, 4, (6, 5), (3, 2), **geometry, layout=layout, quant=quant)
    with MemoryOwner() as owner:
        weights = owner.own(QuantizedTensor.from_floats(weight.transpose(axes), weight_params))
        data = owner.own(Desc.get(data_params))
        stage = OutputStage(TensorBuffer(owner.allocate(2 * 7 * 5 * 6 * 4)))
        input_step = build_input_step(data, TensorBuffer(owner.copy_array(x.transpose(axes))), Extent())
        gemm_step = build_gemm_step(data, None, weights.descriptor, stage, Extent(), owner.copy_array)
        Program([input_step, gemm_step], owner).run(len(x))
        actual = stage.target.memory.get_view(np.float32).reshape(2, 7, 5, 6)
    graph, batch = build_single_node_graph("conv", x, weights={"weight": weight}, **geometry)
    # Only the float sums of the rows depend on the layout, and a convolution does not use them.
    np.testing.assert_array_equal(actual, run_graph(quantize_weights_to_int8(graph, quant), batch))


@pytest.mark.parametrize(("input_size", "precision"), [(8, "int8"), (7, "float32")])
def test_gemm_step_rejects_descriptors_of_different_layers(input_size, precision):
    with MemoryOwner() as owner:
        weights = owner.own(Desc.get(LinearWeightParams(5, 7)))
        data = owner.own(Desc.get(LinearDataParams(1, input_size), precision=precision))
        stage = OutputStage(TensorBuffer(owner.allocate(20)))
        with pytest.raises(ModelError, match="do not match"):
            build_gemm_step(data, None, weights, stage, Extent(), owner.copy_array)
